// Package onnxpb writes the few parts of ONNX's file format that Caravan needs.
// Protocol buffers merge when they are joined, so each function returns bytes
// that can be appended to a model, whoever wrote it.
package onnxpb

import (
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/nomad-caravan/caravan/internal/tensor"
)

// ElementTypes are ONNX's numbers for the datatypes.
var ElementTypes = map[tensor.Datatype]int64{
	tensor.FP32: 1, tensor.Uint8: 2, tensor.Int8: 3, tensor.Uint16: 4, tensor.Int16: 5, tensor.Int32: 6, tensor.Int64: 7,
	tensor.Bytes: 8, tensor.Bool: 9, tensor.FP16: 10, tensor.FP64: 11, tensor.Uint32: 12, tensor.Uint64: 13, tensor.BF16: 16,
}

// Model returns a model of those parts, in operator set 17.
func Model(parts ...[]byte) []byte {
	const irVersion, opsetImport, opsetVersion, graphName = 1, 8, 2, 2
	return slices.Concat(Int(irVersion, 8), Message(opsetImport, Int(opsetVersion, 17)), InGraph(graphName, []byte("graph")), slices.Concat(parts...))
}

// Node returns an operator with one output.
func Node(op string, inputs []string, output string, attributes ...[]byte) []byte {
	const node, input, outputField, opType = 1, 1, 2, 4
	var fields []byte
	for _, name := range inputs {
		fields = append(fields, Text(input, name)...)
	}
	return InGraph(node, fields, Text(outputField, output), Text(opType, op), slices.Concat(attributes...))
}

// Attribute returns a whole number that a [Node] takes.
func Attribute(name string, value int64) []byte {
	const attribute, nameField, intField, typeField, typeInt = 5, 1, 3, 20, 2
	return Message(attribute, Text(nameField, name), Int(intField, value), Int(typeField, typeInt))
}

// Input declares an input by its whole shape. A nil shape is an unknown one.
func Input(spec tensor.Spec) []byte { return InGraph(11, valueInfo(spec)) }

// Output is like [Input].
func Output(spec tensor.Spec) []byte { return InGraph(12, valueInfo(spec)) }

func valueInfo(spec tensor.Spec) []byte {
	const name, typeField, tensorType, elemType, shape, dim, dimValue = 1, 2, 1, 1, 2, 1, 1
	fields := Int(elemType, ElementTypes[spec.Datatype])
	if spec.Shape != nil {
		var dims []byte
		for _, d := range spec.Shape {
			if d == tensor.Varies {
				dims = append(dims, Message(dim)...)
			} else {
				dims = append(dims, Message(dim, Int(dimValue, d))...)
			}
		}
		fields = append(fields, Message(shape, dims)...)
	}
	return slices.Concat(Text(name, spec.Name), Message(typeField, Message(tensorType, fields)))
}

// InGraph returns a field of the model's graph.
func InGraph(field protowire.Number, fields ...[]byte) []byte {
	const graph = 7
	return Message(graph, Message(field, fields...))
}

// Message returns a field that holds other fields.
func Message(field protowire.Number, fields ...[]byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, field, protowire.BytesType), slices.Concat(fields...))
}

// Text returns a string field.
func Text(field protowire.Number, text string) []byte { return Message(field, []byte(text)) }

// Int returns an integer field.
func Int(field protowire.Number, value int64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(nil, field, protowire.VarintType), uint64(value))
}
