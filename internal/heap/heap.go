// Package heap keeps a busy process with a small heap from collecting it hundreds of times a second.
package heap

import "runtime"

const reserveBytes = 24 << 20

// Reserve has the collector let more garbage gather, until release. Untouched, the reserve
// itself takes no memory. A higher GOGC would do as well, but would multiply a large heap too.
func Reserve() (release func()) {
	ballast := make([]byte, reserveBytes)
	return func() { runtime.KeepAlive(ballast) }
}
