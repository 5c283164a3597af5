package pipeline_test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nomad-caravan/caravan/scheduler/pipeline"
)

// host is a candidate with a utilization and a rack.
type host struct {
	id, rack    string
	utilization float64
}

func (h host) ID() string { return h.id }

func (h host) Label(key string) string { return map[string]string{"meta.rack": h.rack}[key] }

func (h host) Figure(f pipeline.Figure) (float64, bool) {
	return h.utilization, f == pipeline.Utilization
}

var abc = pipeline.Request{
	ID:         "r1",
	Candidates: []pipeline.Candidate{host{"a", "", 90}, host{"b", "", 20}, host{"c", "", 50}},
	Weights:    []float64{1, 0, 0.5},
}

func utilization(call *pipeline.Call) error {
	report := call.Statistic("utilization", "%")
	for i, c := range call.Candidates {
		v, _ := c.Figure(pipeline.Utilization)
		report[i] = v
		call.Set(i, pipeline.Scale(v, 0, 100, 0, -1))
	}
	return nil
}

func giving(id string, v float64) pipeline.Step {
	return func(call *pipeline.Call) error {
		call.Set(slices.IndexFunc(call.Candidates, func(c pipeline.Candidate) bool { return c.ID() == id }), v)
		return nil
	}
}

// removing removes the candidates whose IDs are among the letters, and then returns err.
func removing(ids string, err error) pipeline.Step {
	return func(call *pipeline.Call) error {
		for i, c := range call.Candidates {
			if strings.Contains(ids, c.ID()) {
				call.Remove(i, "unwanted")
			}
		}
		return err
	}
}

func weigher(name string, step pipeline.Step) pipeline.Stage {
	return pipeline.Stage{Name: name, Role: pipeline.Weigher, Step: step}
}

func filter(name string, step pipeline.Step) pipeline.Stage {
	return pipeline.Stage{Name: name, Role: pipeline.Filter, Step: step}
}

func run(t *testing.T, req pipeline.Request, stages ...pipeline.Stage) (*pipeline.Decision, error) {
	t.Helper()
	p, err := pipeline.New("p", stages...)
	if err != nil {
		t.Fatal(err)
	}
	var d pipeline.Decision
	return &d, p.Run(req, &d)
}

func ranking(d *pipeline.Decision) (ids string) {
	for _, i := range d.Ranking() {
		ids += d.Candidates[i].ID
	}
	return ids
}

func wantScores(t *testing.T, d *pipeline.Decision, want ...float64) {
	t.Helper()
	for i, v := range d.Candidates {
		if math.Abs(v.Score-want[i]) > 1e-6 {
			t.Errorf("%s: got a score of %v, want %v", v.ID, v.Score, want[i])
		}
	}
}

