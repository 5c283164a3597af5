package infer

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/nomad-caravan/caravan/internal/tensor"
	"github.com/nomad-caravan/caravan/scheduler/internal/infer/table"
	"github.com/nomad-caravan/caravan/scheduler/internal/kserve"
)

// decodeCSV reads a row of each input from each row of the file.
func (in *inputs) decodeCSV(text []byte, specs []spec) ([]tensor.Tensor, error) {
	wants, err := in.wants(specs)
	if err != nil {
		return nil, err
	}
	blocks, err := table.Read(string(text), in.dialect, wants)
	if err != nil {
		return nil, err
	}
	tensors := make([]tensor.Tensor, len(specs))
	for i, block := range blocks {
		t := tensor.Tensor{Name: specs[i].Name, Datatype: specs[i].Datatype, Shape: tensor.Shape{int64(block.Rows()), int64(block.Columns())}}
		err := block.Each(func(cell string) (err error) {
			t.Data, err = appendCell(t.Data, t.Datatype, cell)
			return err
		})
		if tensors[i] = t; err != nil {
			return nil, err
		}
	}
	return tensors, nil
}

func (in *inputs) wants(specs []spec) ([]table.Want, error) {
	var wants []table.Want
	for _, s := range specs {
		wants = append(wants, table.Want{Name: s.Name, Text: s.Datatype == tensor.Bytes, Accepts: func(rows, columns int) error {
			if _, ok := fitShape(tensor.Shape{int64(rows), int64(columns)}, s.Shape); !ok {
				return fmt.Errorf("%d columns do not fit input %s", columns, describe([]spec{s}))
			}
			return nil
		}})
	}
	for _, flag := range in.columns {
		meant, list, named := cutName(flag, in.model.Inputs)
		if !named {
			if meant = specs; len(specs) > 1 {
				return nil, fmt.Errorf("--columns %s: say which input they are for, as INPUT=LIST; the model takes %s", flag, describe(specs))
			}
		}
		if i := find(specs, meant[0].Name); i >= 0 {
			wants[i].Columns = append(wants[i].Columns, strings.Split(list, ",")...)
		}
	}
	return wants, nil
}

var booleans = map[string]string{"true": "true", "1": "true", "false": "false", "0": "false"}

func appendCell(data []byte, d tensor.Datatype, cell string) ([]byte, error) {
	switch d {
	case tensor.Bytes:
		if !utf8.ValidString(cell) {
			return nil, fmt.Errorf("%.40q is not UTF-8; save the file as CSV UTF-8", cell)
		}
		return tensor.AppendString(data, cell), nil
	case tensor.Bool:
		if value, ok := booleans[strings.ToLower(cell)]; ok {
			cell = value
		}
	}
	return kserve.AppendElement(data, d, []byte(cell))
}

// writeCSV lays the outputs side by side, each row flat, under a header.
func writeCSV(w *bufio.Writer, response kserve.Response) error {
	outputs := slices.Clone(response.Outputs)
	rows := outputs[0].Rows()
	if slices.ContainsFunc(outputs, func(t tensor.Tensor) bool { return t.Rows() != rows }) || rows == 0 {
		rows = 1 // a model with no dimension of rows
	}
	var record []string
	widths := make([]int, len(outputs))
	for i, t := range outputs {
		elements, _ := t.Shape.Elements()
		widths[i] = elements / rows
		for column := range widths[i] {
			record = append(record, table.ColumnName(t.Name, column, widths[i]))
		}
	}
	out := csv.NewWriter(w)
	err := out.Write(record)
	for row := 0; err == nil && row < rows; row++ {
		record = record[:0]
		for i := range outputs {
			for range widths[i] {
				record = append(record, takeCell(&outputs[i]))
			}
		}
		err = out.Write(record)
	}
	out.Flush()
	return err
}

// takeCell removes the first element from a tensor's data.
func takeCell(t *tensor.Tensor) string {
	var text []byte
	if t.Datatype == tensor.Bytes {
		text, t.Data = tensor.CutString(t.Data)
		return string(text)
	}
	text, t.Data, _ = kserve.FormatElement(nil, t.Datatype, t.Data) // only text can fail
	return string(bytes.Trim(text, `"`))                            // JSON quotes NaN and the infinities
}
