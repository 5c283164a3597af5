package onnx

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/driver/internal/onnx/onnxpb"
	"github.com/nomad-caravan/caravan/internal/reservation"
	"github.com/nomad-caravan/caravan/internal/tensor"
)

var negate = slices.Concat(in("x", tensor.FP32, varies), node("Neg", "y", "x"), out("y", tensor.FP32))

func refused(t *testing.T, config Config, host engine.Host, want ...string) {
	t.Helper()
	_, err := config.Open(t.Context(), host)
	if !engine.IsPermanent(err) {
		t.Fatalf("got %v, want a permanent error", err)
	}
	for _, text := range want {
		if !strings.Contains(err.Error(), text) {
			t.Errorf("got %q, want it to hold %q", err, text)
		}
	}
}

func TestAnEmptyPathIsRefused(t *testing.T) {
	if err := (&Config{Model: " "}).Validate(); err == nil || !strings.HasPrefix(err.Error(), "onnx.model: ") {
		t.Errorf("got %v, want an error that names the key", err)
	}
}

func TestAModelThatCannotBeServedFailsWithTheReason(t *testing.T) {
	whole := onnxpb.Model(negate)
	sequenceOutput := onnxpb.InGraph(12, onnxpb.Text(1, "y"))
	for name, test := range map[string]struct {
		file []byte
		want string
	}{
		"cut off":            {whole[:len(whole)-3], "Protobuf parsing failed"},
		"empty":              {nil, "does not have a graph"},
		"a Git LFS pointer":  {[]byte("version https://git-lfs.github.com/spec/v1\nsize 90387606\n"), "Protobuf parsing failed"},
		"unknown operator":   {onnxpb.Model(in("x", tensor.FP32, 1), node("Frobnicate", "y", "x"), out("y", tensor.FP32)), "Frobnicate"},
		"lost weights":       {onnxpb.Model(in("x", tensor.FP32, 2), externalWeights("w", tensor.FP32, "lost.bin"), node("Add", "y", "x", "w"), out("y", tensor.FP32)), "lost.bin"},
		"a sequence":         {onnxpb.Model(in("x", tensor.FP32, 1), node("SequenceConstruct", "y", "x"), sequenceOutput), `output "y" is an ONNX_TYPE_SEQUENCE`},
		"a scalar of string": {onnxpb.Model(in("x", tensor.Bytes), node("Identity", "y", "x"), out("y", tensor.Bytes)), `input "x" is a BYTES scalar`},
	} {
		t.Run(name, func(t *testing.T) {
			refused(t, Config{Model: write(t, filepath.Join(t.TempDir(), "m.onnx"), test.file)}, testHost(t), "onnx.model: ", test.want)
		})
	}
}

// The check is ONNX Runtime's. This test is what tells if a release loses it.
func TestWeightsOutsideTheModelsFolderAreRefused(t *testing.T) {
	root := t.TempDir()
	outside := write(t, filepath.Join(root, "outside.bin"), tensor.Data([]float32{1, 2}))
	path := write(t, filepath.Join(root, "model/m.onnx"), nil)
	if err := os.Symlink(outside, filepath.Join(root, "model/link.bin")); err != nil {
		t.Fatal(err)
	}
	constant := func(name string, datatype tensor.Datatype, location string) []byte {
		const attribute, nameField, tensorField, typeField, typeTensor = 5, 1, 5, 20, 4
		value := onnxpb.Message(tensorField, externalTensor(name, datatype, location))
		return onnxpb.Node("Constant", nil, name, onnxpb.Message(attribute, onnxpb.Text(nameField, "value"), value, onnxpb.Int(typeField, typeTensor)))
	}
	for kind, weights := range map[string]func(string, tensor.Datatype, string) []byte{"initializer": externalWeights, "constant": constant} {
		for name, location := range map[string]string{"parent": "../outside.bin", "absolute": outside, "link": "link.bin"} {
			t.Run(kind+"/"+name, func(t *testing.T) {
				write(t, path, onnxpb.Model(in("x", tensor.FP32, varies, 2), weights("w", tensor.FP32, location), node("Add", "y", "x", "w"), out("y", tensor.FP32)))
				refused(t, Config{Model: path}, testHost(t), "path")
			})
		}
	}
}

func TestATaskWithAGPUNeverFallsBackToTheCPU(t *testing.T) {
	host := testHost(t)
	host.GPUs = reservation.GPUs{UUIDs: []string{"GPU-1"}, ShareGiB: 2}
	refused(t, model(t, negate), host, "holds a GPU", "libonnxruntime.so cannot start its CUDA provider")
	host.GPUs = reservation.GPUs{UUIDs: []string{"GPU-1", "GPU-2"}}
	refused(t, model(t, negate), host, "holds 2 GPUs")
}

func TestOnlyAShareCapsTheArena(t *testing.T) {
	same(t, "of 2 GiB", cudaSettings(reservation.GPUs{ShareGiB: 2})["gpu_mem_limit"], "1610612736")
	same(t, "of a whole card", cudaSettings(reservation.GPUs{})["gpu_mem_limit"], "")
}

func TestANodeWithoutTheLibrarySaysWhereItGoes(t *testing.T) {
	refused(t, model(t, negate), engine.Host{}, "no ONNX Runtime", "LD_LIBRARY_PATH")
}

func TestCheckPassesOnTheCPUAndFailsWithoutCUDA(t *testing.T) {
	host := testHost(t)
	if err := Check(t.Context(), host); err != nil {
		t.Error(err)
	}
	host.GPUs.UUIDs = []string{"GPU-1"}
	if Check(t.Context(), host) == nil {
		t.Error("it passed with a library that has no CUDA provider")
	}
}
