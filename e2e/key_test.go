package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

func TestAFullDiskLeavesTheKeysFileWhole(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "keys.hcl")
	cluster.Output(t, exec.CommandContext(t.Context(), cluster.Binary(t), "key", "new", "ops", "--admin", "--file", path))
	before := cluster.ReadFile(t, path)

	// The limit on a file's size, of one block, falls within the new key.
	said := cluster.Failure(t, exec.CommandContext(t.Context(), "sh", "-c", `ulimit -f 1; exec "$@"`, "sh",
		cluster.Binary(t), "key", "new", strings.Repeat("n", 2000), "--admin", "--file", path))
	if after := cluster.ReadFile(t, path); after != before || !strings.Contains(said, "no key was added") {
		t.Errorf("it said %q, and left:\n%s", said, after)
	}
}
