package onnx

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"unsafe"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/nomad-caravan/caravan/driver/internal/digest"
	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/onnx/onnxpb"
)

// Digest implements [engine.Config].
func (c *Config) Digest(host engine.Host) (string, error) {
	file, unmap, err := mapFile(c.Model)
	if err != nil {
		return "", modelError(err)
	}
	defer unmap()
	h := digest.New(host.CacheDir)
	h.Add("onnx")
	for _, path := range append([]string{c.Model}, weightFiles(c.Model, file)...) {
		if err := h.AddFile(path); err != nil {
			return "", modelError(err)
		}
	}
	return h.String(), nil
}

// mapFile lets the graph be read without reading the weights that lie among it.
func mapFile(path string) (_ onnxpb.File, unmap func(), err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil || info.Size() == 0 {
		return nil, func() {}, err
	}
	data, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return nil, nil, fmt.Errorf("read %s: %w", path, err)
	}
	return data, func() { _ = unix.Munmap(data) }, nil // It fails only when done twice.
}

// weightFiles leaves out the paths that ONNX Runtime will refuse by their names.
func weightFiles(model string, file onnxpb.File) (paths []string) {
	for _, name := range file.WeightFiles() {
		if filepath.IsLocal(name) {
			paths = append(paths, filepath.Join(filepath.Dir(model), name))
		}
	}
	return paths
}

// copyMappings replaces this process's mappings of the files with copies. ONNX
// Runtime maps weight files, and has no option not to, so whoever overwrote one
// would change the answers of a running worker.
func copyMappings(paths []string) error {
	if len(paths) == 0 {
		return nil
	}
	var resolved []string
	for _, path := range paths {
		target, err := filepath.EvalSymlinks(path)
		if err != nil {
			return err
		}
		resolved = append(resolved, target)
	}
	self, err := procfs.Self()
	if err != nil {
		return err
	}
	mappings, err := self.ProcMaps()
	for _, m := range mappings {
		if slices.Contains(resolved, m.Pathname) {
			err = errors.Join(err, copyMapping(m))
		}
	}
	return err
}

func copyMapping(m *procfs.ProcMap) error {
	start, length := unsafe.Add(nil, m.StartAddr), m.EndAddr-m.StartAddr
	fresh, err := unix.MmapPtr(-1, 0, nil, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err == nil {
		copy(unsafe.Slice((*byte)(fresh), length), unsafe.Slice((*byte)(start), length))
		_, err = unix.MremapPtr(fresh, length, start, length, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
	}
	if err != nil {
		return fmt.Errorf("copy %s into memory: %w", m.Pathname, err)
	}
	return nil
}
