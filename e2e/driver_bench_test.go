package e2e

import (
	"fmt"
	"net/http"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/prometheus/procfs"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

// BenchmarkRestart kills two replicas' workers in turn. One is restarted in
// place, and the other by Nomad with no delay. It also reads what a supervisor
// costs, and what it and its worker use when idle.
func BenchmarkRestart(b *testing.B) {
	c := cluster.Start(b, cluster.Options{NoDevice: true})
	s := c.StartScheduler(b)
	_, inPlace := puppetJob{name: "in-place"}.serve(b, c, s)
	_, byNomad := puppetJob{name: "by-nomad", config: "restart_delays = []", restart: "attempts = 1000\ndelay = \"0s\""}.serve(b, c, s)

	var ours, nomads time.Duration
	for b.Loop() {
		ours += timeRestart(b, c, s, inPlace)
		nomads += timeRestart(b, c, s, byNomad)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(ours.Seconds()*1000/float64(b.N), "in-place-ms")
	b.ReportMetric(nomads.Seconds()*1000/float64(b.N), "by-nomad-ms")
	b.ReportMetric(float64(ours)/float64(nomads), "in-place/by-nomad")

	supervisor, worker := processOf(b, c, "supervisor", inPlace), processOf(b, c, "worker", inPlace)
	b.ReportMetric(float64(statOf(b, supervisor).ResidentMemory())/1e6, "supervisor-MB")
	const idle = 10 * time.Second
	before := statOf(b, supervisor).CPUTime() + statOf(b, worker).CPUTime()
	time.Sleep(idle)
	b.ReportMetric(100*(statOf(b, supervisor).CPUTime()+statOf(b, worker).CPUTime()-before)/idle.Seconds(), "idle-%core")
}

// timeRestart returns how long after a kill the replica says that it is ready again.
func timeRestart(b *testing.B, c *cluster.Cluster, s *cluster.Scheduler, alloc *api.Allocation) time.Duration {
	cluster.Wait(b, "an answer", func() error {
		_, err := postEcho(b.Context(), s.URL, alloc.JobID, 1)
		return err
	})
	port := alloc.AllocatedResources.Shared.Ports[0]
	url := fmt.Sprintf("http://%s:%d/ready", port.HostIP, port.Value)
	client := &http.Client{Timeout: cluster.Patience, Transport: &http.Transport{DisableKeepAlives: true}}
	worker := processOf(b, c, "worker", alloc)

	start := time.Now()
	if err := syscall.Kill(worker, syscall.SIGKILL); err != nil {
		b.Fatal(err)
	}
	for ; time.Since(start) < cluster.Patience; time.Sleep(time.Millisecond) {
		if syscall.Kill(worker, 0) == nil {
			continue
		}
		if resp, err := client.Get(url); err == nil {
			if resp.Body.Close(); resp.StatusCode == http.StatusOK {
				return time.Since(start)
			}
		}
	}
	b.Fatalf("%s did not come back", alloc.JobID)
	return 0
}

func processOf(b *testing.B, c *cluster.Cluster, role string, alloc *api.Allocation) int {
	pids := c.PIDs(b, func(args []string) bool { return slices.Equal(args, []string{"caravan", role, alloc.ID, "t"}) })
	if len(pids) != 1 {
		b.Fatalf("got %v as the %s of %s, want one process", pids, role, alloc.JobID)
	}
	return pids[0]
}

func statOf(b *testing.B, pid int) procfs.ProcStat {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		b.Fatal(err)
	}
	stat, err := proc.Stat()
	if err != nil {
		b.Fatal(err)
	}
	return stat
}
