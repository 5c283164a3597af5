package cluster

import (
	"fmt"
	"os/exec"
	"testing"

	"github.com/nomad-caravan/caravan/internal/agent"
)

// Scheduler is a `caravan scheduler` process.
type Scheduler struct {
	*agent.Process
	// Addr is the host and port that it listens on, and URL the same with http://.
	Addr, URL string
	LogPath   string

	cluster *Cluster
}

// StartScheduler returns a scheduler that is live. The arguments follow
// `caravan scheduler --listen ADDR`.
func (c *Cluster) StartScheduler(tb testing.TB, args ...string) *Scheduler {
	tb.Helper()
	port := c.FreePort(tb)
	s := &Scheduler{Addr: agent.Loopback(port), cluster: c}
	s.URL = "http://" + s.Addr
	cmd := exec.Command(Binary(tb), append([]string{"scheduler", "--listen", s.Addr}, args...)...)
	cmd.Env = c.environ()
	s.Process, s.LogPath = Launch(tb, fmt.Sprintf("scheduler-%d", port), cmd)
	check(tb, s.Await(tb.Context(), func() error { return GetOK(s.URL + "/v2/health/live") }))
	return s
}

// Caravan returns a caravan command that is aimed at this scheduler.
func (s *Scheduler) Caravan(tb testing.TB, args ...string) *exec.Cmd {
	tb.Helper()
	return command(tb, s.cluster.environ("CARAVAN_ADDR="+s.URL), Binary(tb), args...)
}

// WaitReady waits until a replica of the model can take work.
func (s *Scheduler) WaitReady(tb testing.TB, model string) {
	tb.Helper()
	Wait(tb, "model "+model, func() error { return GetOK(s.URL + "/v2/models/" + model + "/ready") })
}

// GetOK is a condition for [Wait]: that a GET of url is answered with 200.
func GetOK(url string) error { return agent.GetOK(url) }
