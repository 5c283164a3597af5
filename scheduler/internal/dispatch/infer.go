package dispatch

import (
	"context"
	"errors"
	"time"

	"github.com/nomad-caravan/caravan/internal/tensor"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
	"github.com/nomad-caravan/caravan/scheduler/internal/model"
)

// Described reports whether a request can be checked and queued with no [Model.Await].
func (m *Model) Described() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.described
}

// Await wakes the model and waits for its first replica, since until then a request
// cannot be checked or queued. The queue's bounds on count and time apply. A zero deadline is none.
func (m *Model) Await(ctx context.Context, deadline time.Time) error {
	if m.Wake(); m.Described() {
		return nil
	}
	defer m.awaiting.Add(-1)
	if limit := m.d.config.Limits.MaxRequests; m.awaiting.Add(1) > int64(limit) {
		return api.Errorf(api.QueueFull, "model %q: %d requests already wait for its first replica", m.name, limit)
	}
	for {
		news, until, err := m.outlook(deadline)
		if news == nil {
			return err
		}
		var due <-chan time.Time
		if !until.IsZero() {
			due = time.After(time.Until(until))
		}
		select {
		case <-news:
		case <-due:
		case <-ctx.Done():
			return interrupted(ctx)
		case <-m.d.ctx.Done():
			return errStopping
		}
	}
}

// outlook returns what to wait for and until when, or else how the wait has ended.
func (m *Model) outlook(deadline time.Time) (news <-chan struct{}, until time.Time, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.described {
		return nil, until, nil
	}
	outcome := api.Unavailable
	if until = m.state.HoldUntil(); until.IsZero() || !deadline.IsZero() && deadline.Before(until) {
		until, outcome = deadline, api.Expired
	}
	if err = m.refusalLocked(); err == nil && !until.IsZero() && !time.Now().Before(until) {
		err = &api.Error{Outcome: outcome, Err: m.state.Unavailable()}
	}
	if err != nil {
		return nil, until, err
	}
	return m.news, until, nil
}

// interrupted says why a request's context has ended.
func interrupted(ctx context.Context) error {
	if cause, ok := errors.AsType[*api.Error](context.Cause(ctx)); ok {
		return cause
	}
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return api.Errorf(api.Expired, "the deadline passed")
	}
	return api.Errorf(api.Cancelled, "the client hung up")
}

// Infer runs a request, once the model has a description. The caller must then
// pass its record to [Model.Finish].
func (m *Model) Infer(ctx context.Context, req *model.Request) (outputs []tensor.Tensor, err error) {
	req.Done = make(chan struct{})
	var rows int64
	err = m.submit(req, func(state *model.Model, now time.Time, req *model.Request) error {
		err := state.Submit(now, req)
		rows = int64(req.Record().Rows)
		return err
	})
	if err != nil {
		return nil, err
	}
	m.rows.Add(rows)
	defer m.rows.Add(-rows)
	select {
	case <-req.Done:
	case <-ctx.Done():
		m.callOff(req, interrupted(ctx))
	}
	return req.Answer()
}

// submit wakes the model, and has admit take or refuse the request.
func (m *Model) submit(req *model.Request, admit func(*model.Model, time.Time, *model.Request) error) (err error) {
	if !m.update(func(now time.Time) {
		m.wakeLocked()
		err = admit(m.state, now, req)
	}) {
		return api.Errorf(api.Unavailable, "model %q is no longer served", m.name)
	}
	return err
}

// callOff returns once a request that was admitted has ended, if need be with that error.
func (m *Model) callOff(req *model.Request, cause error) {
	m.update(func(now time.Time) {
		select {
		case <-req.Done: // Its ID may be another's by now.
		default:
			_ = m.state.Cancel(now, req.ID, cause) // It fails only if the request has just ended.
		}
	})
	<-req.Done
}
