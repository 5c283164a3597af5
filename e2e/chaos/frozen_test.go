package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

// reclaimTime is how soon a stopped scheduler's slots and lanes must serve another, on a slow machine.
const reclaimTime = 20 * time.Second

// freezeHolder stops a scheduler that has the server's only slot, and a lane of
// every replica that generates. It stays stopped until the other has been served by both.
func freezeHolder(r *run, f fault) error {
	holder, other := r.schedulers[f.scheduler], r.schedulers[(f.scheduler+1)%schedulerCount]
	if err := errors.Join(r.awaitReplicasOf(r.model(served)), r.awaitReplicasOf(r.model(stream))); err != nil {
		return err
	}
	other.with(func() { other.open = false })
	stop := r.saturate(holder, append(slices.Repeat([]string{stream}, 3*nodeCount), served, served)...)
	err := inTurn(
		func() error { return r.outlast(everyModel, other) },
		func() error {
			return r.await(holder.name+" to hold them all", func() error { return errors.Join(holder.usesAll(served), holder.usesAll(stream)) })
		},
		func() error { return syscall.Kill(holder.PID(), syscall.SIGSTOP) },
		func() error {
			other.with(func() { other.open = true })
			return atOnce([]string{served, stream}, func(model string) error {
				began := time.Now()
				err := r.ask(other, r.patientRequest(model))
				if took := time.Since(began); took > reclaimTime {
					return errors.Join(err, fmt.Errorf("a request for %s waited %v behind a stopped scheduler", model, took))
				}
				return err
			})
		},
	)
	return errors.Join(err, syscall.Kill(holder.PID(), syscall.SIGCONT), stop())
}

// patientRequest is one that its client will not give up.
func (r *run) patientRequest(model string) request {
	req := r.newRequest(model, rand.New(rand.NewPCG(*seed, uint64(lastRequest.Load()))))
	req.giveUp = ""
	return req
}

// saturate adds a client that never pauses for each of the models, until stop.
func (r *run) saturate(s *scheduler, models ...string) (stop func() error) {
	ctx, cancel := context.WithCancel(r.ctx)
	var running sync.WaitGroup
	for _, model := range models {
		running.Go(func() {
			for ctx.Err() == nil {
				if err := r.ask(s, r.patientRequest(model)); err != nil {
					r.fail(err)
				}
			}
		})
	}
	return func() error {
		cancel()
		running.Wait()
		return context.Cause(r.ctx)
	}
}

// usesAll fails unless the scheduler has work on each of a model's replicas.
func (s *scheduler) usesAll(model string) error {
	replicas, err := s.replicas(model)
	idle := func(r replica) bool { return r.State == "ready" && r.Running == 0 }
	return errors.Join(err, cluster.Want(slices.ContainsFunc(replicas, idle), false))
}
