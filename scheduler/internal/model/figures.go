package model

import (
	"math"
	"slices"
	"time"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/scheduler/pipeline"
)

const (
	historySamples    = 7
	historyMinSamples = 3
	// A history goes stale after historyLife and historyLifeBatches of its own
	// batches. That is when a replica that was avoided as slow is tried again.
	historyLife        = 5 * time.Second
	historyLifeBatches = 20
	// busyMemory is the time in which a batch's part in the busy figure fades by 1/e.
	busyMemory = 2 * time.Second
)

// Card is a GPU's load. A figure that it does not report is NaN.
type Card struct {
	// Utilization is a percentage.
	Utilization, FreeBytes float64
	// Stale is when the figures stop being believed.
	Stale time.Time
}

// Cards gives the load of GPUs, by UUID.
func (m *Model) Cards(byUUID map[string]Card) {
	for _, r := range m.replicas {
		if d := r.description; d != nil && d.Device != nil {
			r.card = byUUID[d.Device.UUID]
		}
	}
}

// history is how a replica has served its last few batches. Unlike its pace, it
// is timed from here, so it includes the network and other schedulers' batches.
type history struct {
	samples       int
	latency, rate float64 // the medians
	staleAt       time.Time

	busy   float64 // as of busyAt
	busyAt time.Time

	latencies, rates [historySamples]float64
}

func (h *history) add(now time.Time, f *flight, busy time.Duration, lanes int) {
	h.note(now, now.Sub(f.started), f.rows*lanes)
	h.busy, h.busyAt = h.busyPart(now)+(1-fade(busy))/float64(lanes), now
}

// note takes a latency, and the rows that the whole replica could run in that time.
func (h *history) note(now time.Time, took time.Duration, rows int) {
	if now.After(h.staleAt) {
		h.samples = 0
	}
	took = max(took, time.Microsecond)
	i := h.samples % historySamples
	h.latencies[i], h.rates[i] = took.Seconds(), float64(rows)/took.Seconds()
	h.samples++
	h.latency, h.rate = h.median(h.latencies), h.median(h.rates)
	h.staleAt = now.Add(historyLife + time.Duration(historyLifeBatches*h.latency*float64(time.Second)))
}

func (h *history) median(samples [historySamples]float64) float64 {
	n := min(h.samples, historySamples)
	slices.Sort(samples[:n])
	return samples[(n-1)/2]
}

func (h *history) known(now time.Time) bool {
	return h.samples >= historyMinSamples && !now.After(h.staleAt)
}

func (h *history) busyPart(now time.Time) float64 { return min(1, h.busy*fade(now.Sub(h.busyAt))) }

// fade is within 0.02 of e^(-d/busyMemory), and several times quicker to work out.
func fade(d time.Duration) float64 {
	x := float64(d) * (1 / float64(busyMemory))
	return 1 / (1 + x*(1+x*(1./2+x*(1./6+x*(1./24)))))
}

// ID is the replica's allocation, or its address if that is unknown.
func (r *Replica) ID() string {
	if id := r.allocID(); id != "" {
		return id
	}
	return r.Addr
}

// Label implements [pipeline.Candidate].
func (r *Replica) Label(key string) string {
	switch d := r.description; {
	case key == "node":
		return d.NodeName
	case key == "job":
		return d.JobID
	case key == "backend":
		return d.Backend
	case key == "card.model" && d.Device != nil:
		return d.Device.Name
	}
	return ""
}

// Figure implements [pipeline.Candidate].
func (r *Replica) Figure(f pipeline.Figure) (float64, bool) {
	if r.isServer() {
		if value, known, own := r.serverFigure(f); own {
			return value, known
		}
	}
	now := &r.model.now
	switch f {
	case pipeline.InFlight:
		return float64(r.rows) / float64(r.width), true
	case pipeline.Turns:
		return float64(r.model.batches - r.lastBatch), true
	case pipeline.Failures:
		return float64(r.failures), true
	case pipeline.Rest:
		return now.Sub(r.lastSent).Seconds(), !r.lastSent.IsZero()
	case pipeline.Busy:
		return r.history.busyPart(*now), true
	case pipeline.Latency:
		return r.history.latency * r.overdue(), r.history.known(*now)
	case pipeline.Rate:
		return r.history.rate / r.overdue(), r.history.known(*now)
	case pipeline.Utilization:
		return r.card.Utilization, r.believes(r.card.Utilization) && !polls(r.description)
	case pipeline.FreeMemory:
		return r.card.FreeBytes, r.believes(r.card.FreeBytes)
	}
	return 0, false
}

// overdue is how many times its usual latency the oldest batch has taken, if more
// than once. A replica that has stalled reads as slow before any batch comes back.
func (r *Replica) overdue() float64 {
	if len(r.flights) == 0 || r.history.samples == 0 {
		return 1
	}
	return max(1, r.model.now.Sub(r.flights[0].started).Seconds()/r.history.latency)
}

func (r *Replica) believes(figure float64) bool {
	return r.model.now.Before(r.card.Stale) && !math.IsNaN(figure)
}

// polls reports whether the card reads as fully used however idle the replica is.
func polls(d *replica.Description) bool { return d.Engine == "kernel" }
