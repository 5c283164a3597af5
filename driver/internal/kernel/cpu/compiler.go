package cpu

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/kernel/program"
)

//go:embed include
var headers embed.FS

// Native is the target that stands for this machine's processor.
const Native = "native"

type compiler struct {
	path     string
	flags    []string
	identity string
}

// NewCompiler returns the system's C++ compiler, set to build for a target such
// as [Native] or "x86-64-v3".
func NewCompiler(ctx context.Context, path, target string) (program.Compiler, error) {
	if path == "" {
		return nil, engine.Permanent(errors.New("found no C++ compiler: install g++ or clang++, or use a .so from `caravan kernel build`"))
	}
	arch := "-march="
	if runtime.GOARCH == "arm64" && target == Native {
		arch = "-mcpu="
	}
	// No -ffast-math, which changes results. Doing without errno changes none, and lets sqrtf vectorize.
	flags := []string{
		"-x", "c++", "-std=c++20", "-O3", arch + target, "-fopenmp-simd", "-fno-math-errno", "-fno-strict-aliasing",
		"-fno-exceptions", "-fPIC", "-fvisibility=hidden", "-pthread",
	}
	// The predefined macros give the compiler's version and what "native" means here.
	probe := exec.CommandContext(ctx, path, slices.Concat(flags, []string{"-dM", "-E", "-"})...)
	macros, err := probe.CombinedOutput()
	if err != nil {
		reason, _, _ := strings.Cut(string(macros), "\n")
		return nil, fmt.Errorf("run %s: %w: %s", path, err, reason)
	}
	return compiler{path: path, flags: flags, identity: fmt.Sprint(flags, string(macros))}, nil
}

func (c compiler) Identity() string { return c.identity }
func (compiler) Extension() string  { return ".so" }
func (compiler) Headers() fs.FS     { return headers }

func (c compiler) Compile(ctx context.Context, dir string) ([]byte, string, error) {
	const output = "kernel.so"
	cmd := exec.CommandContext(ctx, c.path, slices.Concat(c.flags,
		[]string{"-I", program.IncludeDir, "-shared", "-Wl,--no-undefined", "-o", output, program.MainFile})...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "LC_ALL=C")
	log, err := cmd.CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		err = program.ErrRejected
	}
	if err != nil {
		return nil, string(log), fmt.Errorf("run %s: %w", c.path, err)
	}
	built, err := os.ReadFile(filepath.Join(dir, output))
	return built, string(log), err
}
