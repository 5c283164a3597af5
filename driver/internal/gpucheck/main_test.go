package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/kernel/cuda"
	"github.com/nomad-caravan/caravan/internal/cudatest"
	"github.com/nomad-caravan/caravan/internal/nvml/nvmltest"
	"github.com/nomad-caravan/caravan/internal/testenv"
)

// The test binary stands in for gpu-check, which starts itself again for each check.
func TestMain(m *testing.M) {
	if os.Getenv("GPU_CHECK_TEST_MAIN") != "" {
		main()
		return
	}
	m.Run()
}

func gpuCheck(t *testing.T, libraries string, args ...string) (string, error) {
	t.Helper()
	cmd := exec.Command(os.Args[0], append([]string{"-examples", testenv.Path(t, "examples"), "-batches", "100", "-vectors", "30", "-tiny-llama", "-python", "false"}, args...)...)
	cmd.Env = append(os.Environ(), "GPU_CHECK_TEST_MAIN=1", "LD_LIBRARY_PATH="+libraries, "CUDA_VISIBLE_DEVICES=")
	output, err := cmd.CombinedOutput()
	return string(output), err
}

func doubles(t *testing.T) (libraries string) {
	t.Helper()
	library, err := cudatest.Build(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	card, err := cuda.OpenCard(library.Path)
	if err != nil {
		t.Fatal(err)
	}
	h100 := nvmltest.H100()
	h100.UUID = card.UUID
	return filepath.Dir(library.Path) + ":" + filepath.Dir(nvmltest.New(t, h100).Path)
}

func wantLines(t *testing.T, report string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !strings.Contains(report, line) {
			t.Fatalf("the report lacks %q:\n%s", line, report)
		}
	}
}

func TestWithNoCardItSaysSoAndFails(t *testing.T) {
	report, err := gpuCheck(t, "")
	if wantLines(t, report, "there is no GPU to check"); err == nil {
		t.Error("it passed")
	}
}

func TestEveryCheckThatTheDoublesAllowPasses(t *testing.T) {
	t.Parallel()
	only := "ready|sandbox|slots|latency|relaunch|search|llama|idle|neighbours|kill|fault"
	if engine.FindTools(engine.Tools{}).CUDADriver == "" {
		only += "|nvml" // A real nvidia-smi would disagree with the double.
	}
	report, err := gpuCheck(t, doubles(t), "-only", only)
	wantLines(t, report, "on Test double (sm_90, 2 SMs)", "ring / launch", "search / bandwidth", "PyTorch is not measured", "CUDA_ERROR_ILLEGAL_ADDRESS", "a kernel on a share: utilization", " 0 failed, 0 not run")
	if err != nil {
		t.Error(err)
	}
}

func TestAWrongAnswerFailsTheReport(t *testing.T) {
	t.Parallel()
	examples := t.TempDir()
	if err := os.CopyFS(examples, os.DirFS(testenv.Path(t, "examples"))); err != nil {
		t.Fatal(err)
	}
	silent := "__device__ void echo(const caravan::Batch&) {}\nCARAVAN_KERNEL(echo, .block_threads = 32);"
	if err := os.WriteFile(filepath.Join(examples, "echo/echo.cu"), []byte(silent), 0o600); err != nil {
		t.Fatal(err)
	}
	report, err := gpuCheck(t, doubles(t), "-examples", examples, "-only", "ready")
	if wantLines(t, report, "FAILED   ready", "came back wrong", "0 ok, 1 failed"); err == nil {
		t.Error("it passed")
	}
}
