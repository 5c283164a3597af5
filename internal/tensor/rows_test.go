package tensor

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestJoinUndoesCut(t *testing.T) {
	for _, whole := range []Tensor{
		{Name: "x", Datatype: Int16, Shape: Shape{3, 2}, Data: Data([]int16{1, 2, 3, 4, 5, 6})},
		{Name: "x", Datatype: Bytes, Shape: Shape{3}, Data: []byte("\x02\x00\x00\x00ab\x00\x00\x00\x00\x01\x00\x00\x00c")},
	} {
		head, tail := whole.Cut(1)
		if head.Rows() != 1 || head.Validate() != nil || tail.Validate() != nil {
			t.Errorf("got %v and %v", head, tail)
		}
		joined, err := Join([]Tensor{head, tail})
		if diff := cmp.Diff(whole, joined); err != nil || diff != "" {
			t.Error(err, diff)
		}
	}
}

func TestJoinRefusesRowsOfAnotherShape(t *testing.T) {
	if got, err := Join([]Tensor{{Shape: Shape{1, 2}}, {Shape: Shape{1, 3}}}); err == nil {
		t.Errorf("got %v", got)
	}
}
