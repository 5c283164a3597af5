package cli

import (
	"testing"

	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

func TestWaitingFailsOnlyForAnUpdatedJobThatServesNothing(t *testing.T) {
	w := waiter{updated: map[string]bool{"updated": true}}
	serves := func(job string) api.Replica { return api.Replica{JobID: job, State: api.Ready} }
	standsBy := func(job string) api.Replica { return api.Replica{JobID: job, State: api.Standby} }
	for name, test := range map[string]struct {
		replicas []api.Replica
		want     bool
	}{
		"the update lost the name": {[]api.Replica{serves("stray"), standsBy("updated")}, true},
		"a stray job stands by":    {[]api.Replica{serves("updated"), standsBy("stray")}, false},
		"one of its own stands by": {[]api.Replica{serves("updated"), standsBy("updated")}, false},
	} {
		if got := w.updateStandsBy(api.Model{Replicas: test.replicas}); got != test.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}
