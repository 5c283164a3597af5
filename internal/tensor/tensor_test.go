package tensor

import (
	"slices"
	"strings"
	"testing"
)

func TestEveryDatatypeSurvivesItsName(t *testing.T) {
	for want := Bool; want <= Bytes; want++ {
		var got Datatype
		if err := got.UnmarshalText([]byte(" " + strings.ToLower(want.String()))); err != nil || got != want {
			t.Errorf("got %v, %v, want %v", got, err, want)
		}
	}
	if _, err := ParseDatatype("FLOAT"); err == nil || !strings.Contains(err.Error(), "FP32") {
		t.Errorf("got %v, want the list of datatypes", err)
	}
}

func TestValidate(t *testing.T) {
	for _, tc := range []struct {
		tensor Tensor
		want   string
	}{
		{Tensor{Datatype: FP32, Shape: Shape{2, 1}, Data: Data([]float32{1, 2})}, ""},
		{Tensor{Datatype: Bytes, Shape: Shape{2}, Data: []byte("\x01\x00\x00\x00a\x00\x00\x00\x00")}, ""},
		{Tensor{Datatype: FP32, Shape: Shape{3}, Data: make([]byte, 8)}, "got 8 bytes, want 12 for FP32 [3]"},
		{Tensor{Datatype: FP32, Shape: Shape{-1, -1}}, "shape [-1, -1] has a negative dimension"},
		{Tensor{Datatype: FP32, Shape: Shape{1 << 32, 1 << 32}}, "shape [4294967296, 4294967296] is too large"},
		{Tensor{Datatype: Bytes, Shape: Shape{1}, Data: []byte("\xff\xff\xff\xffa")}, errStringsCutOff.Error()},
		{Tensor{Datatype: 99}, "unknown Datatype(99)"},
	} {
		got := ""
		if err := tc.tensor.Validate(); err != nil {
			got = err.Error()
		}
		if got != tc.want {
			t.Errorf("%v %v: got %q, want %q", tc.tensor.Datatype, tc.tensor.Shape, got, tc.want)
		}
	}
}

func TestOnlyVaryingDimensionsAllowAnySize(t *testing.T) {
	spec := Shape{Varies, 3}
	if !spec.Allows(Shape{7, 3}) || spec.Allows(Shape{7, 4}) || spec.Allows(Shape{3}) {
		t.Errorf("%v allows the wrong shapes", spec)
	}
}

func TestNumbersReadUnalignedData(t *testing.T) {
	want := []float64{1.5, -2}
	if got := Numbers[float64](append([]byte{0}, Data(want)...)[1:]); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
