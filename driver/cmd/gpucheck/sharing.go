package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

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
