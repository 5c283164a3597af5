package cluster

import (
	"fmt"
	"os/exec"
	"testing"

	consulapi "github.com/hashicorp/consul/api"

	"github.com/nomad-caravan/caravan/internal/agent"
	"github.com/nomad-caravan/caravan/internal/testenv"
)

// ConsulConstraint must stand in the same block as a service whose provider is
// Consul. Without it Nomad asks for a newer Consul than conda-forge has.
const ConsulConstraint = `
constraint {
  attribute = "${attr.consul.version}"
  operator  = "semver"
  value     = ">= 1.7.0"
}
`

// consulHCL is for one server that talks to nothing but itself.
const consulHCL = `
data_dir             = %q
node_name            = "e2e"
server               = true
bootstrap_expect     = 1
bind_addr            = "127.0.0.1"
advertise_addr       = "127.0.0.1"
client_addr          = "127.0.0.1"
disable_update_check = true

ports {
  http     = %d
  server   = %d
  serf_lan = %d
  serf_wan = -1
  dns      = -1
  https    = -1
  grpc     = -1
}

performance {
  raft_multiplier = 1
}
`

// startConsul returns the host and port of a Consul that has a leader.
func (c *Cluster) startConsul(tb testing.TB) string {
	tb.Helper()
	port := c.FreePort(tb)
	addr := agent.Loopback(port)
	config := writeTemp(tb, "consul.hcl", fmt.Sprintf(consulHCL, tb.TempDir(), port, c.FreePort(tb), c.FreePort(tb)))
	cmd := exec.Command(testenv.Tool(tb, "bin/consul"), "agent", "-config-file", config)
	cmd.Env = agent.Environ()
	p, _ := Launch(tb, "consul", cmd)

	var err error
	c.Consul, err = consulapi.NewClient(&consulapi.Config{Address: addr})
	check(tb, err)
	check(tb, p.Await(tb.Context(), func() error {
		nodes, _, err := c.Consul.Catalog().Nodes(nil)
		if err != nil {
			return err
		}
		return Want(len(nodes), 1)
	}))
	return addr
}
