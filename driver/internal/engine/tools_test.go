package engine

import (
	"os"
	"path/filepath"
	"testing"
)

func TestConfigComesBeforeTheLibraryPath(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"libnvrtc.so.12", "libnvrtc.so.13", "libcuda.so.1", "libonnxruntime.so.1.24.2", "clang++"} {
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o755); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("LD_LIBRARY_PATH", "relative::"+dir)
	t.Setenv("PATH", dir)
	want := Tools{
		Compiler: dir + "/clang++", NVRTC: dir + "/libnvrtc.so.13",
		CUDADriver: "/opt/libcuda.so", ONNXRuntime: dir + "/libonnxruntime.so.1.24.2",
	}
	if got := FindTools(Tools{CUDADriver: "/opt/libcuda.so"}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
