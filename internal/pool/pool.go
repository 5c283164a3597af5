// Package pool reuses the memory of large tensors. New memory has to be cleared, fetched
// into the processor's caches and collected, which costs more than the copy that fills it.
package pool

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

const (
	leastBytes = 32 << 10
	// Each doubling has 1<<stepBits sizes, so a buffer is at most a half too large. Batches of
	// every size leave one of each idle, which no limit counts, so the sizes are few and small.
	stepBits = 1
	mostBits = 23
)

var pools [(mostBits + 1) << stepBits]sync.Pool

// Buffer is memory that is reused once all who held it have released it. So to forget a
// Release is harmless, and to read after one gives another's data. A nil Buffer needs neither.
type Buffer struct {
	bytes []byte
	pool  *sync.Pool
	holds atomic.Int32
}

// Get returns n bytes, which may be anything, and the buffer that they lie in. No one holds it yet.
func Get(n int) ([]byte, *Buffer) {
	if !pooled(n) {
		return make([]byte, n), nil
	}
	steps, shift := class(n)
	pool := &pools[shift<<stepBits+steps]
	b, ok := pool.Get().(*Buffer)
	if !ok {
		b = &Buffer{bytes: make([]byte, steps<<shift), pool: pool}
	}
	return b.bytes[:n:n], b
}

// Size is how much memory [Get] takes for n bytes.
func Size(n int) int {
	if !pooled(n) {
		return n
	}
	steps, shift := class(n)
	return steps << shift
}

func pooled(n int) bool { return n >= leastBytes && n <= 1<<mostBits }

func class(n int) (steps, shift int) {
	shift = bits.Len(uint(n-1)) - 1 - stepBits
	return (n-1)>>shift + 1, shift
}

// Hold keeps the buffer from being reused.
func (b *Buffer) Hold() {
	if b != nil {
		b.holds.Add(1)
	}
}

// Release undoes one Hold.
func (b *Buffer) Release() {
	if b != nil && b.holds.Add(-1) == 0 {
		b.pool.Put(b)
	}
}
