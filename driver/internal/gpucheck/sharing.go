package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
)

// shareVariable tells a neighbour to leave the card when it is idle.
const shareVariable = "GPU_CHECK_SHARE"

func (m *machine) neighbour(ctx context.Context) error {
	if os.Getenv(shareVariable) != "" {
		m.host.GPUs.ShareGiB = 1
	}
	return m.withEcho(ctx, func(e engine.Engine) error {
		fmt.Print(started)
		_, err := io.Copy(io.Discard, os.Stdin)
		return errors.Join(err, echo(e, 1, 0))
	})
}

func (m *machine) neighbours(ctx context.Context) error {
	if os.Getenv(mpsPipeVariable) != "" && !m.card.MPS {
		return errors.New("this worker did not reach the MPS daemon")
	}
	m.batches /= 10 // A round trip may take a whole time slice.
	return m.withEcho(ctx, func(e engine.Engine) error {
		alone, err := m.timeEcho(e)
		if err != nil {
			return err
		}
		fmt.Println("alone:", alone)
		return errors.Join(m.beside(ctx, e, "stays resident"), m.beside(ctx, e, "holds a share", shareVariable+"=1"))
	})
}

func (m *machine) beside(ctx context.Context, e engine.Engine, habit string, env ...string) error {
	neighbour, err := startRole(ctx, "neighbour", env...)
	if err != nil {
		return err
	}
	times, err := m.timeEcho(e)
	if err := errors.Join(err, neighbour.input.Close(), neighbour.Wait()); err != nil {
		return err
	}
	fmt.Printf("beside an idle worker that %s: %v\n", habit, times)
	return nil
}

const mpsPipeVariable = "CUDA_MPS_PIPE_DIRECTORY"

// mps starts a daemon that only its own workers can find, and changes no setting of the card.
func (m *machine) mps(ctx context.Context) error {
	control, err := exec.LookPath("nvidia-cuda-mps-control")
	if err != nil {
		return notRun("found no nvidia-cuda-mps-control")
	}
	dir := filepath.Join(m.host.CacheDir, "mps")
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	env := []string{mpsPipeVariable + "=" + dir, "CUDA_MPS_LOG_DIRECTORY=" + dir}
	daemon, quit := exec.Command(control, "-d"), exec.Command(control)
	daemon.Env, quit.Env, quit.Stdin = append(os.Environ(), env...), append(os.Environ(), env...), strings.NewReader("quit\n")
	if err := daemon.Run(); err != nil {
		return notRun("the MPS daemon did not start: " + err.Error())
	}
	// With time to spare, so that the daemon is told to quit even if the workers hang.
	ctx, cancel := context.WithTimeout(ctx, checkTimeout/2)
	defer cancel()
	workers := command(ctx, "neighbours", env...)
	workers.Stdout = os.Stdout
	return errors.Join(workers.Run(), quit.Run())
}
