package program

import (
	"fmt"
	"regexp"
	"strings"
)

var (
	// GCC and Clang write "file:12:5: error: text", and NVRTC "file(12): error: text".
	errorLine = regexp.MustCompile(`(?m)^(.+?)[:(](\d+)(?:\)|:\d+)?: (?:fatal |catastrophic )?error(?: #[\w-]+)?: (.*)`)
	location  = regexp.MustCompile(`([^\s"]+?)[:(](\d+)[):,]`)
	buildDirs = regexp.MustCompile(`(^|[\s"])(\./)?(` + sourceDir + `|` + IncludeDir + `)/`)
)

// tidy names files in a compiler's log as the user knows them.
func tidy(log, dir string) string {
	return strings.TrimSpace(buildDirs.ReplaceAllString(strings.ReplaceAll(log, dir+"/", ""), "$1"))
}

// firstError is one line for a task event: the file, the line and the message.
func (s Source) firstError(log string) string {
	match := errorLine.FindStringSubmatchIndex(log)
	if match == nil {
		// The linker's errors have no line.
		return fmt.Sprintf("%s: %.400s", s.name, strings.Join(strings.Fields(log), " "))
	}
	file, line, text := log[match[2]:match[3]], log[match[4]:match[5]], log[match[6]:match[7]]
	// An error within one of Caravan's macros or templates is the fault of the
	// user's line that the compiler names with it.
	if !s.isUsers(file) {
		for _, at := range location.FindAllStringSubmatch(log[match[0]:]+"\n"+log[:match[0]], -1) {
			if s.isUsers(at[1]) {
				file, line = at[1], at[2]
				break
			}
		}
	}
	return fmt.Sprintf("%s:%s: %s", file, line, strings.TrimSpace(text))
}

func (s Source) isUsers(file string) bool {
	_, ok := s.files[sourceDir+"/"+file]
	return ok
}
