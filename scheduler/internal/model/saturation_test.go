package model

import (
	"testing"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/scheduler/batch"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

func TestAHighRequestIsAnsweredWithinThreeBatchesOfASaturatedReplica(t *testing.T) {
	const busy, rows = 10 * ms, 4
	w := newWorld(t)
	p := w.add(described(rows))
	var next int32
	submit := func(priority batch.Priority) *Request {
		next++
		req := w.request(0, []int32{next})
		req.Priority = priority
		_ = w.Submit(w.clock, req) // Most of the low ones find the queue full.
		w.step()
		return req
	}
	for range 20 {
		high := submit(batch.High)
		for range 3 {
			for range 10 * rows {
				submit(batch.Low)
			}
			w.pass(busy)
			p.reply(replica.Result{Busy: busy})
		}
		w.want(api.Completed, high)
	}
	if len(p.batches) != replica.CreditsPerLane {
		t.Errorf("the replica holds %s, so it is not saturated", p.holds())
	}
}
