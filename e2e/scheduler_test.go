package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

// What the moody kernel does to a batch that holds a row starting with that value.
const (
	moodCrash = -1
	moodHang  = -2
	moodFail  = -3
)

const moodyKernel = `#include <caravan.h>
__device__ void moody(const caravan::Batch& batch) {
  for (int row = 0; row < batch.rows; row++) {
    const volatile float* x = batch.in.x[row];
    if (*x == -1) *(volatile int*)nullptr = 1;
    while (*x == -2) {}
    if (*x == -3) batch.fail("a bad value");
  }
  for (int i = 0; i < batch.in.x.size(); i++) batch.out.y.data[i] = batch.in.x.data[i];
}
CARAVAN_KERNEL(moody);
`

// moodyJob runs the moody kernel, which is otherwise the echo example.
type moodyJob struct {
	name, namespace, provider, source string
	count, maxRows                    int
	maxWait                           string
}

func newMoodyJob(t *testing.T, c *cluster.Cluster, name string) moodyJob {
	source := c.WriteFile(t, name+".cu", []byte(moodyKernel))
	return moodyJob{name: name, namespace: "default", provider: "nomad", source: source, count: 1, maxRows: 8, maxWait: "0s"}
}

func (j moodyJob) String() string {
	constraint := ""
	if j.provider == "consul" {
		constraint = cluster.ConsulConstraint
	}
	return fmt.Sprintf(`
job %[1]q {
  namespace = %[2]q
  group "g" {
    count = %[5]d
    %[8]s
    update {
      min_healthy_time = "100ms"
    }
    restart {
      attempts = 0
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    network {
      port "infer" {}
    }
    service {
      name     = %[1]q
      port     = "infer"
      provider = %[3]q
      tags     = ["caravan"]
      check {
        type     = "http"
        path     = "/ready"
        interval = "1s"
        timeout  = "1s"
      }
    }
    task "t" {
      driver = "kernel"
      config {
        hang_timeout = "2s"
        kernel {
          source = %[4]q
          input {
            name     = "x"
            datatype = "FP32"
            shape    = [16]
          }
          output {
            name     = "y"
            datatype = "FP32"
            shape    = [16]
          }
        }
        batching {
          max_rows = %[6]d
          max_wait = %[7]q
        }
      }
      resources {
        cpu    = 50
        memory = 400
      }
    }
  }
}`, j.name, j.namespace, j.provider, j.source, j.count, j.maxRows, j.maxWait, constraint)
}

// keepCalling loads a model until the test ends, and fails it if any request
// does. The function that it returns waits for a hundred more answers.
func keepCalling(t *testing.T, s *cluster.Scheduler, model string) (more func()) {
	var clients sync.WaitGroup
	var answers atomic.Int64
	for range 4 {
		clients.Go(func() {
			for !t.Failed() {
				if _, err := postEcho(t.Context(), s.URL, model, int(answers.Add(1)%1e6)); t.Context().Err() != nil {
					return
				} else if err != nil {
					t.Error(err)
				}
				time.Sleep(2 * time.Millisecond)
			}
		})
	}
	t.Cleanup(clients.Wait)
	return func() {
		t.Helper()
		target := answers.Load() + 100
		cluster.Wait(t, "more answers", func() error { return cluster.Want(answers.Load() >= target || t.Failed(), true) })
	}
}

func waitStatus(t *testing.T, s *cluster.Scheduler, model, text string) {
	t.Helper()
	cluster.Wait(t, "status shows "+text, func() error {
		if out, _ := s.Caravan(t, "status", model).CombinedOutput(); !strings.Contains(string(out), text) {
			return errors.New(string(out))
		}
		return nil
	})
}

func TestScheduler(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{NoDevice: true, Consul: true, RawExec: true})
	s := c.StartScheduler(t)
	for name, test := range map[string]func(*testing.T, *cluster.Cluster, *cluster.Scheduler){
		"only the guilty request in a batch fails":   onlyTheGuiltyRequestFails,
		"a kill and a rolling update fail nothing":   aKillAndARollFailNothing,
		"a model in Consul is in its own namespace":  aModelInConsulIsInItsNamespace,
		"the sidecar example serves its application": theSidecarServesItsApplication,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, c, s)
		})
	}
}

