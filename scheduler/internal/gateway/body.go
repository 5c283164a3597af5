package gateway

import (
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"

	"github.com/nomad-caravan/caravan/internal/pool"
	"github.com/nomad-caravan/caravan/internal/rawtcp"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
)

const (
	// A body up to this size costs little more than its connection, and does not
	// count toward MaxReadingBytes, so large uploads cannot shut out small requests.
	smallBodyBytes = 64 << 10
	largeBodyBytes = 1 << 20
	bodyGrowth     = 4
	// A client that is slower than this, on the whole, counts as stalled.
	leastBytesPerSecond = 16 << 10

	// These are about what a field of a header and a decompressor take.
	headerFieldBytes, inflaterBytes = 64, 64 << 10
)

// readBody reads a whole body, before it has any place in a queue. The caller must
// refund it, and holds its buffer.
func (g *gateway) readBody(x *exchange, w http.ResponseWriter, r *http.Request) ([]byte, *pool.Buffer, error) {
	source, err := g.openBody(x, w, r)
	if err != nil {
		return nil, nil, err
	}
	return g.inflate(x, source, r.Header.Get("Content-Encoding"), int(r.ContentLength))
}

// openBody charges the request for its head.
func (g *gateway) openBody(x *exchange, w http.ResponseWriter, r *http.Request) (io.Reader, error) {
	if r.ContentLength > int64(g.MaxRequestBytes) {
		return nil, g.tooLarge()
	}
	x.headBytes = len(r.RequestURI)
	for name, values := range r.Header {
		for _, value := range values {
			x.headBytes += headerFieldBytes + len(name) + len(value)
		}
	}
	return &pacedReader{body: r.Body, pace: g.newPace(), control: http.NewResponseController(w)}, x.memory.Take(x.headBytes)
}

func (g *gateway) tooLarge() error {
	return api.Errorf(api.TooLarge, "the request is over the limit of %d bytes", g.MaxRequestBytes)
}

func (g *gateway) tooMuch() error {
	return api.Errorf(api.QueueFull, "the scheduler is already reading its limit of %d bytes of requests", g.MaxReadingBytes)
}

// inflate reads all of source, whose length is -1 if it is unknown.
func (g *gateway) inflate(x *exchange, source io.Reader, encoding string, length int) (body []byte, buffer *pool.Buffer, err error) {
	var open func(io.Reader) (io.ReadCloser, error)
	switch strings.ToLower(encoding) {
	case "", "identity":
	case "gzip", "x-gzip":
		open = func(r io.Reader) (io.ReadCloser, error) { return gzip.NewReader(r) }
	case "deflate":
		open = zlib.NewReader
	default:
		return nil, nil, api.Errorf(api.Invalid, "got the encoding %.40q, want gzip, deflate or none", encoding)
	}
	if open != nil {
		if err := x.memory.Take(inflaterBytes); err != nil {
			return nil, nil, err
		}
		length = -1
		source, err = open(source)
	}
	if err == nil {
		body, buffer, err = g.readAll(x, source, length)
	}
	if err == nil {
		return body, buffer, nil
	}
	g.refund(body)
	buffer.Release()
	return nil, nil, g.readFailure(err)
}

func (g *gateway) readFailure(err error) error {
	if _, ok := errors.AsType[*api.Error](err); ok {
		return err
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return api.Errorf(api.Stalled, "the body came too slowly: nothing for %v, or under %d bytes a second", g.StallTimeout, leastBytesPerSecond)
	}
	return api.Errorf(api.Invalid, "read the body: %w", err)
}

// readAll takes memory as bytes arrive, and not as a header promises them.
func (g *gateway) readAll(x *exchange, source io.Reader, length int) (body []byte, buffer *pool.Buffer, err error) {
	most, first := g.MaxRequestBytes, smallBodyBytes/bodyGrowth/bodyGrowth
	if length >= 0 {
		// The last growth then comes as early as it can, and copies least.
		for most, first = length, length; first > smallBodyBytes; {
			first = first/bodyGrowth + 1
		}
	}
	for len(body) < most && err == nil {
		if len(body) == cap(body) {
			size := min(most, max(first, bodyGrowth*cap(body)))
			if length < 0 && cap(body) >= largeBodyBytes { // Most of a fourfold buffer might never be used.
				size = min(most, 2*cap(body))
			}
			if err := g.takeForBody(x, cap(body), size, length); err != nil {
				return body, buffer, err
			}
			if more := charge(size) - charge(cap(body)); more > 0 && !g.reading.TryAcquire(more) {
				return body, buffer, g.tooMuch()
			}
			body, buffer = grow(body, buffer, size)
			rawtcp.Rouse(int64(size)) // A small message may inflate to any size.
		}
		var n int
		n, err = source.Read(body[len(body):cap(body)])
		body = body[:len(body)+n]
	}
	if err == nil {
		if _, err = io.ReadFull(source, make([]byte, 1)); err == nil {
			err = g.tooLarge()
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return body, buffer, err
}

// takeForBody takes the memory to grow a body's buffer. A large body goes on only while there
// would be room to finish and decode it. Otherwise many that are half read could fill the
// budget, and under steady overload none would ever be whole.
func (g *gateway) takeForBody(x *exchange, from, to, length int) error {
	held := pool.Size(from)
	if max(to, length) > smallBodyBytes {
		room := g.Budget.Size() / 3
		if length >= 0 {
			room = max(pool.Size(length), min(room, 3*length))
		}
		if err := x.memory.Check(room - held); err != nil {
			return err
		}
	}
	return x.memory.Take(pool.Size(to) - held)
}

func grow(body []byte, old *pool.Buffer, size int) ([]byte, *pool.Buffer) {
	defer old.Release()
	larger, buffer := pool.Get(size)
	buffer.Hold()
	return larger[:copy(larger, body)], buffer
}

func charge(size int) int64 { return int64(max(size-smallBodyBytes, 0)) }

func (g *gateway) refund(body []byte) {
	if n := charge(cap(body)); n > 0 {
		g.reading.Release(n)
	}
}

// pace gives a transfer its next deadline: soon after its last progress, and
// sooner if it only trickles.
type pace struct {
	stall time.Duration
	start time.Time
	bytes int
}

func (g *gateway) newPace() pace { return pace{stall: g.StallTimeout, start: time.Now()} }

func (p *pace) deadline() time.Time {
	earned := time.Duration(p.bytes) * (time.Second / leastBytesPerSecond)
	return p.start.Add(p.stall + min(earned, time.Since(p.start)))
}

type pacedReader struct {
	pace
	body    io.Reader
	control *http.ResponseController
	ended   bool
}

// Read sets no deadline after the body's end. The server then watches the
// connection for a hang-up, and would take a timeout for one.
func (r *pacedReader) Read(b []byte) (int, error) {
	if r.ended {
		return 0, io.EOF
	}
	_ = r.control.SetReadDeadline(r.deadline()) // If the connection is broken, Read says so.
	n, err := r.body.Read(b)
	if r.bytes += n; errors.Is(err, io.EOF) {
		r.ended = true
		_ = r.control.SetReadDeadline(time.Time{})
	}
	return n, err
}
