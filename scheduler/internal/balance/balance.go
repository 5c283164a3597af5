// Package balance has the pipeline steps that go by a candidate's figures and
// labels alone, and so serve routing and placement alike.
//
// A figure that is unknown is never taken for zero. Each step says what it does.
package balance

import (
	"math"

	"github.com/nomad-caravan/caravan/scheduler/pipeline"
)

// soft maps 0 and up onto 0 to 0.5, where tanh is quick and nearly straight. It
// needs no pass to find the largest, and keeps 0 and 1 closer than 0 and 100.
func soft(v, middle float64) float64 { return 0.5 * v / (v + middle) }

// RoundRobin prefers the candidate that has gone longest without being chosen.
// While the candidates stay the same, that is a cursor over them.
func RoundRobin(call *pipeline.Call) error {
	for i, c := range call.Candidates {
		turns, _ := c.Figure(pipeline.Turns)
		call.Set(i, soft(turns, 100))
	}
	return nil
}

// InFlight prefers the fewest rows in flight for each lane.
func InFlight(call *pipeline.Call) error {
	report := call.Statistic("in flight", "rows")
	for i, c := range call.Candidates {
		if rows, known := c.Figure(pipeline.InFlight); known {
			if report(i, rows); rows > 0 {
				call.Set(i, -soft(rows, 32))
			}
		}
	}
	return nil
}

// Load prefers the lowest utilization, or busy time where that is higher or all
// that is known. Ties go to the fewest in flight, and an unknown load comes last.
func Load(call *pipeline.Call) error {
	report := call.Statistic("load", "%")
	for i, c := range call.Candidates {
		percent, known := c.Figure(pipeline.Utilization)
		if busy, ok := c.Figure(pipeline.Busy); ok && (!known || 100*busy > percent) {
			percent, known = 100*busy, true
		}
		if !known {
			call.Set(i, -1)
			continue
		}
		rows, _ := c.Figure(pipeline.InFlight)
		report(i, percent)
		call.Set(i, -(math.Round(percent)+soft(rows, 32))/200)
	}
	return nil
}

// Performance prefers the highest rate ÷ latency. A candidate with no history
// goes first, or it would never get one. If none has a history, it is [Load].
func Performance(call *pipeline.Call) error {
	best := 0.0
	for _, c := range call.Candidates {
		if score, known := performance(c); known {
			best = max(best, score)
		}
	}
	if best == 0 {
		return Load(call)
	}
	report := call.Statistic("performance", "rows/s²")
	for i, c := range call.Candidates {
		score, known := performance(c)
		if !known {
			call.Set(i, 0.6)
			continue
		}
		report(i, score)
		call.Set(i, pipeline.Scale(score, 0, best, 0, 0.5))
	}
	return nil
}

func performance(c pipeline.Candidate) (score float64, known bool) {
	rate, hasRate := c.Figure(pipeline.Rate)
	latency, hasLatency := c.Figure(pipeline.Latency)
	return rate / (latency + 1e-6), hasRate && hasLatency
}

// Memory prefers the most free bytes. A candidate that does not say comes last.
func Memory(call *pipeline.Call) error {
	const gib = 1 << 30
	report := call.Statistic("free memory", "GiB")
	for i, c := range call.Candidates {
		bytes, known := c.Figure(pipeline.FreeMemory)
		if !known {
			call.Set(i, -0.5)
			continue
		}
		report(i, bytes/gib)
		call.Set(i, soft(bytes/gib, 32))
	}
	return nil
}

// Hybrid goes by the kind of work.
func Hybrid(call *pipeline.Call) error {
	switch call.Work {
	case "inference":
		return Performance(call)
	case "model_load":
		return Memory(call)
	}
	return RoundRobin(call)
}
