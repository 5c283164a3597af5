package model

import (
	"cmp"
	"slices"
	"time"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/scheduler/batch"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

// choose routes a batch: to the replica with the fewest rows in flight for each
// of its lanes, and of those, the one that has gone longest without a batch.
func choose(candidates []*Replica) *Replica {
	return slices.MinFunc(candidates, func(a, b *Replica) int {
		return cmp.Or(cmp.Compare(a.rows*b.description.Lanes, b.rows*a.description.Lanes), cmp.Compare(a.lastBatch, b.lastBatch))
	})
}

// route spends credits on the batches that are due, and then answers for the rest.
func (m *Model) route() {
	for _, r := range m.replicas {
		r.reserved = len(r.flights) > 0 && r.flights[0].alone
	}
	m.routeRetries()
	for m.routeNext() {
	}
	for _, r := range m.replicas {
		for ; r.recalls > 0; r.recalls-- {
			returned := min(r.credits, 1)
			r.credits -= returned
			m.send(r, replica.Return{Credits: uint32(returned)})
		}
	}
}

func (m *Model) routeNext() bool {
	if m.queue.Stats().Size == 0 {
		return false
	}
	candidates := make([]*Replica, 0, 8)
	for _, r := range m.replicas {
		if r.state != api.Ready || r.reserved || r.wanted || !m.hasRoom(r) {
			continue
		}
		if m.batchDue(r) && m.hasCredit(r) {
			candidates = append(candidates, r)
		}
	}
	if len(candidates) == 0 {
		return false
	}
	r := choose(candidates)
	parts := m.queue.Next(m.now, r.hint())
	pieces := make([]piece, len(parts))
	for i, part := range parts {
		pieces[i] = m.requests[part.ID].take(part)
	}
	m.launch(r, pieces, false)
	return true
}

// batchDue looks first among the requests that r is sure to answer in time.
// Under overload the oldest are always just about to expire, and to run those
// would waste every batch. They get their chance if the lane would else be idle.
func (m *Model) batchDue(r *Replica) bool {
	due := func() bool {
		at, ok := m.queue.Due(m.now, r.hint())
		return ok && m.reached(at)
	}
	if r.hopeful = false; due() {
		return true
	}
	r.hopeful = !r.lanesBusy()
	return r.hopeful && due()
}

// hasCredit reports whether r can be sent a batch now, and if not, asks it for a credit.
func (m *Model) hasCredit(r *Replica) bool {
	if r.credits == 0 && !r.wanted {
		r.wanted = true
		m.send(r, replica.Want{})
	}
	return r.credits > 0
}

func (m *Model) send(r *Replica, message replica.Message) {
	m.actions.Send = append(m.actions.Send, Send{To: r, Message: message})
}

// lanesBusy reports whether a batch sent to r now would wait behind another.
func (r *Replica) lanesBusy() bool { return len(r.flights) >= r.description.Lanes }

// hasRoom allows a batch to wait behind another only while r runs at its usual
// pace. That saves the lane a round trip, but the requests in the batch can no
// longer be overtaken, cancelled or routed elsewhere.
func (m *Model) hasRoom(r *Replica) bool {
	const usualBatches, network = 3, 2 * time.Millisecond
	if !r.lanesBusy() {
		return true
	}
	usual, known := r.pace.usual(m.now)
	return known && m.now.Sub(r.flights[0].sent) < usualBatches*usual+network
}

// hint lets a batch that could not start yet go on filling.
func (r *Replica) hint() batch.Hint {
	return batch.Hint{Size: r.maxRows(), FullOnly: r.lanesBusy(), Accepts: r.accepts}
}

func (m *Model) accepts(r *Replica, queued batch.Request) bool {
	req := m.requests[queued.ID]
	// The rest of a split request stays out of other batches until it is cleared.
	onTrial := req.suspect && req.answeredRows+req.unsentRows < req.rows
	return !onTrial && req.canGoTo(r) && m.inTime(r, req)
}

func (req *Request) canGoTo(r *Replica) bool { return (req.flying == 0 || req.on == r) && req.fits(r) }

// inTime reports whether r could answer a request by its deadline. One that it
// could not stays in the queue, for a quicker replica or for its deadline.
func (m *Model) inTime(r *Replica, req *Request) bool {
	usual, known := r.pace.usual(m.now)
	if !known {
		return true
	}
	rounds := max(1, req.unsentRows/(r.maxRows()*r.description.Lanes))
	left := req.Deadline.Sub(m.now) / time.Duration(rounds)
	switch {
	case r.lanesBusy():
		return left >= usual*5/2
	case r.hopeful:
		return left >= r.pace.least(req.Bytes/req.rows*min(req.unsentRows, r.maxRows()))
	}
	return left >= usual*3/2
}
