package main

import "testing"

func TestAContextMustFitTheRoomThatAShareLeaves(t *testing.T) {
	for mib, want := range map[int64]outcome{525: passed, 769: failed} {
		if got := outcomeOf(judgeContext(mib << 20)); got != want {
			t.Errorf("%d MiB: got %v, want %v", mib, got, want)
		}
	}
}

// The double of NVML does not see what runs on that of CUDA.
func TestAContextThatNVMLDoesNotShowIsNoSuccess(t *testing.T) {
	t.Parallel()
	report, _ := wantReport(t, didNotRun, doubles(t), "-only", "context")
	wantLines(t, report, "would go unnoticed", "0 ok, 0 failed, 0 hung, 1 not run")
}
