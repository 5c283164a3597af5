package dispatch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/scheduler/internal/discovery"
	"github.com/nomad-caravan/caravan/scheduler/internal/model"
)

const (
	probeEvery = time.Second
	// probeTimeout is over [dialTimeout], so that a node that is gone is told from a server that is busy.
	probeTimeout = 5 * time.Second
	dialTimeout  = 3 * time.Second
	// maxPageBytes bounds what is read of a server's own pages.
	maxPageBytes = 8 << 20
)

var errBusy = fmt.Errorf("no answer to GET %s in %v", replica.ModelsPath, probeTimeout)

// probe is [Model.converse] for a server that joined by tags. Such a one sends no
// frames, so it is ready for as long as it lists its models, or is too busy to.
func (m *Model) probe(ctx context.Context, l *link, r *model.Replica) error {
	slots, err := discovery.ParseSlots(r.Slots)
	if err != nil {
		return err
	}
	if err := l.check(ctx); err != nil {
		return err
	}
	conversation, hangUp := context.WithCancel(ctx)
	defer hangUp()
	m.tell(ctx, func(now time.Time) {
		l.hangUp = hangUp
		m.state.Connected(r)
		m.state.Receive(now, r, replica.Ready{Description: replica.Description{
			JobID: r.JobID, Batching: replica.Batching{Policy: replica.PolicyPriority}, Loaded: replica.Loaded{Engine: "server", Slots: slots},
		}})
	})
	l.wasReady = true
	l.log.Info("replica is ready")
	m.d.running.Go(func() { m.watchServer(conversation, l, r) })

	for {
		select {
		case <-conversation.Done():
			return conversation.Err()
		case <-l.doubts:
		case <-time.After(probeEvery):
		}
		if err := l.check(conversation); err != nil && !errors.Is(err, errBusy) {
			return err
		}
	}
}

// doubt has a server that joined by tags probed at once.
func (l *link) doubt() {
	select {
	case l.doubts <- struct{}{}:
	default:
	}
}

func (l *link) check(ctx context.Context) error {
	status, _, err := l.get(ctx, replica.ModelsPath)
	if err == nil && (status < http.StatusOK || status >= http.StatusMultipleChoices) {
		return fmt.Errorf("GET %s: %d %s", replica.ModelsPath, status, http.StatusText(status))
	}
	return err
}

func (l *link) get(ctx context.Context, path string) (status int, page []byte, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, probeTimeout, errBusy)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, l.url+path, nil)
	if err != nil {
		return 0, nil, err
	}
	resp, err := l.transport.RoundTrip(req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	page, err = io.ReadAll(io.LimitReader(resp.Body, maxPageBytes))
	return resp.StatusCode, page, err
}

// HasJoined reports whether any server has joined by tags.
func (d *Dispatcher) HasJoined() bool {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.hasJoined
}

// Divide says among which schedulers those servers' slots are divided.
func (d *Dispatcher) Divide(peers model.Peers) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.peers = peers
	for _, m := range d.models {
		m.update(func(time.Time) { m.state.Divide(peers) })
	}
}
