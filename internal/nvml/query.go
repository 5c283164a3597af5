package nvml

import (
	"cmp"
	"errors"
	"math"
	"strings"
	"unicode"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// MiB is the unit in which Nomad and nvidia-smi give memory.
const MiB = 1 << 20

// A pass is a run of queries on one card, each of which may fail alone.
type pass struct {
	Device
	*outcome
}

type outcome struct {
	gaps     []error
	answered bool
	failure  error // the first that is more than an absent value
	fatal    error // ends the pass
}

func (d Device) begin() pass { return pass{d, &outcome{}} }

// on continues the pass with one of the card's MIG instances.
func (p pass) on(instance gonvml.Device) pass { return pass{Device{p.library, instance}, p.outcome} }

func (p pass) call(function string, f func() gonvml.Return) error {
	if p.fatal != nil {
		return p.fatal
	}
	return p.note(p.library.call(function, f))
}

func (o *outcome) note(err error) error {
	switch {
	case err == nil:
		o.answered = true
	case errors.Is(err, ErrLost), errors.Is(err, ErrResetRequired):
		o.fatal = err
	case Absent(err):
		o.gaps = append(o.gaps, err)
	default:
		o.gaps = append(o.gaps, err)
		o.failure = cmp.Or(o.failure, err)
	}
	return err
}

// err blames the card when it says so itself, or fails every query that it has.
func (o *outcome) err() error {
	if o.fatal != nil || o.answered {
		return o.fatal
	}
	return o.failure
}

// ask returns the zero value with any error: NVML leaves its outputs undefined then.
func ask[T any](p pass, function string, f func() (T, gonvml.Return)) (T, error) {
	var value T
	err := p.call(function, func() (code gonvml.Return) {
		value, code = f()
		return code
	})
	if err != nil {
		return *new(T), err
	}
	return value, nil
}

type integer interface {
	~int | ~int32 | ~uint32 | ~uint64
}

func askNumber[T integer](p pass, function string, f func() (T, gonvml.Return)) *int64 {
	value, err := ask(p, function, f)
	if err != nil {
		return nil
	}
	return number(value)
}

// number drops NVML's all-ones marks for "not available".
func number[T integer](value T) *int64 {
	if n := int64(value); n >= 0 && n != math.MaxUint32 {
		return &n
	}
	return nil
}

// positive is for sizes, limits and maxima, where 0 can only mean unknown.
func positive(n *int64) *int64 {
	if n == nil || *n == 0 {
		return nil
	}
	return n
}

func askText(p pass, function string, f func() (string, gonvml.Return)) string {
	text, _ := ask(p, function, f)
	return printable(text)
}

// printable makes text safe for protobuf, which refuses invalid UTF-8, and for terminals.
func printable(text string) string {
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, text))
}

func watts(milliwatts *int64) *int64 {
	if milliwatts == nil {
		return nil
	}
	return new((*milliwatts + 500) / 1000)
}
