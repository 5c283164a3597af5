package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-caravan/caravan/internal/agent"
	"github.com/nomad-caravan/caravan/internal/dev"
)

const readyTimeout = 5 * time.Minute

// runJob returns once the model can take work.
func runJob(ctx context.Context, cluster dev.Cluster, vectors string, maxRows int) error {
	cmd := exec.CommandContext(ctx, "nomad", "job", "run", "-detach",
		"-var", "vectors="+vectors, "-var", fmt.Sprint("dim=", dim), "-var", fmt.Sprint("max_rows=", maxRows), "job.nomad.hcl")
	cmd.Dir, cmd.Env = "examples/search", append(agent.Environ(), "NOMAD_ADDR="+cluster.Nomad.Addr)
	fmt.Printf("\n%s$ %s\n", cmd.Dir, strings.Join(cmd.Args, " "))
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("run the job: %w\n%s", err, out)
	}
	fmt.Println("The replica compiles search.cu and loads the vectors.")
	for deadline := time.Now().Add(readyTimeout); time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		if agent.GetOK(cluster.SchedulerURL+"/v2/models/search/ready") == nil {
			return nil
		}
		if err := errors.Join(ctx.Err(), jobFailure(cluster.Nomad.API)); err != nil {
			return err
		}
	}
	return fmt.Errorf("the model is not ready after %v", readyTimeout)
}

// jobFailure returns why waiting for the job is of no use, if so.
func jobFailure(nomad *api.Client) error {
	evals, _, err := nomad.Jobs().Evaluations("search", nil)
	if err != nil {
		return err
	}
	for _, eval := range evals {
		for _, m := range eval.FailedTGAllocs {
			return fmt.Errorf("this machine cannot run the job: it is short of %v and fails the constraints %v (is there a C++ compiler?)",
				slices.Sorted(maps.Keys(m.DimensionExhausted)), slices.Sorted(maps.Keys(m.ConstraintFiltered)))
		}
	}
	allocs, _, err := nomad.Jobs().Allocations("search", false, nil)
	for _, alloc := range allocs {
		if alloc.ClientStatus == api.AllocClientStatusFailed {
			var events strings.Builder
			for _, event := range alloc.TaskStates["search"].Events {
				fmt.Fprintf(&events, "\n  %s: %s", event.Type, event.DisplayMessage)
			}
			return fmt.Errorf("the task failed:%s", &events)
		}
	}
	return err
}
