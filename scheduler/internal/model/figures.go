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
	latencies, rates [historySamples]float64
	samples          int
	latency, rate    float64 // the medians
	staleAt          time.Time

	busy   float64 // as of busyAt
	busyAt time.Time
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

func fade(d time.Duration) float64 { return math.Exp(-d.Seconds() / busyMemory.Seconds()) }

// candidate is a replica as a pipeline sees it.
type candidate Replica

func (c *candidate) ID() string {
	if id := (*Replica)(c).allocID(); id != "" {
		return id
	}
	return c.Addr
}

func (c *candidate) Label(key string) string {
	switch d := c.description; {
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

func (c *candidate) Figure(f pipeline.Figure) (float64, bool) {
	if c.description.Slots > 0 {
		if value, known, own := c.serverFigure(f); own {
			return value, known
		}
	}
	now := &c.model.now
	switch f {
	case pipeline.InFlight:
		return float64(c.rows) / float64(c.description.Lanes), true
	case pipeline.Turns:
		return float64(c.model.batches - c.lastBatch), true
	case pipeline.Failures:
		return float64(c.failures), true
	case pipeline.Rest:
		return now.Sub(c.lastSent).Seconds(), !c.lastSent.IsZero()
	case pipeline.Busy:
		return c.history.busyPart(*now), true
	case pipeline.Latency:
		return c.history.latency * c.overdue(), c.history.known(*now)
	case pipeline.Rate:
		return c.history.rate / c.overdue(), c.history.known(*now)
	case pipeline.Utilization:
		return c.card.Utilization, !polls(c.description) && c.believes(c.card.Utilization)
	case pipeline.FreeMemory:
		return c.card.FreeBytes, c.believes(c.card.FreeBytes)
	}
	return 0, false
}

// overdue is how many times its usual latency the oldest batch has taken, if more
// than once. A replica that has stalled reads as slow before any batch comes back.
func (c *candidate) overdue() float64 {
	if len(c.flights) == 0 || c.history.samples == 0 {
		return 1
	}
	return max(1, c.model.now.Sub(c.flights[0].started).Seconds()/c.history.latency)
}

func (c *candidate) believes(figure float64) bool {
	return c.model.now.Before(c.card.Stale) && !math.IsNaN(figure)
}

// polls reports whether the card reads as fully used however idle the replica is.
func polls(d *replica.Description) bool { return d.Engine == "kernel" }
