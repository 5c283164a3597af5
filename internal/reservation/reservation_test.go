package reservation

import (
	"reflect"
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
