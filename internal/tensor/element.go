package tensor

import (
	"math"
	"strconv"

	"github.com/x448/float16"
)

// IsFloat reports whether d is a floating-point type.
func (d Datatype) IsFloat() bool { return d == FP16 || d == BF16 || d == FP32 || d == FP64 }

// AppendNumber adds x to data as an element of that datatype. An integer wraps
// around, a [Bool] is true unless x is 0, and [Bytes] spell x in decimal.
func AppendNumber(data []byte, d Datatype, x float64) []byte {
	bits := uint64(int64(x))
	switch d {
	case Bytes:
		return AppendString(data, strconv.FormatFloat(x, 'f', -1, 64))
	case Bool:
		bits = min(bits, 1)
	case FP16:
		bits = uint64(float16.Fromfloat32(float32(x)))
	case BF16:
		bits = uint64(math.Float32bits(float32(x)) >> 16)
	case FP32:
		bits = uint64(math.Float32bits(float32(x)))
	case FP64:
		bits = math.Float64bits(x)
	}
	return append(data, Data([]uint64{bits})[:d.Size()]...)
}

// Floats returns the elements of a tensor whose datatype [Datatype.IsFloat].
func (t Tensor) Floats() []float64 {
	switch t.Datatype {
	case FP16:
		return convert(t.Data, func(bits uint16) float32 { return float16.Frombits(bits).Float32() })
	case BF16:
		return convert(t.Data, func(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) })
	case FP32:
		return convert(t.Data, math.Float32frombits)
	}
	return Numbers[float64](t.Data)
}

func convert[N Number](data []byte, decode func(N) float32) []float64 {
	numbers := Numbers[N](data)
	floats := make([]float64, len(numbers))
	for i, n := range numbers {
		floats[i] = float64(decode(n))
	}
	return floats
}
