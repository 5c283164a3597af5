// Package codepages keeps a long-lived role of the one binary small.
package codepages

import (
	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// Release unmaps the code that has run so far, most of which only initialised
// the binary's other parts. What the process needs comes back from the page cache.
func Release() {
	self, err := procfs.Self()
	if err != nil {
		return
	}
	mappings, _ := self.ProcMaps() // Failing costs only memory.
	for _, m := range mappings {
		if m.Perms.Execute && m.Inode != 0 {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.StartAddr, m.EndAddr-m.StartAddr, unix.MADV_DONTNEED)
		}
	}
}
