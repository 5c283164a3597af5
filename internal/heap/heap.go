// Package heap tunes the collector: it keeps a busy process with a small heap from collecting
// it hundreds of times a second, and any process within the memory that it has.
package heap

import "sync"

var ballast = sync.OnceValue(func() []byte { return make([]byte, 24<<20) })

// Reserve has the collector let more garbage gather from now on. Untouched, the reserve
// itself takes no memory. A higher GOGC would do as well, but would multiply a large heap too.
func Reserve() { ballast() }
