package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
	"github.com/nomad-caravan/caravan/internal/testenv"
)

const inOwnNetwork = "CARAVAN_TEST_OWN_NETWORK"

// The test runs itself again in a network and a mount namespace of its own, so
// that the bridge, its rules and CNI's files go away with it.
func TestDriverJoinsABridgeNetwork(t *testing.T) {
	t.Parallel()
	testenv.Root(t, "to make a bridge")
	cni := slices.DeleteFunc([]string{"/usr/lib/cni", "/opt/cni/bin"}, func(dir string) bool {
		_, err := exec.LookPath(filepath.Join(dir, "bridge"))
		return err != nil
	})
	_, noIP := exec.LookPath("ip")
	if _, err := exec.LookPath("iptables"); err != nil || noIP != nil || len(cni) == 0 {
		testenv.Lacks(t, "needs Debian's containernetworking-plugins, iptables and iproute2")
	}
	if os.Getenv(inOwnNetwork) == "" {
		const prepare = `ip link set lo up && mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /var/lib && exec "$@"`
		cmd := exec.CommandContext(t.Context(), "sh", "-c", prepare, "sh", os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v")
		cmd.Env = append(os.Environ(), inOwnNetwork+"=1", cluster.BinaryVariable+"="+cluster.Binary(t))
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS}
		out, _ := cmd.CombinedOutput()
		wantSaid(t, string(out), "--- PASS")
		return
	}

	// Nomad places no bridge job on CNI plugins that do not know their version, as Debian's do not.
	plugins := cluster.TempDir(t)
	for _, name := range []string{"bridge", "firewall", "host-local", "loopback", "portmap"} {
		script := fmt.Sprintf("#!/bin/sh\n[ -z \"$CNI_COMMAND\" ] || exec %s/%s\necho 'CNI %[2]s plugin v1.1.1' >&2\n", cni[0], name)
		if err := os.WriteFile(filepath.Join(plugins, name), []byte(script), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	c := cluster.Start(t, cluster.Options{NoDevice: true, AgentHCL: fmt.Sprintf("client {\n  cni_path = %q\n}", plugins)})
	s := c.StartScheduler(t)
	_, alloc := puppetJob{name: "bridged", network: `
mode = "bridge"
port "infer" { to = 9000 }`}.serve(t, c, s)
	if _, err := postEcho(t.Context(), s.URL, "bridged", 1); err != nil {
		t.Error(err)
	}
	wantSaid(t, inTask(t, c, alloc, "cat /proc/net/dev /proc/net/tcp*"), "eth0", fmt.Sprintf(":%04X", 9000))
}
