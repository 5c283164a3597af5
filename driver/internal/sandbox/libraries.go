package sandbox

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Library returns what it takes to load each of some libraries: the file, and
// the ones beside it, which it may need.
func Library(paths ...string) []Grant {
	var grants []Grant
	for _, path := range paths {
		for _, file := range beyondSystem(path) {
			grants = append(grants, Grant{Path: file, Access: Read})
			grants = append(grants, Libraries(filepath.Dir(file))...)
		}
	}
	return grants
}

// Libraries returns what it takes to load the libraries in some folders,
// wherever their links lead. That is each library's whole folder, since some
// read data from it, unless the folder has other uses. Then it is the file alone.
func Libraries(dirs ...string) []Grant {
	byFolder := map[string][]string{}
	for _, dir := range dirs {
		for _, file := range librariesIn(dir) {
			byFolder[filepath.Dir(file)] = append(byFolder[filepath.Dir(file)], file)
		}
	}
	var paths []string
	for dir, files := range byFolder {
		if hasOtherUses(dir) {
			paths = append(paths, files...)
		} else {
			paths = append(paths, dir)
		}
	}
	slices.Sort(paths)
	return All(Read, slices.Compact(paths)...)
}

var libraryName = regexp.MustCompile(`\.so(\.\d\w*)*$`)

// librariesIn returns a folder's libraries, by both their paths and their real ones.
func librariesIn(dir string) (files []string) {
	entries, _ := os.ReadDir(dir) // The loader too passes over a folder that it cannot read.
	for _, entry := range entries {
		if !libraryName.MatchString(entry.Name()) {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if resolved, err := filepath.EvalSymlinks(path); err == nil && isLibrary(resolved) {
			files = append(files, path, resolved)
		}
	}
	return slices.DeleteFunc(files, SystemFolders.Hold)
}

func isLibrary(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && libraryName.MatchString(path)
}

// hasOtherUses reports whether a folder is the root, is or holds someone's home, or is open to all as /tmp is.
func hasOtherUses(dir string) bool {
	const othersMayWrite = 0o002
	dir = follow(dir, maxLinks)
	info, err := os.Stat(dir)
	// A user from a directory service is not listed, but has a home in the usual place.
	if err != nil || info.Mode()&othersMayWrite != 0 || dir == "/" || filepath.Dir(dir) == follow("/home", maxLinks) {
		return true
	}
	return slices.ContainsFunc(homes(), Folders{dir}.Hold)
}

func homes() []string {
	homes := []string{"/home", os.Getenv("HOME")}
	passwd, _ := os.ReadFile("/etc/passwd") // A container may have none.
	for line := range strings.Lines(string(passwd)) {
		if fields := strings.Split(line, ":"); len(fields) == 7 {
			homes = append(homes, fields[5])
		}
	}
	for i, home := range homes {
		homes[i] = follow(Absolute("/", home), maxLinks)
	}
	return homes
}

// withLibraryPath returns env with more folders at the end of its LD_LIBRARY_PATH.
func withLibraryPath(env, dirs []string) []string {
	const prefix = "LD_LIBRARY_PATH="
	if len(dirs) == 0 {
		return env
	}
	var others, own []string
	for _, variable := range env {
		if list, ok := strings.CutPrefix(variable, prefix); ok {
			own = filepath.SplitList(list)
		} else {
			others = append(others, variable)
		}
	}
	return append(others, prefix+strings.Join(slices.Concat(own, dirs), ":"))
}
