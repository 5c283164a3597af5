package placer

import (
	"context"
	"sync/atomic"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-caravan/caravan/internal/acl"
)

const (
	// waitTime is also how often a list is read again if nothing seems to change.
	waitTime = 30 * time.Second
	// feedPause keeps a busy cluster's every change from costing a whole list.
	feedPause = 100 * time.Millisecond
)

// feed says when one of Nomad's lists should be read again. It carries no data,
// so the loop that reads is never shown a list from before its own last write.
type feed struct {
	block  func(*nomad.QueryOptions) (*nomad.QueryMeta, error)
	cancel context.CancelFunc // nil unless it is watched
	fresh  atomic.Bool
}

// refresh reads a list if it may have changed, and watches it from then on.
func (p *Placer) refresh(ctx context.Context, f *feed, read func(context.Context) error) error {
	if f.cancel == nil {
		var watching context.Context
		watching, f.cancel = context.WithCancel(ctx)
		p.running.Go(func() { f.watch(watching, p.poke) })
	}
	if f.fresh.Swap(true) {
		return nil
	}
	err := read(ctx)
	if err != nil {
		f.fresh.Store(false)
	}
	return err
}

func (f *feed) stop() {
	if f.cancel != nil {
		f.cancel()
		f.cancel = nil
		f.fresh.Store(false)
	}
}

func (f *feed) watch(ctx context.Context, poke func()) {
	for index := uint64(0); ; {
		call, cancel := context.WithTimeout(ctx, waitTime+waitTime/2)
		query := nomad.QueryOptions{Namespace: nomad.AllNamespacesNamespace, WaitIndex: index, WaitTime: waitTime, PerPage: 1}
		meta, err := f.block(query.WithContext(call))
		cancel()
		f.fresh.Store(false)
		poke()

		pause := feedPause
		switch {
		case acl.Denied(err):
			index, pause = 0, deniedPause
		case err != nil: // The servers may come back with a lower index.
			index, pause = 0, errorPause
		default:
			index = max(meta.LastIndex, 1)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// metaOf adapts a call that lists to [feed.block].
func metaOf[T any](list func(*nomad.QueryOptions) (T, *nomad.QueryMeta, error)) func(*nomad.QueryOptions) (*nomad.QueryMeta, error) {
	return func(q *nomad.QueryOptions) (*nomad.QueryMeta, error) {
		_, meta, err := list(q)
		return meta, err
	}
}
