package engine

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/nomad-caravan/caravan/internal/nvml"
)

// Tools are the paths of the programs and libraries that engines need. One
// that the node lacks is empty.
type Tools struct {
	Compiler    string `json:"compiler,omitempty"`
	NVRTC       string `json:"nvrtc,omitempty"`
	CUDADriver  string `json:"cuda_driver,omitempty"`
	ONNXRuntime string `json:"onnxruntime,omitempty"`

	// OtherNVRTCs are for a card or a driver that NVRTC does not suit, which only a worker can tell.
	OtherNVRTCs []string `json:"other_nvrtcs,omitempty"`
	// LibraryPath is the folders that the operator names, for libraries that are loaded by name.
	LibraryPath []string `json:"library_path,omitempty"`
}

// NVML returns the path of NVIDIA's management library, which comes with the CUDA driver.
func (t Tools) NVML() string { return filepath.Join(filepath.Dir(t.CUDADriver), nvml.DefaultLibrary) }

// NVRTCs returns every NVRTC, in order of preference.
func (t Tools) NVRTCs() []string { return append([]string{t.NVRTC}, t.OtherNVRTCs...) }

// FindTools fills in what is not configured from the configured LibraryPath, from this
// process's PATH and LD_LIBRARY_PATH, and then from the system's folders. It loads nothing.
func FindTools(configured Tools) Tools {
	named := Folders(slices.Concat(configured.LibraryPath, filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")))...)
	dirs := slices.Concat(named, systemDirs())
	t := Tools{
		Compiler:    cmp.Or(configured.Compiler, findProgram("c++", "g++", "clang++")),
		NVRTC:       configured.NVRTC,
		CUDADriver:  cmp.Or(configured.CUDADriver, cmp.Or(findLibraries(dirs, "libcuda.so.1")...)),
		ONNXRuntime: cmp.Or(configured.ONNXRuntime, cmp.Or(findLibraries(dirs, "libonnxruntime.so", "libonnxruntime.so.1*")...)),
		LibraryPath: named,
	}
	if t.NVRTC != "" {
		return t
	}
	if found := findNVRTCs(slices.Concat(dirs, toolkitDirs())); len(found) > 0 {
		t.NVRTC, t.OtherNVRTCs = found[0], found[1:]
	}
	return t
}

// Folders returns what matches each pattern, once. It leaves out a relative
// pattern, which would mean something else in a worker.
func Folders(patterns ...string) (dirs []string) {
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(filepath.Clean(pattern)) // A malformed pattern matches nothing.
		for _, dir := range matches {
			if filepath.IsAbs(dir) && !slices.Contains(dirs, dir) {
				dirs = append(dirs, dir)
			}
		}
	}
	return dirs
}

func findProgram(names ...string) string {
	for _, name := range names {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

func systemDirs() []string {
	triplet := map[string]string{"amd64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}[runtime.GOARCH]
	return []string{
		"/usr/local/cuda/lib64", "/usr/local/nvidia/lib64", "/usr/local/lib", "/usr/local/lib64",
		"/usr/lib/" + triplet, "/usr/lib/" + triplet + "/nvidia", "/usr/lib64", "/usr/lib", "/usr/lib/wsl/lib",
	}
}

// toolkitDirs are where NVIDIA's installers, conda and pip put CUDA's libraries.
func toolkitDirs() []string {
	python := filepath.Dir(filepath.Dir(findProgram("python3")))
	var patterns []string
	for _, prefix := range []string{os.Getenv("CUDA_HOME"), "/usr/local/cuda-*", "/opt/cuda", python, "/opt/conda", "/usr/local", "/usr"} {
		for _, dir := range []string{"lib64", "lib", "lib/python3*/*-packages/nvidia/*/lib"} {
			patterns = append(patterns, filepath.Join(prefix, dir))
		}
	}
	return Folders(patterns...)
}

// findNVRTCs returns each file once. Those before 12 come last, and serve only to explain a refusal.
func findNVRTCs(dirs []string) []string {
	var usable, old []string
	seen := map[string]bool{}
	for _, path := range findLibraries(dirs, "libnvrtc.so", "libnvrtc.so.[1-9][0-9]*") {
		file, err := filepath.EvalSymlinks(path)
		switch {
		case err != nil || seen[file]:
		case strings.HasPrefix(filepath.Base(file), "libnvrtc.so.11"):
			old = append(old, path)
		default:
			usable = append(usable, path)
		}
		seen[file] = true
	}
	return append(usable, old...)
}

// findLibraries returns the matches in order of folder and of pattern, and then newest first.
func findLibraries(dirs []string, patterns ...string) (paths []string) {
	for _, dir := range dirs {
		for _, pattern := range patterns {
			matches, _ := filepath.Glob(filepath.Join(dir, pattern)) // The patterns are constants.
			slices.Reverse(matches)
			paths = append(paths, matches...)
		}
	}
	return paths
}
