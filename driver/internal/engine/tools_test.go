package engine

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// install makes empty files under a new folder.
func install(t *testing.T, names ...string) string {
	t.Helper()
	dir := t.TempDir()
	for _, name := range names {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, nil, 0o755)); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestConfigComesBeforeTheLibraryPath(t *testing.T) {
	dir := install(t, "libnvrtc.so.12", "libnvrtc.so.13", "libcuda.so.1", "libonnxruntime.so.1.24.2", "clang++")
	t.Setenv("LD_LIBRARY_PATH", "relative::"+dir)
	t.Setenv("PATH", dir)
	got := FindTools(Tools{CUDADriver: "/opt/libcuda.so"})
	want := []string{dir + "/clang++", dir + "/libnvrtc.so.13", "/opt/libcuda.so", dir + "/libonnxruntime.so.1.24.2"}
	if !slices.Equal([]string{got.Compiler, got.NVRTC, got.CUDADriver, got.ONNXRuntime}, want) {
		t.Errorf("got %+v, want %v", got, want)
	}
	if got := FindTools(Tools{NVRTC: "/opt/libnvrtc.so"}).NVRTCs(); !slices.Equal(got, []string{"/opt/libnvrtc.so"}) {
		t.Errorf("got %v, want only the configured NVRTC", got)
	}
}

func TestTheLibraryPathIsTheConfigsAndThenTheAgents(t *testing.T) {
	dir := install(t, "nvidia/cublas/lib/libcublas.so.12", "nvidia/cudnn/lib/libcudnn.so.9", "conda/libz.so")
	t.Setenv("LD_LIBRARY_PATH", ".::"+dir+"/conda/:"+dir+"/gone:"+dir+"/nvidia/cudnn/lib")
	want := []string{dir + "/nvidia/cublas/lib", dir + "/nvidia/cudnn/lib", dir + "/conda"}
	if got := FindTools(Tools{LibraryPath: []string{dir + "/nvidia/*/lib"}}).LibraryPath; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestEveryNVRTCIsFoundOnceAndTheOldOnesLast(t *testing.T) {
	const pip = "/venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13"
	dir := install(t, "old/libnvrtc.so.11.2", "cuda/lib64/libnvrtc.so.12", "venv/bin/python3", pip)
	if err := os.Symlink("libnvrtc.so.11.2", dir+"/old/libnvrtc.so"); err != nil {
		t.Fatal(err)
	}
	t.Setenv("LD_LIBRARY_PATH", dir+"/old")
	t.Setenv("CUDA_HOME", dir+"/cuda")
	t.Setenv("PATH", dir+"/venv/bin")
	// The machine may have its own.
	got := slices.DeleteFunc(FindTools(Tools{}).NVRTCs(), func(path string) bool { return !strings.HasPrefix(path, dir) })
	if want := []string{dir + "/cuda/lib64/libnvrtc.so.12", dir + pip, dir + "/old/libnvrtc.so"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
