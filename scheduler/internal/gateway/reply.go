package gateway

import (
	"bytes"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"
)

const (
	// A reply that fits in one packet gains nothing from compression.
	leastCompressedBytes = 1 << 10
	writeBytes           = 1 << 20
)

type compressor interface {
	io.WriteCloser
	Reset(io.Writer)
}

// Neither constructor can fail at a level of its own.
var compressors = map[string]*sync.Pool{
	"gzip":    {New: func() any { w, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed); return w }},
	"deflate": {New: func() any { w, _ := zlib.NewWriterLevel(nil, zlib.BestSpeed); return w }},
}

// writeBody sends a successful reply, compressed if the client accepts that.
func (g *gateway) writeBody(w http.ResponseWriter, accepted string, chunks [][]byte) {
	length := 0
	for _, chunk := range chunks {
		length += len(chunk)
	}
	if length >= leastCompressedBytes {
		if encoding := chooseEncoding(accepted); encoding != "" {
			compressed := compress(encoding, chunks)
			chunks, length = [][]byte{compressed}, len(compressed)
			w.Header().Set("Content-Encoding", encoding)
		}
	}
	w.Header().Set("Content-Length", strconv.Itoa(length))

	paced := pacedWriter{ResponseWriter: w, stall: g.StallTimeout}
	for _, chunk := range chunks {
		if _, err := paced.Write(chunk); err != nil {
			return // The client has left or stalled, and there is no one to tell.
		}
	}
}

func chooseEncoding(accepted string) string {
	for entry := range strings.SplitSeq(strings.ToLower(accepted), ",") {
		name, weight, _ := strings.Cut(entry, ";")
		q, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(weight), "q="), 64)
		if name = strings.TrimSpace(name); compressors[name] != nil && (err != nil || q > 0) {
			return name
		}
	}
	return ""
}

func compress(encoding string, chunks [][]byte) []byte {
	var out bytes.Buffer
	w := compressors[encoding].Get().(compressor)
	w.Reset(&out)
	for _, chunk := range chunks {
		_, _ = w.Write(chunk) // A buffer takes everything.
	}
	_ = w.Close()
	w.Reset(nil)
	compressors[encoding].Put(w)
	return out.Bytes()
}

// pacedWriter keeps a client that does not read from holding its reply in memory.
type pacedWriter struct {
	http.ResponseWriter
	stall time.Duration
}

func (w pacedWriter) Write(b []byte) (written int, err error) {
	for piece := range slices.Chunk(b, writeBytes) {
		_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(w.stall)) // If the connection is broken, Write says so.
		n, err := w.ResponseWriter.Write(piece)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

// Flush is for gRPC, which requires it.
func (w pacedWriter) Flush() { _ = http.NewResponseController(w.ResponseWriter).Flush() }
