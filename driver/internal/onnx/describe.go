package onnx

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/nomad-caravan/caravan/driver/internal/engine"
	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/internal/tensor"
)

// trialRows are the sizes of the batches that are tried before any request.
// They are two, so that an output cannot have a row for each row by chance.
var trialRows = []int{2, 3}

// trialSizes are for the other dimensions that vary. The last resort is 1, since a
// model could squeeze that away, and an output would be given the wrong rank.
var trialSizes = []int64{8, 1}

// describe tells a scheduler what the model takes and gives. Exporters declare
// outputs loosely or wrongly, so it tries the model and believes what it sees.
func describe(s *session, unbatched bool, host engine.Host) (replica.Loaded, error) {
	loaded := replica.Loaded{Engine: "onnx", Backend: "cpu", Lanes: 1, Inputs: slices.Clone(s.inputs), Outputs: slices.Clone(s.outputs)}
	if gpus := host.GPUs; len(gpus.UUIDs) > 0 {
		loaded.Backend, loaded.Device = "cuda", &replica.Device{UUID: gpus.UUIDs[0], ShareGiB: gpus.ShareGiB}
	}
	trials, err := try(s)
	if err != nil && (isCardError(err) || isArenaFull(err)) {
		return loaded, fmt.Errorf("run a first batch: %w", err)
	}
	if err != nil {
		// Nothing says which values or sizes make sense to a model.
		host.Log.Warn("the model refused a made-up batch, so its declared shapes are taken on trust", "error", err)
	}
	var whyUnbatched string
	for trial, outputs := range trials {
		for i, output := range outputs {
			loaded.Outputs[i].Shape = widen(loaded.Outputs[i].Shape, output.Shape)
			switch {
			case output.Rows() != trialRows[trial]:
				whyUnbatched = fmt.Sprintf("output %q does not have a row for each row of input", output.Name)
			case !sameRowShape(trials[0][i].Shape, output.Shape):
				whyUnbatched = fmt.Sprintf("the shape of a row of output %q depends on how many rows there are", output.Name)
			}
		}
	}
	all := slices.Concat(loaded.Inputs, loaded.Outputs)
	if i := slices.IndexFunc(all, lacksRows); i >= 0 {
		whyUnbatched = fmt.Sprintf("the first dimension of %q %v does not vary", all[i].Name, all[i].Shape)
	}
	if whyUnbatched != "" {
		host.Log.Info("each request will run alone", "because", whyUnbatched)
	}
	if loaded.Unbatched = unbatched || whyUnbatched != ""; !loaded.Unbatched {
		dropRows(loaded.Inputs)
		dropRows(loaded.Outputs)
	}
	return loaded, nil
}

// try returns the outputs for each of trialRows, at the first size that the model takes.
// If it takes none, they are those before its last refusal.
func try(s *session) (trials [][]tensor.Tensor, err error) {
	for _, size := range trialSizes {
		trials = nil
		for _, rows := range trialRows {
			var outputs []tensor.Tensor
			if outputs, _, err = s.run(sample(s.inputs, rows, size)); err != nil {
				break
			}
			trials = append(trials, outputs)
		}
		if err == nil {
			break
		}
	}
	return trials, err
}

func sameRowShape(a, b tensor.Shape) bool {
	return len(a) == len(b) && slices.Equal(a[1:], b[1:])
}

func isArenaFull(err error) bool {
	return strings.Contains(err.Error(), "is smaller than requested bytes")
}

func lacksRows(spec tensor.Spec) bool { return len(spec.Shape) == 0 || spec.Shape[0] != tensor.Varies }

func dropRows(specs []tensor.Spec) {
	for i := range specs {
		specs[i].Shape = specs[i].Shape[1:]
	}
}

// widen returns the declared shape, loosened where it does not allow the seen one.
func widen(declared, seen tensor.Shape) tensor.Shape {
	shape := slices.Repeat(tensor.Shape{tensor.Varies}, len(seen))
	if len(declared) == len(seen) {
		for i, d := range declared {
			if d == seen[i] {
				shape[i] = d
			}
		}
	}
	return shape
}

// sample makes up inputs. A dimension that varies is rows if it is the first,
// and otherwise size. The values are ones, since zeros are often divided by.
func sample(specs []tensor.Spec, rows int, size int64) []tensor.Tensor {
	tensors := make([]tensor.Tensor, len(specs))
	for i, spec := range specs {
		shape, count := slices.Clone(spec.Shape), 1
		for axis := range shape {
			if shape[axis] == tensor.Varies {
				shape[axis] = size
				if axis == 0 {
					shape[axis] = int64(rows)
				}
			}
			count *= int(shape[axis])
		}
		tensors[i] = tensor.Tensor{Name: spec.Name, Datatype: spec.Datatype, Shape: shape, Data: bytes.Repeat(one(spec.Datatype), count)}
	}
	return tensors
}

func one(datatype tensor.Datatype) []byte {
	switch datatype {
	case tensor.Bytes:
		return stringData("1")
	case tensor.FP16, tensor.BF16:
		return narrow(one(tensor.FP32), datatype)
	case tensor.FP32:
		return tensor.Data([]float32{1})
	case tensor.FP64:
		return tensor.Data([]float64{1})
	default:
		return tensor.Data([]uint64{1})[:datatype.Size()]
	}
}
