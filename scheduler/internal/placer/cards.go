package placer

import (
	"context"
	"maps"
	"math"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sync/errgroup"

	"github.com/nomad-caravan/caravan/internal/acl"
	"github.com/nomad-caravan/caravan/scheduler/internal/model"
	"github.com/nomad-caravan/caravan/scheduler/internal/place"
	"github.com/nomad-caravan/caravan/scheduler/internal/template"
)

const (
	statsEvery    = 5 * time.Second
	statsLife     = 3 * statsEvery
	parallelStats = 4
)

// cards is what the loop and the poll of device statistics share.
type cards struct {
	// nodes is empty unless this scheduler places.
	nodes []*nomad.Node
	stats map[string]*place.Stats
}

// shareNodes has those nodes' cards polled too, and returns the last figures.
func (p *Placer) shareNodes(nodes []*nomad.Node) map[string]*place.Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cards.nodes = nodes
	return p.cards.stats
}

func (p *Placer) pollCards(ctx context.Context) {
	last := map[string]*place.Stats{}
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(statsEvery):
		}
		stats := p.readCards(ctx)
		for uuid, s := range last { // One poll that fails does not lose them.
			if stats[uuid] == nil && time.Now().Before(s.Stale) {
				stats[uuid] = s
			}
		}
		routed := make(map[string]model.Card, len(stats))
		for uuid, s := range stats {
			routed[uuid] = model.Card(*s)
		}
		p.Dispatcher.ReportCards(routed)
		p.mu.Lock()
		p.cards.stats, last = stats, stats
		p.mu.Unlock()
	}
}

// readCards asks the nodes that this scheduler routes to a card of, or might place on.
func (p *Placer) readCards(ctx context.Context) map[string]*place.Stats {
	nodes := map[string]bool{}
	for _, m := range p.Dispatcher.Status().Models {
		for _, r := range m.Replicas {
			if d := r.Description; d != nil && d.Device != nil && d.NodeID != "" {
				nodes[d.NodeID] = true
			}
		}
	}
	p.mu.Lock()
	for _, n := range p.cards.nodes {
		if n.Status == nomad.NodeStatusReady && n.NodeResources != nil && len(n.NodeResources.Devices) > 0 {
			nodes[n.ID] = true
		}
	}
	p.mu.Unlock()

	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(parallelStats)
	stats := map[string]*place.Stats{}
	for id := range nodes {
		group.Go(func() error {
			q, cancel := reading(ctx, "")
			defer cancel()
			host, err := p.Nomad.Nodes().Stats(id, q)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				maps.Copy(stats, cardStats(host.DeviceStats, time.Now().Add(statsLife)))
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		p.Log.Debug("the load of some cards is unknown", "error", acl.Failed(err, "read a node's statistics", acl.NodeRead))
	}
	return stats
}

// cardStats reads the names that Caravan's device plugin shares with nomad-device-nvidia.
func cardStats(groups []*nomad.DeviceGroupStats, stale time.Time) map[string]*place.Stats {
	all := map[string]*place.Stats{}
	for _, group := range groups {
		for id, device := range group.InstanceStats {
			uuid, ok := template.CardOf(group.Vendor, group.Type, group.Name, id)
			if !ok || device == nil || device.Stats == nil {
				continue
			}
			s := &place.Stats{Utilization: math.NaN(), FreeBytes: math.NaN(), Stale: stale}
			if v := device.Stats.Attributes["GPU utilization"]; v != nil && v.IntNumeratorVal != nil {
				s.Utilization = float64(*v.IntNumeratorVal)
			}
			if v := device.Stats.Attributes["Memory state"]; v != nil && v.IntNumeratorVal != nil && v.IntDenominatorVal != nil {
				s.FreeBytes = float64(*v.IntDenominatorVal-*v.IntNumeratorVal) * humanize.MiByte
			}
			all[uuid] = s
		}
	}
	return all
}
