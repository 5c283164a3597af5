package lifecycle

import (
	"syscall"
	"testing"
	"time"

	"github.com/nomad-caravan/caravan/driver/internal/meter"
)

// failing scripts workers that are ready at once, and fail after a while with those counts.
func failing(after time.Duration, counts meter.Reading, failure Failure) func(*fakeWorker) {
	return func(w *fakeWorker) {
		w.show(counts)
		close(w.ready)
		time.AfterFunc(after, func() { w.end("", new(failure)) })
	}
}

var (
	crash = Failure{Cause: CauseCrash, Message: "crashed"}
	busy  = meter.Reading{Started: 2, Done: 1}
)

func TestACrashLoopEndsItsTaskWhileADeploymentWatches(t *testing.T) {
	config := Config{MinHealthyTime: 10 * time.Second}
	for life := 100 * time.Millisecond; life < config.MinHealthyTime; life += 100 * time.Millisecond {
		for _, counts := range []meter.Reading{{}, {Started: 1}, busy} {
			run(t, config, failing(life, counts, crash), func(t *testing.T, f *fake) {
				select {
				case <-f.done:
				case <-time.After(config.MinHealthyTime):
					t.Errorf("workers that last %v with %+v pass for a healthy task", life, counts)
				}
			})
		}
	}
}

func TestASlowLoopOfIdleCrashesEndsItsTaskToo(t *testing.T) {
	run(t, Config{MinHealthyTime: 10 * time.Second}, failing(20*time.Second, meter.Reading{Started: 1, Done: 1}, crash), func(t *testing.T, f *fake) {
		time.Sleep(time.Minute)
		f.want(t, "0s launch", "20s launch")
		f.wantEvent(t, "crashed")
	})
}

func TestAWorkerThatCrashesSoonAfterItIsReadyBacksOffThoughItServes(t *testing.T) {
	run(t, Config{}, failing(3*time.Second, busy, crash), func(t *testing.T, f *fake) {
		time.Sleep(30 * time.Second)
		f.want(t, "0s launch", "3s launch", "7s launch", "12s launch", "19s launch", "26s launch")
	})
}

func TestWhatIsNoFaultOfTheModelCostsNeitherTimeNorTheTask(t *testing.T) {
	for name, born := range map[string]func(*fakeWorker){
		"a request that is too large": failing(time.Second, meter.Reading{Started: 1}, Failure{Cause: CauseOOM, Signal: syscall.SIGKILL}),
		"a kill":                      failing(time.Second, busy, Failure{Cause: CauseCrash, Signal: syscall.SIGKILL}),
	} {
		run(t, Config{MinHealthyTime: 10 * time.Second}, born, func(t *testing.T, f *fake) {
			time.Sleep(20*time.Second + time.Millisecond)
			if got := f.Status(); got.State != Running || got.Restarts != 20 {
				t.Errorf("%s: got %+v, want it running after 20 restarts", name, got)
			}
		})
	}
}

func TestAWorkerThatRunsOutOfMemoryUnaskedUsesUpTheRestarts(t *testing.T) {
	run(t, Config{}, failing(time.Second, meter.Reading{}, Failure{Cause: CauseOOM}), func(t *testing.T, f *fake) {
		f.wantEnd(t, "after 4 restarts")
	})
}
