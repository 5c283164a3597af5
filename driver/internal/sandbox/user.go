package sandbox

import (
	"fmt"
	"os"
	"os/user"
	"strconv"
	"syscall"
)

// User is who a task runs as.
type User struct {
	Name   string
	UID    int
	GID    int
	Groups []uint32
}

// LookupUser finds a user by name or number. With no name it is nobody under a
// root agent, and the agent's own user under any other.
func LookupUser(name string) (User, error) {
	self := os.Geteuid()
	if name == "" && self != 0 {
		return User{Name: "the agent's user", UID: self, GID: os.Getegid()}, nil
	}
	if name == "" {
		name = "nobody"
	}
	account, err := user.Lookup(name)
	if err != nil {
		account, err = user.LookupId(name)
	}
	if err != nil {
		return User{}, fmt.Errorf("this node has no user %q", name)
	}
	groups, err := account.GroupIds()
	if err != nil {
		return User{}, fmt.Errorf("list the groups of %q: %w", name, err)
	}
	u := User{Name: account.Username, UID: number(account.Uid), GID: number(account.Gid)}
	for _, group := range groups {
		u.Groups = append(u.Groups, uint32(number(group)))
	}
	if self != 0 && u.UID != self {
		return User{}, fmt.Errorf("running as %q needs an agent that runs as root", name)
	}
	return u, nil
}

// number reads an ID from os/user, which on Linux gives only decimal ones.
func number(id string) int {
	n, _ := strconv.Atoi(id)
	return n
}

func (u User) credential() *syscall.Credential {
	if os.Geteuid() != 0 {
		return nil
	}
	return &syscall.Credential{Uid: uint32(u.UID), Gid: uint32(u.GID), Groups: u.Groups}
}

// Pipe returns a pipe that the user owns, so that its processes can open their
// end again as /dev/stdout.
func (u User) Pipe() (r, w *os.File, err error) {
	if r, w, err = os.Pipe(); err != nil {
		return nil, nil, err
	}
	if err := u.Own(w); err != nil {
		r.Close()
		w.Close()
		return nil, nil, err
	}
	return r, w, nil
}

// Own gives the user an open file.
func (u User) Own(f *os.File) error { return f.Chown(u.UID, u.GID) }
