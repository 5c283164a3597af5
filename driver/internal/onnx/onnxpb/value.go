package onnxpb

import (
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/nomad-caravan/caravan/internal/tensor"
)

// Kind is what holds a value's elements.
type Kind int

// The kinds. A sequence and an optional value hold tensors.
const (
	Other Kind = iota
	Tensor
	Sequence
	Optional
)

// Value is an input or an output, as the model declares it.
type Value struct {
	Name string
	Kind Kind
	// Element is ONNX's number for the type of the elements.
	Element int64
	// Shape is nil if its rank is unknown. A sequence has the shape of its members.
	Shape tensor.Shape
	// DimNames has one entry for each of Shape, which may be "".
	DimNames []string
	// HasDefault marks an input that a run may leave out.
	HasDefault bool
}

// Inputs returns what a run can be given.
func (f File) Inputs() []Value {
	const firstWithDefaults = 4 // Earlier versions of the format list every weight as an input.
	initializers := map[string]bool{}
	for _, name := range fields(f).texts(modelGraph, graphInitializer, tensorName) {
		initializers[name] = true
	}
	inputs := f.values(graphInput)
	for i, input := range inputs {
		inputs[i].HasDefault = initializers[input.Name] || input.Kind == Optional
	}
	if fields(f).last(modelIRVersion).value < firstWithDefaults {
		return slices.DeleteFunc(inputs, func(v Value) bool { return v.HasDefault })
	}
	return inputs
}

// Outputs returns what a run can give.
func (f File) Outputs() []Value { return f.values(graphOutput) }

func (f File) values(role protowire.Number) (values []Value) {
	for _, info := range fields(f).at(modelGraph, role) {
		v := Value{Name: info.body.text(valueName)}
		for kind, path := range map[Kind][]protowire.Number{
			Tensor:   {valueType, typeTensor},
			Sequence: {valueType, typeSequence, typeMember, typeTensor},
			Optional: {valueType, typeOptional, typeMember, typeTensor},
		} {
			if t := info.body.last(path...).body; t != nil {
				v.Kind = kind
				v.readTensorType(t)
			}
		}
		values = append(values, v)
	}
	return values
}

func (v *Value) readTensorType(t fields) {
	v.Element = t.last(tensorTypeElement).value
	if len(t.at(tensorTypeShape)) > 0 {
		v.Shape = tensor.Shape{}
	}
	for _, dim := range t.at(tensorTypeShape, shapeDim) {
		size := int64(tensor.Varies)
		if fixed := dim.body.at(dimValue); len(fixed) > 0 {
			size = max(size, fixed[0].value)
		}
		v.Shape, v.DimNames = append(v.Shape, size), append(v.DimNames, dim.body.text(dimName))
	}
}

// Edit returns a copy that lacks the declarations of some inputs, and has more at its end.
func (f File) Edit(withoutInputs []string, more []byte) File {
	edited := append(make(File, 0, len(f)+len(more)), f...)
	for _, input := range fields(edited).at(modelGraph, graphInput) {
		if slices.Contains(withoutInputs, input.body.text(valueName)) {
			// Readers skip a field that they do not know, and this way no length changes.
			input.whole[0] = byte(protowire.EncodeTag(graphReserved, protowire.BytesType))
		}
	}
	return append(edited, more...)
}
