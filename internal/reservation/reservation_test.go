package reservation

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"testing"
)

func TestGPUsSurviveTheEnvironment(t *testing.T) {
	for _, want := range []GPUs{{}, {UUIDs: []string{"GPU-a", "MIG-b"}}, {UUIDs: []string{"GPU-a"}, ShareGiB: 10}} {
		if got, err := FromEnv(want.Env()); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %+v, %v, want %+v", got, err, want)
		}
	}
	if _, err := FromEnv(map[string]string{ShareGiB: "0"}); err == nil {
		t.Error("a share of nothing was accepted")
	}
}

func TestDeviceBlocksAddUp(t *testing.T) {
	whole := func(uuids ...string) GPUs { return GPUs{UUIDs: uuids} }
	share := func(uuid string, gib int) GPUs { return GPUs{UUIDs: []string{uuid}, ShareGiB: gib} }
	for name, test := range map[string]struct {
		blocks []GPUs
		want   GPUs // or an error, if empty
	}{
		"one share":           {[]GPUs{share("GPU-a", 10)}, share("GPU-a", 10)},
		"whole cards":         {[]GPUs{whole("GPU-a", "GPU-b"), whole("MIG-c")}, whole("GPU-a", "GPU-b", "MIG-c")},
		"shares of one card":  {[]GPUs{share("GPU-a", 4), share("GPU-a", 4)}, share("GPU-a", 8)},
		"shares of two cards": {blocks: []GPUs{share("GPU-a", 4), share("GPU-b", 4)}},
		"a share and a card":  {blocks: []GPUs{share("GPU-a", 4), whole("GPU-b")}},
	} {
		env := map[string]string{}
		for i, block := range test.blocks {
			maps.Copy(env, block.BlockEnv([]string{fmt.Sprint("id", i)}))
		}
		got, err := FromEnv(env)
		slices.Sort(got.UUIDs)
		if !reflect.DeepEqual(got, test.want) || (err != nil) != (test.want.UUIDs == nil) {
			t.Errorf("%s: got %+v, %v, want %+v", name, got, err, test.want)
		}
	}
}
