package scheduler

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/internal/tensor"
	"github.com/nomad-caravan/caravan/scheduler/internal/kserve"
)

// scene is a scheduler's cluster and its load.
type scene struct {
	models, replicasEach, clients, bytes int
	// busy is the time that a batch takes, so that the clients' requests queue.
	busy time.Duration
}

// BenchmarkTenfold gives a scheduler's processor time in a scene with ten times of one
// thing, over that in the plain scene: for a request, and for finding and joining the replicas.
func BenchmarkTenfold(b *testing.B) {
	for _, pair := range []struct {
		name         string
		plain, large scene
	}{
		{"models=20to200", scene{20, 5, 16, 64, 0}, scene{200, 5, 16, 64, 0}},
		{"replicas=20to200", scene{1, 20, 16, 64, 0}, scene{1, 200, 16, 64, 0}},
		{"depth=100to1000", scene{1, 1, 100, 64, 4 * time.Millisecond}, scene{1, 1, 1000, 64, 4 * time.Millisecond}},
		{"tensor=60to600KB", scene{1, 1, 4, 60_000, 0}, scene{1, 1, 4, 600_000, 0}},
	} {
		b.Run(pair.name, func(b *testing.B) {
			plainStart, plain := pair.plain.start(b)
			largeStart, large := pair.large.start(b)
			var ratios []float64
			for b.Loop() {
				ratios = append(ratios, large()/plain())
			}
			slices.Sort(ratios)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(largeStart/plainStart, "start-ratio")
			b.ReportMetric(ratios[len(ratios)/2], "request-ratio")
			b.ReportMetric(ratios[0], "least")
			b.ReportMetric(ratios[len(ratios)-1], "most")
		})
	}
}

// start returns the scheduler's seconds until all its replicas are ready, and a measure of those for a request.
func (s scene) start(b *testing.B) (startSeconds float64, requestSeconds func() float64) {
	n, run := startNomad(b), replica.RunFunc(echo)
	if s.busy > 0 {
		run = slowLane(b, s.busy)
	}
	for i := range s.models * s.replicasEach {
		n.list(fmt.Sprint("m", i%s.models), startWorker(b, echoing(tensor.Uint8, 16, int64(s.bytes)), run))
	}
	r, proc := startProcess(b, n.block())
	used := func() float64 {
		var t unix.Timespec
		if err := unix.ClockGettime(int32(^proc.PID<<3|2), &t); err != nil { // That is clock_getcpuclockid.
			b.Fatal(err)
		}
		return float64(t.Nano()) / 1e9
	}
	for m := range s.models {
		r.awaitReplicas(b, fmt.Sprint("m", m), s.replicasEach)
	}
	load := func() float64 {
		before := used()
		answers := s.load(b, r)
		return (used() - before) / float64(answers)
	}
	defer load() // The first makes the connections.
	return used(), load
}

func (s scene) load(b *testing.B, r *rig) int64 {
	head := fmt.Sprintf(`{"inputs":[{"name":"x","datatype":"UINT8","shape":[1,%d],"parameters":{"binary_data_size":%[1]d}}],"parameters":{"binary_data_output":true}}`, s.bytes)
	var clients sync.WaitGroup
	var sent atomic.Int64
	for client := range s.clients {
		data := strings.Repeat(fmt.Sprintf("%04d", client), s.bytes/4)
		body := head + data
		clients.Go(func() {
			for start := time.Now(); time.Since(start) < time.Second && !b.Failed(); {
				path := fmt.Sprintf("/v2/models/m%d/infer", int(sent.Add(1))%s.models)
				if got := r.do(b.Context(), http.MethodPost, path, body, kserve.HeaderJSONLength, strconv.Itoa(len(head))); !strings.HasSuffix(got.body, data) {
					b.Errorf("got %d %.200s", got.status, got.body)
				}
			}
		})
	}
	clients.Wait()
	return sent.Load()
}
