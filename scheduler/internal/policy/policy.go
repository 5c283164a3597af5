// Package policy holds the named pipelines that a model may choose from: those
// that are built in, and those of the scheduler's config.
package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/nomad-caravan/caravan/scheduler/internal/place"
	"github.com/nomad-caravan/caravan/scheduler/pipeline"
)

// Default is the pipeline of a model that names none.
const Default = "default"

// Pipelines is those of one purpose, by name.
type Pipelines map[string]*pipeline.Pipeline

// Get returns the pipeline of that name, or for an empty name the default.
func (p Pipelines) Get(name string) (*pipeline.Pipeline, error) {
	if found := p[cmp.Or(name, Default)]; found != nil {
		return found, nil
	}
	return nil, fmt.Errorf("got pipeline %.60q, want one of %q", name, slices.Sorted(maps.Keys(p)))
}

// Set is every pipeline that a scheduler has.
type Set struct {
	Routing, Placement Pipelines
}

// Builtin returns the pipelines that need no config.
func Builtin() Set {
	p, _ := pipeline.New(Default,
		pipeline.Stage{Name: "apart", Role: pipeline.Weigher, Step: place.Apart, Multiplier: 4},
		pipeline.Stage{Name: "best_fit", Role: pipeline.Weigher, Step: place.BestFit})
	return Set{Placement: Pipelines{Default: p}}
}
