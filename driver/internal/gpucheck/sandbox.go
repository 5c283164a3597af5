package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/nomad-caravan/caravan/driver/internal/sandbox"
)

// sandboxed makes the first check again, confined as a worker is: CUDA opens
// more files than it documents, and every task would fail if one were denied.
func (m *machine) sandboxed(context.Context) error {
	if sandbox.LandlockABI() == 0 {
		return notRun("this machine's Linux has no Landlock")
	}
	user, err := sandbox.LookupUser("")
	if err != nil {
		return err
	}
	home := filepath.Join(m.host.CacheDir, "task")
	if err := errors.Join(os.CopyFS(home, os.DirFS(m.examples)), os.Chown(home, user.UID, user.GID)); err != nil {
		return err
	}
	spec := sandbox.Spec{User: user, Dir: home, Landlock: true, OwnRoot: sandbox.CanMount()}
	spec.Grants = slices.Concat(sandbox.System(spec.OwnRoot), sandbox.Library(m.host.Tools.CUDADriver), sandbox.Library(m.host.Tools.NVRTC),
		sandbox.All(sandbox.Use, m.deviceNodes()...), sandbox.All(sandbox.Write, home))
	if spec.OwnRoot {
		spec.Links = sandbox.SystemLinks()
	}
	box, err := sandbox.New(spec)
	if err != nil {
		return err
	}
	fmt.Printf("as %s, with a root folder of its own: %v\n", user.Name, spec.OwnRoot)
	env := exec.Cmd{Env: append(os.Environ(), "HOME="+home, "TMPDIR="+home)} // It keeps one value of each name.
	pid, err := box.Start(sandbox.Command{
		Path:  sandbox.Self,
		Args:  []string{os.Args[0], "-examples", home, "-child", "ready"},
		Env:   env.Environ(),
		Files: []*os.File{os.Stdin, os.Stdout, os.Stderr},
	})
	if err != nil {
		return err
	}
	process, _ := os.FindProcess(pid) // It cannot fail on Linux.
	state, err := process.Wait()
	if err == nil && !state.Success() {
		err = fmt.Errorf("the confined worker ended with %v", state)
	}
	return err
}

// deviceNodes are those of a whole card's reservation. Without NVML to say which card this is, they are every card's.
func (m *machine) deviceNodes() []string {
	own, _ := filepath.Glob("/dev/nvidia[0-9]*") // The pattern is well formed.
	if device, err := m.device(); err == nil {
		if info, err := device.Info(); err == nil && info.Minor != nil {
			own = []string{fmt.Sprint("/dev/nvidia", *info.Minor)}
		}
	}
	return append(own, "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
}
