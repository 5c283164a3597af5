package dispatch

import (
	"context"
	"sync/atomic"
	"time"
)

const (
	beatEvery = time.Second
	// shortestStall is well under the 5 s for which a replica waits for a scheduler.
	shortestStall = 3 * time.Second
)

// pulse notices that the whole process has stood still, as when it is paused or swapped out.
type pulse struct{ last atomic.Pointer[beat] }

type beat struct{ at, woke time.Time }

func (p *pulse) run(ctx context.Context) {
	ticker := time.NewTicker(beatEvery)
	defer ticker.Stop()
	for ctx.Err() == nil {
		p.beat(time.Now())
		select {
		case <-ctx.Done():
		case <-ticker.C:
		}
	}
}

func (p *pulse) beat(now time.Time) { p.last.Store(&beat{at: now, woke: p.woke(now)}) }

// woke returns when the last stall ended, or zero. It needs no beat since then,
// as any goroutine may be the first to run again.
func (p *pulse) woke(now time.Time) time.Time {
	switch last := p.last.Load(); {
	case last == nil:
		return time.Time{}
	case now.Sub(last.at) > shortestStall:
		return now
	default:
		return last.woke
	}
}
