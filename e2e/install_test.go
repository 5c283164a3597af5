package e2e

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-caravan/caravan/e2e/internal/cluster"
)

func installInto(t *testing.T, dir string) *exec.Cmd {
	return exec.CommandContext(t.Context(), cluster.Binary(t), "install", "--plugin-dir", dir)
}

func TestInstallGivesAnAgentBothPluginsAndReplacesThemWhileTheyRun(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(cluster.TempDir(t), "new folder")
	config := cluster.Output(t, installInto(t, dir))
	c := cluster.Start(t, cluster.Options{NoDevice: true, NoDriver: true, AgentHCL: config})
	s := c.StartScheduler(t)
	job := c.RunExample(t, "echo")
	s.WaitReady(t, "echo")
	plugins := []string{cluster.DevicePlugin, cluster.DriverPlugin}
	before := map[string]os.FileInfo{}
	for _, plugin := range plugins {
		c.PluginPID(t, plugin)
		before[plugin], _ = os.Stat(filepath.Join(dir, plugin))
	}

	cluster.Output(t, installInto(t, dir))

	if entries, _ := os.ReadDir(dir); len(entries) != len(plugins) {
		t.Errorf("the folder holds %v, want %v", entries, plugins)
	}
	binary, _ := os.ReadFile(cluster.Binary(t))
	for _, plugin := range plugins {
		after, err := os.Stat(filepath.Join(dir, plugin))
		if err != nil {
			t.Fatal(err)
		}
		content, _ := os.ReadFile(filepath.Join(dir, plugin))
		if os.SameFile(before[plugin], after) || after.Mode() != 0o755 || !bytes.Equal(content, binary) {
			t.Errorf("%s, of mode %v, is not a new copy of caravan for all to run", plugin, after.Mode())
		}
	}
	c.StopAgent(os.Interrupt)
	c.StartAgent(t)
	s.WaitReady(t, "echo")
	if events := job.Events(t); strings.Count(events, "Started:") != 1 {
		t.Errorf("the task did not keep running:\n%s", events)
	}
}

func TestInstallNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	taken := t.TempDir()
	if err := os.Mkdir(filepath.Join(taken, cluster.DevicePlugin), 0o755); err != nil {
		t.Fatal(err)
	}
	for dir, want := range map[string]string{
		"":                "--plugin-dir is required",
		cluster.Binary(t): "not a directory",
		taken:             "write " + filepath.Join(taken, cluster.DevicePlugin),
	} {
		if got := cluster.Failure(t, installInto(t, dir)); !strings.Contains(got, want) {
			t.Errorf("into %q: got %q, want %q", dir, got, want)
		}
	}
	if entries, _ := os.ReadDir(taken); len(entries) != 1 {
		t.Errorf("a failure left %v", entries)
	}
}
