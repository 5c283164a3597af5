package onnx

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/onnx/onnxpb"
	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/internal/tensor"
	"github.com/nomad-caravan/caravan/internal/testenv"
)

const varies = tensor.Varies

func testHost(tb testing.TB) engine.Host {
	tb.Helper()
	return engine.Host{
		Cores:    1,
		MaxRows:  32,
		CacheDir: tb.TempDir(),
		Tools:    engine.Tools{ONNXRuntime: testenv.Tool(tb, "lib/libonnxruntime.so")},
		Log:      hclog.New(&hclog.LoggerOptions{Output: tb.Output()}),
	}
}

func spec(name string, datatype tensor.Datatype, shape ...int64) tensor.Spec {
	return tensor.Spec{Name: name, Datatype: datatype, Shape: append(tensor.Shape{}, shape...)}
}

func in(name string, datatype tensor.Datatype, shape ...int64) []byte {
	return onnxpb.Input(spec(name, datatype, shape...))
}

// out leaves the shape for ONNX Runtime to infer.
func out(name string, datatype tensor.Datatype) []byte {
	return onnxpb.Output(tensor.Spec{Name: name, Datatype: datatype})
}

func node(op, output string, inputs ...string) []byte { return onnxpb.Node(op, inputs, output) }

// externalTensor returns the fields of a tensor of two elements that are in another file.
func externalTensor(name string, datatype tensor.Datatype, location string) []byte {
	const dims, dataType, nameField, externalData, dataLocation, external = 1, 2, 8, 13, 14, 1
	return slices.Concat(
		onnxpb.Int(dims, 2), onnxpb.Int(dataType, onnxpb.ElementTypes[datatype]), onnxpb.Text(nameField, name),
		onnxpb.Message(externalData, onnxpb.Text(1, "location"), onnxpb.Text(2, location)), onnxpb.Int(dataLocation, external),
	)
}

func externalWeights(name string, datatype tensor.Datatype, location string) []byte {
	const initializer = 5
	return onnxpb.InGraph(initializer, externalTensor(name, datatype, location))
}

func write(tb testing.TB, path string, data []byte) string {
	tb.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		tb.Fatal(err)
	}
	if err := os.WriteFile(path, data, 0o644); err != nil {
		tb.Fatal(err)
	}
	return path
}

func model(tb testing.TB, parts ...[]byte) Config {
	tb.Helper()
	return Config{Model: write(tb, filepath.Join(tb.TempDir(), "model.onnx"), onnxpb.Model(parts...))}
}

func open(tb testing.TB, config Config, host engine.Host) engine.Engine {
	tb.Helper()
	e, err := config.Open(tb.Context(), host)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { e.Close() })
	return e
}

// run holds a batch and its answer to the description, as a worker does.
func run(tb testing.TB, e engine.Engine, inputs ...tensor.Tensor) []tensor.Tensor {
	tb.Helper()
	description := replica.Description{Loaded: e.Describe(), Batching: replica.Batching{MaxRows: 32}}
	rows, err := description.CheckInputs(inputs)
	if err != nil {
		tb.Fatal(err)
	}
	outputs, _, err := e.Run(inputs)
	if err == nil {
		err = description.CheckOutputs(outputs, rows)
	}
	if err != nil {
		tb.Fatal(err)
	}
	return outputs
}

func of[N tensor.Number](s tensor.Spec, numbers ...N) tensor.Tensor {
	return tensor.Tensor{Name: s.Name, Datatype: s.Datatype, Shape: s.Shape, Data: tensor.Data(numbers)}
}

func fp32(name string, shape tensor.Shape, numbers ...float32) tensor.Tensor {
	return of(spec(name, tensor.FP32, shape...), numbers...)
}