func TestP1ScaleMapsAndClamps(t *testing.T) {
	got := []float64{pipeline.Scale(75, 0, 100, 0, -1), pipeline.Scale(150, 0, 100, 0, -1), pipeline.Scale(5, 5, 5, 0, -1), pipeline.Scale(1, 0, 2, 3, 3)}
	if want := []float64{-0.75, -1, 0, 0}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestP2AScoreAddsUpTheInputAndTheWeighers(t *testing.T) {
	d, _ := run(t, abc, weigher("utilization", utilization), weigher("locality", giving("b", 1)))
	wantScores(t, d, 0.045296, 0.564219, 0)
	if best, _ := d.Best(); best != 1 || ranking(d) != "bac" {
		t.Errorf("got the best at %d, and the order %s", best, ranking(d))
	}
}

func TestP3AMultiplierScalesItsWeigherAlone(t *testing.T) {
	locality := weigher("locality", giving("b", 1))
	locality.Multiplier = 0.5
	d, _ := run(t, abc, weigher("utilization", utilization), locality)
	wantScores(t, d, 0.045296, 0.183422, 0)
}

func TestP4ImpactWeighsEachMoveByTheStatistic(t *testing.T) {
	req := abc
	req.Weights = nil
	d, _ := run(t, req, weigher("utilization", utilization), weigher("again", utilization))
	if got := fmt.Sprint(ranking(d), d.Impact(0), d.Impact(1)); got != "bca[180] [0]" {
		t.Errorf("got %s", got)
	}
}

func TestP5NoFitIsAnAnswerAndAFiltersErrorIsNot(t *testing.T) {
	d, err := run(t, abc, filter("none", removing("abc", nil)), weigher("unreached", giving("a", 1)))
	if _, found := d.Best(); found || err != nil || d.Candidates[2].RemovedBy != "none" || d.Candidates[2].Reason != "unwanted" {
		t.Errorf("got %+v, %v", d.Candidates, err)
	}
	broken := errors.New("broken")
	d, err = run(t, abc, filter("f", removing("", broken)))
	if _, found := d.Best(); found || !errors.Is(err, broken) || d.Error != `filter "f": broken` {
		t.Errorf("got a winner %v, %v and %q", found, err, d.Error)
	}
}

func TestWhatBecomesOfAStepThatMisbehaves(t *testing.T) {
	panics := func(*pipeline.Call) error { panic("oops") }
	lenient := func(ids string, mayEmpty bool) pipeline.Stage {
		return pipeline.Stage{Name: "s", Role: pipeline.Weigher, Step: removing(ids, nil), MayRemove: true, MayEmpty: mayEmpty}
	}
	for name, c := range map[string]struct {
		stage       pipeline.Stage
		order, says string
		fails       bool
	}{
		"a filter panics":         {filter("s", panics), "", "panic: oops", true},
		"a filter weighs":         {filter("s", giving("a", 1)), "", "may not give activations", true},
		"a filter is late":        {pipeline.Stage{Name: "s", Role: pipeline.Filter, Step: removing("", nil), Timeout: time.Millisecond}, "", "over its timeout", true},
		"a premodifier fails":     {pipeline.Stage{Name: "s", Role: pipeline.Premodifier, Step: panics}, "", "oops", true},
		"a filter skips":          {filter("s", removing("a", pipeline.ErrSkip)), "acb", "", false},
		"a weigher panics":        {weigher("s", panics), "acb", "oops", false},
		"a weigher gives NaN":     {weigher("s", giving("b", math.NaN())), "acb", "want a finite number", false},
		"a weigher gives Inf":     {weigher("s", giving("b", math.Inf(1))), "acb", "want a finite number", false},
		"a weigher removes":       {weigher("s", removing("a", nil)), "acb", "same_candidates", false},
		"one that may, removes":   {lenient("a", false), "cb", "", false},
		"and removes all":         {lenient("abc", false), "acb", "some_remain", false},
		"one that may, empties":   {lenient("abc", true), "", "", false},
		"a premodifier reweights": {pipeline.Stage{Name: "s", Role: pipeline.Premodifier, Step: giving("b", 0.1)}, "bac", "", false},
	} {
		req, now := abc, time.Time{}
		req.Clock = func() time.Time { now = now.Add(time.Second); return now }
		d, err := run(t, req, c.stage)
		if got := d.Steps[0].Error; ranking(d) != c.order || (err != nil) != c.fails || !strings.Contains(got, c.says) || (got == "") != (c.says == "") {
			t.Errorf("%s: got the order %q, the report %q and the error %v", name, ranking(d), got, err)
		}
	}
}

func TestFiltersRunFirstAndLaterStepsSeeOnlyWhatRemains(t *testing.T) {
	d, _ := run(t, abc, weigher("w", func(call *pipeline.Call) error {
		call.Logf("%s sees %v", call.ID, call.Weights)
		return utilization(call)
	}), filter("f", removing("a", nil)))
	if w := d.Steps[1]; fmt.Sprint(d.Steps[0].Removed, w.Log, w.Activations, w.Statistics) != "1 [r1 sees [0 0.5]] [0 -0.2 -0.5] [{utilization % [NaN 20 50]}]" {
		t.Errorf("got %+v", d.Steps)
	}
}

func TestADecisionCanBeUsedAgain(t *testing.T) {
	p, _ := pipeline.New("p", filter("f", removing("a", nil)), weigher("w", utilization))
	d, _ := run(t, abc, filter("other", removing("bc", nil)), weigher("x", giving("a", 3)), weigher("y", utilization))
	allocations := testing.AllocsPerRun(10, func() { _ = p.Run(abc, d) })
	fresh, _ := run(t, abc, filter("f", removing("a", nil)), weigher("w", utilization))
	if got, want := fmt.Sprint(d.Candidates, d.Steps), fmt.Sprint(fresh.Candidates, fresh.Steps); got != want || allocations > 1 { // The one is the statistic's function.
		t.Errorf("got %s with %v allocations, want %s", got, allocations, want)
	}
}

func TestBadPipelinesAndRequestsAreRefused(t *testing.T) {
	pre := func(name string) pipeline.Stage {
		return pipeline.Stage{Name: name, Role: pipeline.Premodifier, Step: utilization}
	}
	for want, stages := range map[string][]pipeline.Stage{
		"a second step called": {weigher("w", utilization), filter("w", utilization)},
		"a second premodifier": {pre("a"), pre("b")},
		"lacks a name":         {weigher("w", nil)},
		"only a weigher":       {{Name: "f", Role: pipeline.Filter, Step: utilization, Multiplier: 2}},
		"a finite number":      {{Name: "w", Role: pipeline.Weigher, Step: utilization, Multiplier: math.NaN()}},
	} {
		if _, err := pipeline.New("p", stages...); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	for want, weights := range map[string][]float64{"1 weights for 3 candidates": {1}, "a finite number": {0, math.Inf(1), 0}} {
		req := abc
		req.Weights = weights
		if _, err := run(t, req); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
