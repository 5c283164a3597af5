package driver

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"

	"github.com/nomad-caravan/caravan/driver/internal/sandbox"
	"github.com/nomad-caravan/caravan/internal/nomadplugin/pb"
)

func (p *plugin) user(task *pb.TaskConfig) (sandbox.User, error) {
	user, err := sandbox.LookupUser(task.GetUser())
	if err == nil && (user.Dynamic || task.GetUser() == "") {
		user, err = sandbox.LookupUser(firstUser(task))
	}
	if err != nil {
		return user, fmt.Errorf("user: %w", err)
	}
	if user.UID == 0 && !p.config.AllowRoot {
		return user, fmt.Errorf("user: %q is refused, unless the plugin's config sets allow_root = true", task.GetUser())
	}
	if info, err := os.Stat(sandbox.Self); err == nil && user.UID != os.Geteuid() && info.Mode()&0o001 == 0 {
		return user, fmt.Errorf("user: %s cannot run the plugin's file, whose mode is %#o; make it 0755", user.Name, info.Mode().Perm())
	}
	return user, nil
}

// firstUser names the user that owns the files of a task whose job names none. Nomad
// forgets a dynamic user when the agent restarts or the job is updated in place, and
// gives one to a task that began without.
func firstUser(task *pb.TaskConfig) string {
	if name, err := os.ReadFile(userFile(task)); err == nil {
		return string(name)
	}
	if _, err := os.Stat(string(supervisorDir(task))); err == nil {
		return ""
	}
	return task.GetUser()
}

// keepUser must come before the supervisor's folder is made, for the sake of [firstUser].
func keepUser(task *pb.TaskConfig, user sandbox.User) error {
	if !user.Dynamic {
		return nil
	}
	return renameio.WriteFile(userFile(task), []byte(user.Name), 0o600, renameio.WithTempDir(task.GetAllocDir()))
}

// userFile holds the name of the task's dynamic user. Its own name has the version of that format.
func userFile(task *pb.TaskConfig) string {
	return filepath.Join(task.GetAllocDir(), ".caravan.user-v1-"+task.GetName())
}

// needsNobody reports whether a volume was set up for nobody, and gives other users less than it is mounted for.
func needsNobody(volume sandbox.Grant) bool {
	nobody, userErr := sandbox.LookupUser("nobody")
	info, statErr := os.Stat(volume.Source)
	if userErr != nil || statErr != nil {
		return false
	}
	wanted := fs.FileMode(0o4)
	if volume.Access == sandbox.Write {
		wanted = 0o6
	}
	var had fs.FileMode
	switch owner := info.Sys().(*syscall.Stat_t); {
	case int(owner.Uid) == nobody.UID:
		had = info.Mode() >> 6
	case int(owner.Gid) == nobody.GID:
		had = info.Mode() >> 3
	}
	return wanted&had&^info.Mode() != 0
}
