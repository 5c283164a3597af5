package policy

import (
	"slices"

	"github.com/nomad-caravan/caravan/scheduler/internal/balance"
	"github.com/nomad-caravan/caravan/scheduler/internal/place"
	"github.com/nomad-caravan/caravan/scheduler/pipeline"
)

var (
	commonSteps = []pipeline.Definition{
		plain(pipeline.Premodifier, "even", balance.Even),
		withOptions(pipeline.Filter, "limit", balance.Limit{}),
		withOptions(pipeline.Filter, "label", balance.Label{}),
		withOptions(pipeline.Weigher, "scale", balance.Scale{}),
		plain(pipeline.Weigher, "round_robin", balance.RoundRobin),
		plain(pipeline.Weigher, "load", balance.Load),
		plain(pipeline.Weigher, "memory", balance.Memory),
		plain(pipeline.Weigher, "hybrid", balance.Hybrid),
	}
	routingSteps = slices.Concat(commonSteps, []pipeline.Definition{
		withOptions(pipeline.Filter, "failing", balance.Failing{After: 3, Pause: "1s"}),
		withOptions(pipeline.Filter, "slow", balance.Slow{Factor: 3}),
		plain(pipeline.Weigher, "in_flight", balance.InFlight),
		plain(pipeline.Weigher, "performance", balance.Performance),
	})
	placementSteps = slices.Concat(commonSteps, []pipeline.Definition{
		plain(pipeline.Weigher, "pack", place.Pack),
		plain(pipeline.Weigher, "best_fit", place.BestFit),
		plain(pipeline.Weigher, "fgd", place.FGD),
		plain(pipeline.Weigher, "emptiest", place.Emptiest),
		plain(pipeline.Weigher, "apart", place.Apart),
	})
)

func plain(role pipeline.Role, name string, step pipeline.Step) pipeline.Definition {
	return pipeline.Definition{Name: name, Role: role, New: func(func(any) error) (pipeline.Step, error) { return step, nil }}
}

type options interface {
	Step() (pipeline.Step, error)
}

func withOptions[O options](role pipeline.Role, name string, defaults O) pipeline.Definition {
	return pipeline.Definition{Name: name, Role: role, New: func(decode func(any) error) (pipeline.Step, error) {
		o := defaults
		if err := decode(&o); err != nil {
			return nil, err
		}
		return o.Step()
	}}
}
