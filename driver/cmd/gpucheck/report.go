package main

import (
	"encoding/json"
	"fmt"
	"path/filepath"

	"github.com/google/renameio/v2"
)

const (
	reportFile = "report.json"
	logFile    = "log.txt"
)

// doubleName is what the tests' double of the CUDA driver calls its card.
const doubleName = "Test double"

type report struct {
	Caravan string `json:"caravan"`
	Card    string `json:"card"`
	// RealCard is false for a double, and where no card was found.
	RealCard bool     `json:"real_card"`
	NVRTC    string   `json:"nvrtc"`
	Outcome  outcome  `json:"outcome"`
	Summary  string   `json:"summary"`
	Checks   []result `json:"checks"`
	// LeftOut names the checks that -only did not pick.
	LeftOut []string `json:"left_out,omitempty"`
}

type result struct {
	Name    string   `json:"name"`
	Claim   string   `json:"claim"`
	Outcome outcome  `json:"outcome"`
	Seconds float64  `json:"seconds"`
	Notes   []string `json:"notes"`
}

// conclude gives the run the worst outcome of its checks.
func (r *report) conclude() {
	counts := map[outcome]int{}
	for _, c := range r.Checks {
		counts[c.Outcome]++
	}
	for _, o := range []outcome{passed, didNotRun, failed, hung} {
		if counts[o] > 0 {
			r.Outcome = o
		}
	}
	r.Summary = fmt.Sprintf("%d ok, %d failed, %d hung, %d not run", counts[passed], counts[failed], counts[hung], counts[didNotRun])
	if len(r.LeftOut) > 0 {
		r.Summary += fmt.Sprintf(", %d left out by -only", len(r.LeftOut))
	}
	if !r.RealCard {
		r.Summary += ". No card ran these checks"
	}
}

func (r *report) write(dir string) error {
	r.conclude()
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return renameio.WriteFile(filepath.Join(dir, reportFile), append(text, '\n'), 0o644)
}
