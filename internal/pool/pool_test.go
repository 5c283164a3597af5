package pool

import "testing"

func TestSizesAreFewAndWasteAtMostAHalf(t *testing.T) {
	seen, idle := map[int]bool{}, 0
	for size := leastBytes; size < 1<<mostBits; size += size / 19 {
		for _, n := range []int{size, size + 1, size &^ 4095, size&^4095 + 1} {
			data, b := Get(n)
			if len(data) != n || cap(data) != n || len(b.bytes) > n+n/2 {
				t.Fatalf("for %d bytes got %d of %d, in a buffer of %d", n, len(data), cap(data), len(b.bytes))
			}
			b.Hold()
			b.Release() // So that a size that shared this one's pool would be given it.
			if !seen[len(b.bytes)] {
				seen[len(b.bytes)], idle = true, idle+len(b.bytes)
			}
		}
	}
	if idle > 32<<20 {
		t.Errorf("one buffer of each size takes %d bytes", idle)
	}
}

func TestSmallAndHugeMemoryHasNoBuffer(t *testing.T) {
	for _, n := range []int{0, leastBytes - 1, 1<<mostBits + 1} {
		data, b := Get(n)
		b.Hold()
		b.Release()
		if len(data) != n || b != nil {
			t.Errorf("for %d bytes got %d, in a buffer: %v", n, len(data), b != nil)
		}
	}
}

func TestABufferIsReusedOnlyAfterItsLastRelease(t *testing.T) {
	reused := 0
	for range 100 { // A sync.Pool may drop any one.
		_, first := Get(leastBytes)
		first.Hold()
		first.Hold()
		first.Release()
		if _, b := Get(leastBytes); b == first {
			t.Fatal("got a buffer that is held")
		}
		first.Release()
		if _, b := Get(leastBytes); b == first {
			reused++
		}
	}
	if reused == 0 {
		t.Error("no buffer was reused")
	}
}
