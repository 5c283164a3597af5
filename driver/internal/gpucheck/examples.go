package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/kernel"
	"github.com/nomad-caravan/caravan/driver/internal/onnx"
	"github.com/nomad-caravan/caravan/internal/refsearch"
	"github.com/nomad-caravan/caravan/internal/tensor"
)

func (m *machine) search(ctx context.Context) error {
	const dim = 384
	vectors, path := refsearch.Vectors(1, m.vectors, dim), filepath.Join(m.host.CacheDir, "vectors.bin")
	if err := os.WriteFile(path, tensor.Data(vectors), 0o600); err != nil {
		return err
	}
	defer os.Remove(path)
	config, err := m.example("search", "vectors="+path, fmt.Sprint("dim=", dim))
	if err != nil {
		return err
	}
	m.host.MaxRows = 47
	return m.with(ctx, config, func(e engine.Engine) error {
		// The last takes a second pass over the vectors, which uses every size of tile.
		for _, rows := range []int{1, 32, m.host.MaxRows} {
			queries := refsearch.Vectors(uint64(1+rows), rows, dim)
			var outputs []tensor.Tensor
			times, err := measure(m.batches/10_000+1, func(int) (err error) {
				outputs, _, err = e.Run([]tensor.Tensor{{Name: "query", Datatype: tensor.FP32, Shape: tensor.Shape{int64(rows), dim}, Data: tensor.Data(queries)}})
				return err
			})
			if err == nil {
				err = refsearch.Check(vectors, queries, dim, tensor.Numbers[int32](outputs[0].Data), tensor.Numbers[float32](outputs[1].Data))
			}
			if err != nil {
				return fmt.Errorf("a batch of %d: %w", rows, err)
			}
			seconds := times.median().Seconds()
			fmt.Printf("%d by %d, batches of %d: %v; %.0f queries/s, %.0f GB/s of vectors\n",
				m.vectors, dim, rows, times, float64(rows)/seconds, float64(4*len(vectors))/seconds/1e9)
		}
		return nil
	})
}

func (m *machine) ptx(ctx context.Context) error {
	return m.withEcho(ctx, func(e engine.Engine) error { return echo(e, m.host.MaxRows, 1) }, func(c *kernel.Config) error {
		compiler, err := m.nvrtc.Compiler(m.nvrtc.Archs[0], true)
		if err == nil {
			c.Source, err = c.Compile(ctx, compiler, m.host.MaxRows, m.host.CacheDir, m.host.Log)
		}
		return err
	})
}

func (m *machine) onnx(ctx context.Context) error {
	library := m.host.Tools.ONNXRuntime
	if library == "" {
		return notRun("found no libonnxruntime.so")
	}
	if _, err := os.Stat(filepath.Join(filepath.Dir(library), "libonnxruntime_providers_cuda.so")); errors.Is(err, os.ErrNotExist) {
		return notRun(library + " has no CUDA provider beside it")
	}
	return onnx.Check(ctx, m.host)
}