func onlyTheGuiltyRequestFails(t *testing.T, c *cluster.Cluster, s *cluster.Scheduler) {
	job := newMoodyJob(t, c, "moody")
	job.maxWait = "1m" // So that all eight requests share one batch.
	c.RunJob(t, job.String())
	s.WaitReady(t, job.name)
	for _, mood := range []int{moodFail, moodCrash, moodHang} {
		var requests sync.WaitGroup
		for _, n := range []int{1, 2, 3, 4, mood, 5, 6, 7} {
			requests.Go(func() {
				_, err := postEcho(t.Context(), s.URL, job.name, n)
				failure, _ := errors.AsType[*inferError](err)
				if n == mood && (failure == nil || failure.Status != http.StatusBadGateway) || n != mood && err != nil {
					t.Errorf("request %d, in a batch with %d: got %v", n, mood, err)
				}
			})
		}
		requests.Wait()
	}
}

func aKillAndARollFailNothing(t *testing.T, c *cluster.Cluster, s *cluster.Scheduler) {
	job := newMoodyJob(t, c, "rolled")
	job.count = 2
	allocs := c.RunJob(t, job.String()).WaitAllocs(t, "running", 2)
	waitStatus(t, s, job.name, "2/2")
	more := keepCalling(t, s, job.name)
	more()

	workers := c.PIDs(t, func(args []string) bool {
		return slices.Contains(args, "worker") && slices.Contains(args, allocs[0].ID)
	})
	if len(workers) != 1 {
		t.Fatalf("got workers %v", workers)
	}
	if err := syscall.Kill(workers[0], syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	more()

	submit := func() {
		cluster.Output(t, c.Nomad(t, "job", "run", "-detach", c.WriteFile(t, "rolled.nomad.hcl", []byte(job.String()))))
	}
	job.maxRows = 3
	submit()
	out := cluster.Output(t, s.Caravan(t, "status", job.name, "--wait", "--json"))
	if strings.Contains(out, `"max_rows": 8`) || strings.Count(out, `"state": "ready"`) != 2 {
		t.Errorf("the roll is not over:\n%s", out)
	}
	more()

	job.source = c.WriteFile(t, "broken.cu", []byte("not a kernel"))
	submit()
	if out := cluster.Failure(t, s.Caravan(t, "status", job.name, "--wait")); !strings.Contains(out, "to version 2 failed") {
		t.Errorf("got %s", out)
	}
	more()
}

func aModelInConsulIsInItsNamespace(t *testing.T, c *cluster.Cluster, s *cluster.Scheduler) {
	if _, err := c.API.Namespaces().Register(&api.Namespace{Name: "team"}, nil); err != nil {
		t.Fatal(err)
	}
	job := newMoodyJob(t, c, "theirs")
	job.namespace, job.provider = "team", "consul"
	c.RunJob(t, job.String())
	s.WaitReady(t, "theirs@team")
	if _, err := postEcho(t.Context(), s.URL, "theirs@team", 1); err != nil {
		t.Error(err)
	}
	if _, err := postEcho(t.Context(), s.URL, "theirs", 1, "Caravan-Timeout", "200ms"); err == nil {
		t.Error("a bare name found a model in another namespace")
	}
}

func theSidecarServesItsApplication(t *testing.T, c *cluster.Cluster, _ *cluster.Scheduler) {
	c.RunExample(t, "echo")
	alloc := c.RunExample(t, "sidecar", "driver=raw_exec", "caravan="+cluster.Binary(t)).WaitAllocs(t, "running", 1)[0]
	cluster.Wait(t, "the application has its answer", func() error {
		if logs := c.Logs(alloc, "app", "stdout"); !strings.Contains(strings.ReplaceAll(logs, " ", ""), "14,15,16") {
			return errors.New(logs + c.Logs(alloc, "app", "stderr"))
		}
		return nil
	})
}

func TestTheSchedulerServesWhileNomadIsAway(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{NoDevice: true})
	s := c.StartScheduler(t)
	c.RunExample(t, "echo")
	s.WaitReady(t, "echo")
	more := keepCalling(t, s, "echo")

	c.StopAgent(os.Kill)
	waitStatus(t, s, "echo", "Discovery through nomad is failing")
	more()
	c.StartAgent(t)
	cluster.Output(t, s.Caravan(t, "status", "--wait"))
	more()
}
