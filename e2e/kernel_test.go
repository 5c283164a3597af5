package e2e

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

// starter is what `caravan kernel new` writes, in the cluster's scratch folder.
type starter struct {
	c            *cluster.Cluster
	name, source string
	jobspec      string
}

func newStarter(t *testing.T, c *cluster.Cluster, name string) *starter {
	t.Helper()
	dir := filepath.Join(t.TempDir(), name)
	cluster.Output(t, c.Caravan(t, "kernel", "new", dir))
	source, sourceErr := os.ReadFile(filepath.Join(dir, name+".cu"))
	jobspec, jobspecErr := os.ReadFile(filepath.Join(dir, "job.nomad.hcl"))
	if err := errors.Join(sourceErr, jobspecErr); err != nil {
		t.Fatal(err)
	}
	// Many of these run at once, on a node with few cores.
	return &starter{c, name, string(source), strings.Replace(string(jobspec), "cpu    = 1000", "cpu = 100", 1)}
}

// edit changes whichever of the two files has the text.
func (s *starter) edit(t *testing.T, old, replacement string) {
	t.Helper()
	if !strings.Contains(s.source+s.jobspec, old) {
		t.Fatalf("the starter lacks %q", old)
	}
	s.source, s.jobspec = strings.Replace(s.source, old, replacement, 1), strings.Replace(s.jobspec, old, replacement, 1)
}

func (s *starter) run(t *testing.T) *cluster.Job {
	t.Helper()
	s.c.WriteFile(t, s.name+".cu", []byte(s.source))
	return s.c.RunJob(t, s.jobspec)
}

func wantUnitRow(t *testing.T, s *cluster.Scheduler, model string) {
	t.Helper()
	s.WaitReady(t, model)
	reply, err := postInfer(t.Context(), s.URL, model, oneRow("x", []float32{0, 0, 2, 0}))
	if err != nil || !slices.Equal(reply.Outputs[0].Data, []float32{0, 0, 1, 0}) {
		t.Errorf("got %v, %v", reply, err)
	}
}

func TestWritingAKernel(t *testing.T) {
	t.Parallel()
	c := cluster.Start(t, cluster.Options{})
	s := c.StartScheduler(t)

	t.Run("built ahead", func(t *testing.T) {
		k := newStarter(t, c, "built")
		c.WriteFile(t, "built.cu", []byte(k.source))
		built := filepath.Join(c.Scratch, "built.so")
		k.edit(t, `source = "local/built.cu"`, `source = "`+built+`"`)
		cluster.Output(t, c.Caravan(t, "kernel", "build", c.WriteFile(t, "built.hcl", []byte(k.jobspec)), "-o", built, "--arch", "native"))
		k.run(t)
		wantUnitRow(t, s, "built")
	})

	t.Run("a crash is a 502, and the plugin and the task go on", func(t *testing.T) {
		k := newStarter(t, c, "crasher")
		k.edit(t, "float squares = 0;", "float squares = 0; if (x[0] < 0) *(volatile int*)8 = 1;")
		job, plugin := k.run(t), c.PluginPID(t, cluster.DriverPlugin)
		wantUnitRow(t, s, "crasher")
		_, err := postInfer(t.Context(), s.URL, "crasher", oneRow("x", []float32{-1, 0, 0, 0}))
		if failure, ok := errors.AsType[*inferError](err); !ok || failure.Status != http.StatusBadGateway {
			t.Errorf("got %v, want a 502", err)
		}
		wantUnitRow(t, s, "crasher")
		if events := job.Events(t); c.PluginPID(t, cluster.DriverPlugin) != plugin || strings.Contains(events, "Restarting:") {
			t.Errorf("the plugin or the task was restarted:\n%s", events)
		}
	})

	cutOff := c.WriteFile(t, "cut.npy", []byte("\x93NUMPY\x01\x00\x76\x00{'descr'"))
	for name, mistake := range map[string]struct{ old, replacement, want string }{
		"compile":  {"float squares = 0;", "float squares = zero;", "compile.cu:10: 'zero' was not declared"},
		"key":      {"kernel {", "kernel {\nbackends = \"cpu\"", `"backends"`},
		"datatype": {`"FP32"`, `"FLOAT"`, `kernel.input[0].datatype: got "FLOAT", want one of BOOL`},
		"shape":    {"[4]", "[-1, 4]", "kernel.input[0].shape: got [-1, 4], want the shape of one row"},
		"missing":  {`source = "local/missing.cu"`, `source = "local/other.cu"`, "kernel.source"},
		"cut-off":  {"kernel {", "kernel {\nresident {\nname = \"r\"\npath = \"" + cutOff + "\"\n}", "kernel.resident[0].path: " + cutOff + ": the .npy header is cut off"},
	} {
		t.Run(name+" fails the task without a restart", func(t *testing.T) {
			t.Parallel()
			k := newStarter(t, c, name)
			k.edit(t, mistake.old, mistake.replacement)
			alloc := k.run(t).WaitAllocs(t, "failed", 1)[0]
			status := cluster.Output(t, c.Nomad(t, "alloc", "status", alloc.ID))
			if !strings.Contains(status, mistake.want) || alloc.TaskStates[name].Restarts != 0 {
				t.Errorf("want %q and no restart:\n%s", mistake.want, status)
			}
		})
	}
}
