package model

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/nomad-caravan/caravan/scheduler/batch"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

// Submit admits a request, or says why not. The model must have a [Model.Description].
func (m *Model) Submit(now time.Time, req *Request) error {
	if err := m.arrive(now, req, 0); err != nil {
		return err
	}
	err := req.bind(m.newest)
	for i := 0; err != nil && i < len(m.replicas); i++ {
		if r := m.replicas[i]; r.expected() && req.bind(r) == nil {
			err = nil
		}
	}
	if err != nil {
		return &api.Error{Outcome: api.Invalid, Err: err}
	}
	if err = m.enqueue(now, req, req.rows, req.class()); err == nil && req.Affinity != "" {
		m.homebound = append(m.homebound, req)
	}
	return err
}

// arrive starts a request's record, and refuses it if the wait for a replica is over.
func (m *Model) arrive(now time.Time, req *Request, rows int) error {
	req.record = api.Request{ID: req.ID, Model: m.name, Priority: req.Priority, Rows: rows, Arrived: now, Deadline: req.Deadline}
	if until := m.HoldUntil(); !until.IsZero() && !until.After(now) {
		return m.Unavailable()
	}
	return nil
}

func (m *Model) enqueue(now time.Time, req *Request, size int, class string) error {
	err := m.queue.Submit(now, batch.Request{ID: req.ID, Priority: req.Priority, Deadline: req.Deadline, Size: size, Bytes: req.Bytes, Class: class})
	if err != nil {
		return m.refusal(now, req, err)
	}
	if m.requests[req.ID] = req; !req.Deadline.IsZero() {
		req.wait.Deadline = now.Add(req.Deadline.Sub(now) / 2) // The other half is for running.
	}
	return nil
}

func (m *Model) refusal(now time.Time, req *Request, err error) error {
	switch stats := m.queue.Stats(); {
	case errors.Is(err, batch.ErrFull):
		err = fmt.Errorf("model %q: %w, with %d requests and %d bytes", m.name, err, stats.Waiting+stats.Preempted, stats.Bytes)
		return &api.Error{Outcome: api.QueueFull, Err: err, RetryAfter: m.timeToRun(now, stats.Size)}
	case errors.Is(err, batch.ErrTooLarge):
		return api.Errorf(api.TooLarge, "%w: got %d bytes, want at most %d", err, req.Bytes, m.limits.MaxBytes)
	case errors.Is(err, batch.ErrDeadline):
		return api.Errorf(api.Expired, "%w before the request was queued", err)
	}
	return api.Errorf(api.Conflict, "request %q: %w", req.ID, err)
}

func (m *Model) timeToRun(now time.Time, rows int) time.Duration {
	var rowsPerSecond float64
	for _, r := range m.replicas {
		if busy, ok := r.pace.usual(now); ok && r.state == api.Ready {
			rowsPerSecond += float64(r.description.Lanes*r.maxRows()+r.description.Slots) / cmp.Or(busy, 1).Seconds()
		}
	}
	if rowsPerSecond == 0 {
		return 0
	}
	return time.Duration(float64(rows) / rowsPerSecond * float64(time.Second))
}
