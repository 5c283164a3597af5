package sandbox

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// This code runs as root in folders that tasks have written, so it reaches every
// file through its parent's descriptor and follows no link.

// Inherit gives the user all that another owns within some folders. It leaves a file
// that also has a name outside them, and passes over a path that is not a folder.
func (u User) Inherit(fromUID int, folders ...string) error {
	h := handover{from: uint32(fromUID), to: u, names: map[inode]uint64{}}
	for _, folder := range folders {
		if err := inFolder(unix.AT_FDCWD, folder, h.giveEntries); err != nil {
			return fmt.Errorf("%s: %w", folder, err)
		}
	}
	return nil
}

// Touch makes an empty file of the user's in a folder, in place of any that has its name.
func (u User) Touch(folder, name string) error {
	return inFolder(unix.AT_FDCWD, folder, func(dir *os.File) error {
		_ = unix.Unlinkat(int(dir.Fd()), name, 0) // If it stays, the next call says so.
		fd, err := unix.Openat(int(dir.Fd()), name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
		if err != nil {
			return fmt.Errorf("create %s: %w", name, err)
		}
		return errors.Join(unix.Fchown(fd, u.UID, u.GID), unix.Close(fd))
	})
}

// inFolder calls f only if the name is a folder, and not a link to one.
func inFolder(parent int, name string, f func(dir *os.File) error) error {
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), name)
	defer dir.Close()
	return f(dir)
}

type inode struct{ device, number uint64 }

type handover struct {
	from uint32
	to   User
	// names counts those found so far of each file that has several.
	names map[inode]uint64
}

func (h handover) giveEntries(dir *os.File) error {
	names, err := dir.Readdirnames(0)
	for _, name := range names {
		// A running task of the group may remove its own files meanwhile.
		if err := h.give(int(dir.Fd()), name); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
	}
	return err
}

func (h handover) give(parent int, name string) error {
	fd, err := unix.Openat(parent, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		err = inFolder(fd, ".", h.giveEntries)
	} else if stat.Nlink > 1 {
		file := inode{stat.Dev, stat.Ino}
		h.names[file]++
		if h.names[file] < uint64(stat.Nlink) { //nolint:unconvert // It has 32 bits on arm64.
			return nil
		}
	}
	if err != nil || stat.Uid != h.from {
		return err
	}
	return unix.Fchownat(fd, "", h.to.UID, h.to.GID, unix.AT_EMPTY_PATH)
}
