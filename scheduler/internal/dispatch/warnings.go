package dispatch

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

const closeReplicas = "set scheduler_keys in the driver's config, and restart the tasks"

// unguarded reports whether a replica admits anyone where that matters: off
// loopback, or for an operator who has shown with a signing key that it should not.
func (d *Dispatcher) unguarded(addr string, said *replica.Description) bool {
	if said == nil || said.ChecksTokens || said.AllocID == "" { // With no ID it joined by tags, and cannot check.
		return false
	}
	at, err := netip.ParseAddrPort(addr)
	return d.config.Issuer.Signs() || err != nil || !at.Addr().IsLoopback()
}

func (d *Dispatcher) warnOfUnguarded(models []api.Model) []string {
	count, nodes := 0, map[string]bool{}
	for _, m := range models {
		for _, r := range m.Replicas {
			if d.unguarded(r.Addr, r.Description) {
				count, nodes[r.Description.NodeName] = count+1, true
			}
		}
	}
	if count == 0 {
		return nil
	}
	return []string{fmt.Sprintf("anyone who can reach them can use %d of the replicas, on nodes [%.200s]; %s",
		count, strings.Join(slices.Sorted(maps.Keys(nodes)), ", "), closeReplicas)}
}
