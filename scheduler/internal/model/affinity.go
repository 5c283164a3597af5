package model

import (
	"slices"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/nomad-caravan/caravan/scheduler/internal/api"
	"github.com/nomad-caravan/caravan/scheduler/internal/delay"
)

// maxAffinityKeys bounds what clients can make a model remember.
const maxAffinityKeys = 1 << 15

// remember notes that r now holds the data of req's affinity key.
func (m *Model) remember(req *Request, r *Replica) {
	if req.Affinity == "" {
		return
	}
	if m.homes == nil {
		m.homes, _ = simplelru.NewLRU[string, *Replica](maxAffinityKeys, nil) // It fails only for a size below 1.
	}
	m.homes.Add(req.Affinity, r)
}

// home returns the replica that req is kept for, or nil if it may go to any.
func (m *Model) home(req *Request) *Replica {
	if req.Affinity == "" || req.roams || m.homes == nil || req.unsentRows < req.rows {
		return nil
	}
	if r, ok := m.homes.Peek(req.Affinity); ok && r.state == api.Ready && req.fits(r) {
		return r
	}
	return nil
}

// release makes one scan for each request that waits for its home while another
// replica stands idle. It reports whether any may now go elsewhere.
func (m *Model) release() (released bool) {
	m.homebound = slices.DeleteFunc(m.homebound, func(req *Request) bool { return req.ended || req.roams || req.unsentRows < req.rows })
	if len(m.homebound) == 0 {
		return false
	}
	idle := func(r *Replica) bool { return r.state == api.Ready && !r.reserved && !r.lanesBusy() }
	if !slices.ContainsFunc(m.replicas, idle) {
		return false
	}
	for _, req := range m.homebound {
		home := m.home(req)
		if home == nil || idle(home) && !home.wanted && !home.filtered && m.inTime(home, req) { // It waits only for its batch to fill.
			continue
		}
		result := m.routing.Delay.Scan(m.now, &req.wait, func(yield func(int, delay.Place) bool) {
			if home.filtered || yield(0, delay.Place{Resident: 1}) {
				yield(1, delay.Place{Fits: true})
			}
		})
		if req.roams = result.Answer == delay.Take; req.roams {
			released = true
		} else {
			m.reached(result.Wake)
		}
	}
	return released
}
