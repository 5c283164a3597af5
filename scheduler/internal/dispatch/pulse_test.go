package dispatch

import (
	"testing"
	"time"
)

func TestAStallIsSeenBeforeAndAfterTheNextBeat(t *testing.T) {
	var p pulse
	at := func(seconds int64) time.Time { return time.Unix(seconds, 0) }
	want := func(now int64, woke time.Time) {
		t.Helper()
		if got := p.woke(at(now)); !got.Equal(woke) {
			t.Errorf("at %d s: got %v, want %v", now, got, woke)
		}
	}
	p.beat(at(0))
	p.beat(at(2))
	want(4, time.Time{})
	want(9, at(9))
	p.beat(at(10))
	p.beat(at(11))
	want(12, at(10))
}
