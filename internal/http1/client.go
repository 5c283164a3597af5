package http1

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// maxHeadBytes bounds the head of a reply.
const maxHeadBytes = 1 << 20

// Client is an [http.RoundTripper] for one server. It works on its caller's goroutine,
// and sends nothing twice but a GET. A request must know its length, and one goroutine uses its reply.
type Client struct {
	// Dial returns a TCP or Unix socket, or TLS over one.
	Dial func(context.Context) (net.Conn, error)
	// IdleTimeout is how long an unused connection is kept. With 0, each request has its own.
	IdleTimeout time.Duration

	mu      sync.Mutex
	idle    []*line // the longest idle first
	sweeper *time.Timer
}

// line is a connection to the server.
type line struct {
	net.Conn
	limit    io.LimitedReader
	reader   *bufio.Reader
	idleFrom time.Time
}

func (l *line) close() { rawOf(l.Conn).Close() }

// RoundTrip implements [http.RoundTripper].
func (c *Client) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	l, err := c.take(ctx)
	if err != nil {
		return nil, err
	}
	r := &reply{client: c, line: l, ctx: ctx, unwatch: context.AfterFunc(ctx, l.close)}
	last := req.Close || c.IdleTimeout == 0
	// A server may answer and hang up before it has read it all, and the answer says more.
	unsent := l.send(req, last)
	resp, err := l.receive(req)
	if err != nil {
		r.Close()
		if req.Method == http.MethodGet && !l.idleFrom.IsZero() && ctx.Err() == nil {
			return c.RoundTrip(req) // The server may have been closing an idle connection.
		}
		return nil, cmp.Or(context.Cause(ctx), unsent, err)
	}
	r.body, r.reusable, resp.Body = resp.Body, unsent == nil && !last && !resp.Close, r
	return resp, nil
}

var writers = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, 32<<10) }}

func (l *line) send(req *http.Request, last bool) error {
	w := writers.Get().(*bufio.Writer)
	defer writers.Put(w)
	w.Reset(l)
	head := fmt.Appendf(w.AvailableBuffer(), "%s %s HTTP/1.1\r\nHost: %s\r\n", req.Method, req.URL.RequestURI(), req.Host)
	if last {
		head = append(head, "Connection: close\r\n"...)
	}
	if req.Method != http.MethodGet && req.Header["Content-Length"] == nil {
		head = append(strconv.AppendInt(append(head, "Content-Length: "...), req.ContentLength, 10), "\r\n"...)
	}
	_, err := w.Write(appendHeader(head, req.Header))
	if err == nil && req.Body != nil {
		defer req.Body.Close()
		_, err = io.Copy(w, req.Body)
	}
	return cmp.Or(err, w.Flush())
}

func (l *line) receive(req *http.Request) (resp *http.Response, err error) {
	defer func() { l.limit.N = math.MaxInt64 }()
	for l.limit.N = maxHeadBytes; ; {
		if resp, err = http.ReadResponse(l.reader, req); err != nil || resp.StatusCode >= http.StatusOK {
			return resp, err
		}
	}
}

func (c *Client) take(ctx context.Context) (*line, error) {
	for l := c.lastIdle(); l != nil; l = c.lastIdle() {
		if l.isQuiet() {
			return l, nil
		}
		l.close()
	}
	conn, err := c.Dial(ctx)
	if err != nil {
		return nil, err
	}
	l := &line{Conn: conn, limit: io.LimitedReader{R: conn}}
	l.reader = bufio.NewReader(&l.limit)
	return l, nil
}

func (c *Client) lastIdle() (l *line) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.idle) - 1; last >= 0 {
		l = c.idle[last]
		c.idle = slices.Delete(c.idle, last, last+1)
	}
	return l
}

// isQuiet reports that the server has neither hung up nor spoken out of turn.
func (l *line) isQuiet() bool {
	return l.reader.Buffered() == 0 && errors.Is(control(rawOf(l.Conn), func(fd int) error {
		_, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
		return err
	}), unix.EAGAIN)
}

func (c *Client) keep(l *line) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l.idleFrom, c.idle = time.Now(), append(c.idle, l)
	if c.sweeper == nil {
		c.sweeper = time.AfterFunc(c.IdleTimeout, c.sweep)
	}
}

func (c *Client) sweep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.idle) > 0 && time.Since(c.idle[0].idleFrom) >= c.IdleTimeout {
		c.idle[0].close()
		c.idle[0], c.idle = nil, c.idle[1:]
	}
	if c.sweeper = nil; len(c.idle) > 0 {
		c.sweeper = time.AfterFunc(c.IdleTimeout-time.Since(c.idle[0].idleFrom), c.sweep)
	}
}

// CloseIdle closes the connections that are not in use.
func (c *Client) CloseIdle() {
	for l := c.lastIdle(); l != nil; l = c.lastIdle() {
		l.close()
	}
}

// reply is a response's body. Its connection is kept if it is read to its end.
type reply struct {
	client  *Client
	line    *line
	body    io.Reader
	ctx     context.Context
	unwatch func() bool

	reusable, ended bool
}

func (r *reply) Read(p []byte) (int, error) {
	n, err := r.body.Read(p)
	if r.ended = errors.Is(err, io.EOF); err != nil && !r.ended {
		err = cmp.Or(context.Cause(r.ctx), err)
	}
	return n, err
}

func (r *reply) Close() error {
	switch l := r.line; {
	case l == nil:
	case r.unwatch() && r.reusable && r.ended:
		r.client.keep(l)
	default:
		l.close()
	}
	r.line = nil
	return nil
}
