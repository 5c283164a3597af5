// Package interop drives a real cluster with NVIDIA's stock tritonclient. This
// file starts the cluster, and the tests are in test_tritonclient.py.
package interop

import (
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
	"github.com/nomad-caravan/caravan/internal/testenv"
)

func TestMain(m *testing.M) { cluster.Main(m) }

func TestStockTritonClient(t *testing.T) {
	interpreter := testenv.Tool(t, "bin/python-interop")
	c := cluster.Start(t, cluster.Options{Env: []string{"LD_LIBRARY_PATH=" + filepath.Dir(cluster.Library(t, "libonnxruntime.so"))}})
	s := c.StartScheduler(t)
	python := func(args ...string) {
		cmd := exec.CommandContext(t.Context(), interpreter, append([]string{"-B"}, args...)...)
		cmd.Env = slices.Concat(c.Env, []string{"INTEROP_ADDR=" + s.Addr, "INTEROP_MODELS=" + c.Scratch})
		cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
		if err := cmd.Run(); err != nil {
			t.Fatalf("python %v: %v", args, err)
		}
	}

	c.RunExample(t, "echo")
	python("models.py", c.Scratch)
	models := []string{"identity", "scale", "minilm"}
	for _, name := range models {
		c.RunExample(t, "onnx", "name="+name, "model="+filepath.Join(c.Scratch, name+".onnx"))
	}
	for _, name := range append(models, "echo") {
		s.WaitReady(t, name)
	}
	python("-m", "pytest", "-p", "no:cacheprovider", "--verbose", "--tb=short")
}
