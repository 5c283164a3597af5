package infer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/nomad-caravan/caravan/internal/tensor"
	"github.com/nomad-caravan/caravan/scheduler/internal/kserve"
)

// hasRows reports whether a request to the model can be cut into smaller ones.
func hasRows(model kserve.ModelMetadata) bool {
	return !slices.ContainsFunc(slices.Concat(model.Inputs, model.Outputs), func(s spec) bool { return !startsWithRows(s.Shape) })
}

func startsWithRows(s tensor.Shape) bool { return len(s) > 0 && s[0] == tensor.Varies }

// fit gives a tensor the model's datatype and shape, where that changes no meaning.
func fit(t tensor.Tensor, s spec) (tensor.Tensor, error) {
	if t.Rows() == 0 {
		return t, errors.New("it has no rows")
	}
	shape, ok := fitShape(t.Shape, s.Shape)
	if !ok {
		return t, fmt.Errorf("got shape %v, want %v", t.Shape, s.Shape)
	}
	data, err := convert(t, s.Datatype)
	return tensor.Tensor{Name: t.Name, Datatype: s.Datatype, Shape: shape, Data: data}, err
}

// fitShape accepts a lone row, and rows that are flat. It never regroups a row's
// own dimensions, which would silently scramble an image with its channels last.
func fitShape(got, want tensor.Shape) (tensor.Shape, bool) {
	if want.Allows(got) {
		return got, true
	}
	if !startsWithRows(want) {
		if len(got) == 1 || len(got) == 2 && (got[0] == 1 || got[1] == 1 && len(want) == 1) {
			n, _ := got.Elements()
			return unflatten(int64(n), want)
		}
		return nil, false
	}
	row := want[1:]
	if row.Allows(got) {
		return slices.Concat(tensor.Shape{1}, got), true
	}
	switch len(got) {
	case 1:
		if shape, ok := unflatten(got[0], row); ok {
			return slices.Concat(tensor.Shape{1}, shape), true
		}
		return fitShape(tensor.Shape{got[0], 1}, want)
	case 2:
		shape, ok := unflatten(got[1], row)
		return slices.Concat(got[:1], shape), ok
	}
	return nil, false
}

// unflatten returns the one shape of n elements that want allows, if there is just one.
func unflatten(n int64, want tensor.Shape) (tensor.Shape, bool) {
	shape := append(tensor.Shape{}, want...)
	free := slices.Index(shape, tensor.Varies)
	if free >= 0 {
		shape[free] = 1
	}
	fixed, err := shape.Elements()
	if err != nil || fixed == 0 || n%int64(fixed) != 0 {
		return nil, false
	}
	if free >= 0 {
		shape[free] = n / int64(fixed)
	}
	return shape, free >= 0 || n == int64(fixed)
}

// convert goes by way of text, which checks each value as the gateway would.
func convert(t tensor.Tensor, to tensor.Datatype) (data []byte, err error) {
	if t.Datatype == to {
		return t.Data, nil
	}
	var text []byte
	for i, rest := 0, t.Data; len(rest) > 0; i++ {
		// NumPy's default to most models' type is worth a short cut.
		if t.Datatype == tensor.FP64 && to == tensor.FP32 {
			if f := math.Float64frombits(binary.LittleEndian.Uint64(rest)); math.Abs(f) <= math.MaxFloat32 {
				data, rest = binary.LittleEndian.AppendUint32(data, math.Float32bits(float32(f))), rest[8:]
				continue
			}
		}
		if text, rest, err = kserve.FormatElement(text[:0], t.Datatype, rest); err == nil {
			data, err = kserve.AppendElement(data, to, text)
		}
		if err != nil {
			return nil, fmt.Errorf("element %d: %w", i, err)
		}
	}
	return data, nil
}
