package pipeline_test

import (
	"fmt"
	"log"

	"github.com/nomad-caravan/caravan/scheduler/pipeline"
)

// preferRack is a weigher that favours the candidates in one rack.
func preferRack(rack string) pipeline.Step {
	return func(call *pipeline.Call) error {
		for i, c := range call.Candidates {
			if c.Label("meta.rack") == rack {
				call.Set(i, 1)
			}
		}
		return nil
	}
}

// A step is a function, and can be tried in a pipeline of its own. The folder
// examples/step has the rest: a [pipeline.Definition], and a scheduler that has it.
func Example() {
	p, err := pipeline.New("near", pipeline.Stage{Name: "rack", Role: pipeline.Weigher, Step: preferRack("r2"), Multiplier: 2})
	if err != nil {
		log.Fatal(err)
	}
	var d pipeline.Decision
	request := pipeline.Request{Candidates: []pipeline.Candidate{host{id: "a", rack: "r1"}, host{id: "b", rack: "r2"}}}
	if err := p.Run(request, &d); err != nil {
		log.Fatal(err)
	}
	for _, i := range d.Ranking() {
		fmt.Printf("%s %.2f\n", d.Candidates[i].ID, d.Candidates[i].Score)
	}
	// Output:
	// b 1.52
	// a 0.00
}
