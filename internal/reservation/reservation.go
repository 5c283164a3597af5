// Package reservation carries a task's GPUs from the device plugin to the task
// driver. Nomad has no field for them, so they travel as variables.
package reservation

import (
	"fmt"
	"strconv"
	"strings"
)

const (
	// VisibleDevices is also what makes Nomad's Docker driver use NVIDIA's runtime.
	VisibleDevices = "NVIDIA_VISIBLE_DEVICES"
	// ShareGiB is set only for a share of a card.
	ShareGiB = "CARAVAN_GPU_SHARE_GIB"
)

// GPUs is what one task holds. The zero value holds nothing.
type GPUs struct {
	// UUIDs name whole cards or MIG instances, or the one card of a share.
	UUIDs []string `json:"uuids,omitempty"`
	// ShareGiB is 0 unless the task holds a share.
	ShareGiB int `json:"share_gib,omitempty"`
}

// Env returns the variables that the device plugin gives the task.
func (g GPUs) Env() map[string]string {
	env := map[string]string{}
	if len(g.UUIDs) > 0 {
		env[VisibleDevices] = strings.Join(g.UUIDs, ",")
	}
	if g.ShareGiB > 0 {
		env[ShareGiB] = strconv.Itoa(g.ShareGiB)
	}
	return env
}

// FromEnv undoes [GPUs.Env]. Give it the variables that came from device
// plugins alone: a jobspec can put anything in the task's own.
func FromEnv(env map[string]string) (GPUs, error) {
	var g GPUs
	if ids := env[VisibleDevices]; ids != "" {
		g.UUIDs = strings.Split(ids, ",")
	}
	if text, ok := env[ShareGiB]; ok {
		gib, err := strconv.Atoi(text)
		if err != nil || gib < 1 {
			return GPUs{}, fmt.Errorf("%s: got %q, want a whole number of GiB", ShareGiB, text)
		}
		g.ShareGiB = gib
	}
	return g, nil
}
