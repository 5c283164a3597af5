package device

import (
	"fmt"
	"slices"
	"strings"

	"github.com/nomad-caravan/caravan/internal/reservation"
)

// reserve returns the offers that one device block's IDs belong to, and the
// task's variables. It does not refuse a card that has turned unhealthy since
// Nomad chose it: that would fail the task for good, where a failed start is retried.
func reserve(offers []offer, ids []string) (held []offer, envs map[string]string, err error) {
	owners := map[string]*offer{}
	for i, o := range offers {
		for _, id := range o.ids() {
			owners[id] = &offers[i]
		}
	}
	var (
		gpus    reservation.GPUs
		unknown []string
	)
	for i, id := range ids {
		o := owners[id]
		if o == nil {
			unknown = append(unknown, id)
			continue
		}
		if o.shares > 0 && !slices.Contains(ids[:i], id) {
			gpus.ShareGiB++
		}
		if !slices.Contains(gpus.UUIDs, o.uuid) {
			gpus.UUIDs, held = append(gpus.UUIDs, o.uuid), append(held, *o)
		}
	}
	switch {
	case unknown != nil:
		return nil, nil, fmt.Errorf("unknown device IDs: %s", strings.Join(unknown, ","))
	case gpus.ShareGiB > 0 && len(held) > 1:
		return nil, nil, fmt.Errorf("shares must all be on one card, and these IDs span %s", strings.Join(gpus.UUIDs, " and "))
	}
	return held, gpus.BlockEnv(ids), nil
}
