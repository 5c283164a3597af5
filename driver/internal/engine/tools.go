package engine

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/nomad-caravan/caravan/internal/nvml"
)

// Tools are the paths of the programs and libraries that engines need. One
// that the node lacks is empty.
type Tools struct {
	Compiler    string `json:"compiler,omitempty"`
	NVRTC       string `json:"nvrtc,omitempty"`
	CUDADriver  string `json:"cuda_driver,omitempty"`
	ONNXRuntime string `json:"onnxruntime,omitempty"`
}

// NVML returns the path of NVIDIA's management library, which comes with the CUDA driver.
func (t Tools) NVML() string { return filepath.Join(filepath.Dir(t.CUDADriver), nvml.DefaultLibrary) }

// FindTools fills in what is not configured from this process's PATH and
// LD_LIBRARY_PATH, and then from the system's folders. It loads nothing.
func FindTools(configured Tools) Tools {
	dirs := libraryDirs()
	return Tools{
		Compiler:    cmp.Or(configured.Compiler, findProgram("c++", "g++", "clang++")),
		NVRTC:       cmp.Or(configured.NVRTC, findLibrary(dirs, "libnvrtc.so", "libnvrtc.so.[1-9][0-9]")),
		CUDADriver:  cmp.Or(configured.CUDADriver, findLibrary(dirs, "libcuda.so.1")),
		ONNXRuntime: cmp.Or(configured.ONNXRuntime, findLibrary(dirs, "libonnxruntime.so", "libonnxruntime.so.1*")),
	}
}

func findProgram(names ...string) string {
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

func libraryDirs() []string {
	triplet := map[string]string{"amd64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}[runtime.GOARCH]
	dirs := append(filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")),
		"/usr/local/cuda/lib64", "/usr/local/nvidia/lib64", "/usr/local/lib", "/usr/local/lib64",
		"/usr/lib/"+triplet, "/usr/lib/"+triplet+"/nvidia", "/usr/lib64", "/usr/lib", "/usr/lib/wsl/lib")
	// A relative folder would mean something else in the worker.
	return slices.DeleteFunc(dirs, func(dir string) bool { return !filepath.IsAbs(dir) })
}

func findLibrary(dirs []string, patterns ...string) string {
	for _, dir := range dirs {
		for _, pattern := range patterns {
			// The patterns are constants, so Glob cannot fail. The last match is the newest.
			if matches, _ := filepath.Glob(filepath.Join(dir, pattern)); len(matches) > 0 {
				return matches[len(matches)-1]
			}
		}
	}
	return ""
}
