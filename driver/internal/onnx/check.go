package onnx

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/onnx/onnxpb"
	"github.com/nomad-caravan/caravan/internal/tensor"
)

// Check runs a tiny model through the engine and compares its answer. It uses
// the CUDA provider if host holds a GPU, and writes the model in host.CacheDir.
func Check(ctx context.Context, host engine.Host) error {
	config := Config{Model: filepath.Join(host.CacheDir, "square.onnx")}
	square := onnxpb.Model(
		onnxpb.Input(tensor.Spec{Name: "x", Datatype: tensor.FP32, Shape: tensor.Shape{tensor.Varies, 2, 2}}),
		onnxpb.Node("MatMul", []string{"x", "x"}, "y"),
		onnxpb.Output(tensor.Spec{Name: "y", Datatype: tensor.FP32}),
	)
	if err := os.WriteFile(config.Model, square, 0o644); err != nil {
		return err
	}
	e, err := config.Open(ctx, host)
	if err != nil {
		return err
	}
	outputs, _, err := e.Run([]tensor.Tensor{{Name: "x", Datatype: tensor.FP32, Shape: tensor.Shape{1, 2, 2}, Data: tensor.Data([]float32{1, 2, 3, 4})}})
	if err != nil {
		return err
	}
	if got, want := tensor.Numbers[float32](outputs[0].Data), []float32{7, 10, 15, 22}; !slices.Equal(got, want) {
		return fmt.Errorf("the square of a matrix came back as %v, want %v", got, want)
	}
	return e.Close()
}
