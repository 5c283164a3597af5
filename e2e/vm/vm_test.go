//go:build vm

package vm

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

func TestSystemdAndCgroupV2(t *testing.T) {
	h := install(t)
	t.Run("doctor finds no fault", func(t *testing.T) { t.Log(sh(t, "caravan doctor")) })
	t.Run("a task", func(t *testing.T) {
		k := h.serve(t, "shared", func(*api.TaskGroup, *api.Task) {})
		t.Run("has its limits", k.testLimits)
		t.Run("has a user of its own", k.testUser)
		t.Run("refuses a caller that has no key", k.testKey)
		t.Run("reports stats", k.testStats)
		t.Run("replaces a worker that runs out of memory", k.testWorkerOutOfMemory)
		t.Run("survives a restart of Nomad", k.testRestartOfNomad)
		t.Run("still has its limits", k.testLimits)
	})
	t.Run("a task with a core and memory_max", func(t *testing.T) {
		sh(t, "nomad operator scheduler set-config -memory-oversubscription=true")
		k := h.serve(t, "reserved", func(_ *api.TaskGroup, spec *api.Task) {
			spec.Resources = &api.Resources{Cores: new(1), MemoryMB: new(150), MemoryMaxMB: new(250)}
			spec.Config["restart_delays"] = []string{}
		})
		t.Run("has its limits", func(t *testing.T) {
			k.wantFiles(t, map[string]any{"cpuset.cpus": 0, "memory.low": 150 << 20, "memory.max": 250 << 20})
		})
		t.Run("tells Nomad which exit was for lack of memory", k.testTaskOutOfMemory)
	})
	t.Run("a task in a bridge network has the name servers of systemd-resolved", h.testBridgeDNS)
	t.Run("a scheduler keeps to the memory of its unit", testSchedulerMemory)
}

func testSchedulerMemory(t *testing.T) {
	if log := sh(t, "journalctl --output=cat --unit=caravan"); !strings.Contains(log, `limit="205 MiB" source=cgroup`) {
		t.Errorf("want four fifths of its 256 MiB as Go's limit, got\n%s", log)
	}
}

func (h host) testBridgeDNS(t *testing.T) {
	const server = "172.26.64.1" // The guest's own address on Nomad's bridge.
	sh(t, "echo DNS="+server+" >>/etc/systemd/resolved.conf; systemctl restart systemd-resolved")
	k := h.serve(t, "bridged", func(group *api.TaskGroup, _ *api.Task) { group.Networks[0].Mode = "bridge" })
	if got := k.exec(t, "grep ^nameserver /etc/resolv.conf"); got != "nameserver "+server {
		t.Errorf("got %q, want %s", got, server)
	}
}

func (k task) testUser(t *testing.T) {
	if uid := k.exec(t, "id -u"); strings.Contains(cluster.ReadFile(t, "/etc/passwd"), ":x:"+uid+":") {
		t.Errorf("it runs as %s, a user of the system", uid)
	}
}

func (k task) testKey(t *testing.T) {
	resp, err := http.Get(fmt.Sprintf("http://127.0.0.1:%d/frames", k.alloc.AllocatedResources.Shared.Ports[0].Value))
	check(t, err)
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusUnauthorized {
		t.Errorf("got %s, want 401", resp.Status)
	}
}

func (k task) wantFiles(t *testing.T, files map[string]any) {
	for name, want := range files {
		if got := k.read(t, name); got != fmt.Sprint(want) {
			t.Errorf("%s holds %s, want %v", name, got, want)
		}
	}
}

func (k task) testLimits(t *testing.T) {
	k.wantFiles(t, map[string]any{"memory.max": 200 << 20, "memory.low": 200 << 20, "memory.swap.max": 0, "cpu.weight": 8})
	// The agent's unit exempts it from the OOM killer, and children inherit that.
	for pid := range strings.FieldsSeq(k.read(t, "cgroup.procs")) {
		if got := sh(t, "cat /proc/"+pid+"/oom_score_adj"); strings.HasPrefix(got, "-") {
			t.Errorf("process %s has an oom_score_adj of %s", pid, got)
		}
	}
	if got := k.exec(t, "cat /proc/self/cgroup"); got != "0::"+strings.TrimPrefix(k.cgroup, "/sys/fs/cgroup") {
		t.Errorf("nomad alloc exec ran in %s, want %s", got, k.cgroup)
	}
}

func (k task) testStats(t *testing.T) {
	wait(t, "stats of a busy task", func() error {
		for range 20 {
			check(t, k.ask(2))
		}
		stats, err := k.nomad.Allocations().Stats(k.alloc, nil)
		if err != nil || stats.Tasks["t"] == nil {
			return fmt.Errorf("got %+v, %w", stats, err)
		}
		memory, cpu := stats.ResourceUsage.MemoryStats, stats.ResourceUsage.CpuStats
		if memory.RSS == 0 || memory.Usage == 0 || memory.Usage > 200<<20 || cpu.Percent == 0 || cpu.TotalTicks == 0 {
			return fmt.Errorf("got %+v and %+v", memory, cpu)
		}
		measured := slices.Sorted(maps.Keys(stats.Tasks["t"].Pids))
		return cluster.Want(strings.Join(measured, " "), k.processes(t))
	})
}

func (k task) processes(t *testing.T) string {
	return strings.Join(slices.Sorted(strings.FieldsSeq(k.read(t, "cgroup.procs"))), " ")
}

func (k task) testWorkerOutOfMemory(t *testing.T) {
	if k.ask(hog) == nil {
		t.Fatal("a worker took 1 GiB under a limit of 200 MB")
	}
	wait(t, "an event", func() error {
		told := func(e *api.TaskEvent) bool {
			return strings.Contains(e.DisplayMessage, "ran out of memory; the task's limit is 200 MB")
		}
		return cluster.Want(slices.ContainsFunc(k.state(t).Events, told), true)
	})
	k.waitReady(t)
	if got := k.state(t).Restarts; got != 0 {
		t.Errorf("Nomad restarted the task %d times, want only its worker replaced", got)
	}
}

func (k task) testRestartOfNomad(t *testing.T) {
	before := strings.Fields(k.processes(t))
	sh(t, "systemctl stop nomad")
	check(t, k.ask(3))
	stopped := time.Now()
	// A reload has systemd apply its own idea of the cgroups again.
	sh(t, "systemctl start nomad; systemctl daemon-reload")
	k.waitForDriver(t, stopped)
	restarted := time.Now()
	sh(t, "systemctl restart nomad")
	check(t, k.ask(4))
	k.waitForDriver(t, restarted)
	k.testStats(t) // They come only once the plugin has recovered the task.

	after := strings.Fields(k.processes(t))
	if slices.ContainsFunc(before, func(pid string) bool { return !slices.Contains(after, pid) }) {
		t.Errorf("the task's processes were %v, and are %v", before, after)
	}
	if state := k.state(t); state.State != "running" || state.Restarts != 0 {
		t.Errorf("the task is %s after %d restarts, want it running after none", state.State, state.Restarts)
	}
}

// The cgroup and its count of kills outlast a restart by Nomad.
func (k task) testTaskOutOfMemory(t *testing.T) {
	for i, order := range []int{hog, crash} {
		k.waitReady(t)
		if k.ask(order) == nil {
			t.Fatalf("the worker survived order %d", order)
		}
		exit := k.waitEvents(t, api.TaskTerminated, i+1)[i]
		if got, want := exit.Details["oom_killed"], fmt.Sprint(order == hog); got != want {
			t.Errorf("%s: got oom_killed %s, want %s", exit.DisplayMessage, got, want)
		}
	}
}
