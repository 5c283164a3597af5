// Step is a scheduler with a pipeline step of its own. It has every command of
// caravan's that concerns the scheduler, and runs in place of `caravan scheduler`.
package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/nomad-caravan/caravan/scheduler"
	"github.com/nomad-caravan/caravan/scheduler/pipeline"
)

// prefer favours the candidates that have a label, such as the nodes of a rack.
var prefer = pipeline.Definition{Name: "prefer", Role: pipeline.Weigher, New: func(decode func(any) error) (pipeline.Step, error) {
	var options struct {
		Label string `hcl:"label"`
		Value string `hcl:"value"`
	}
	if err := decode(&options); err != nil {
		return nil, err
	}
	if options.Value == "" {
		return nil, errors.New("value: got nothing, which every candidate without the label would match")
	}
	return func(call *pipeline.Call) error {
		for i, c := range call.Candidates {
			if c.Label(options.Label) == options.Value {
				call.Set(i, 1)
			}
		}
		return nil
	}, nil
}}

func main() {
	root := &cobra.Command{Use: "step", SilenceUsage: true}
	root.AddCommand(scheduler.Commands(prefer)...)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := root.ExecuteContext(ctx)
	stop()
	if err != nil {
		os.Exit(1)
	}
}
