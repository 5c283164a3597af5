// Package hop is the HTTP/1.1 client of a proxy that has read a request's whole
// body. The caller's goroutine does all the work, where [http.Transport] hands
// each request to two more and keeps them for as long as a stream lasts.
package hop

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"
)

const (
	// maxIdle bounds the connections that a client keeps for later.
	maxIdle = 256
	// staleWithin is ample time to learn that a kept connection was closed already.
	staleWithin = 250 * time.Millisecond
)

// ofOneHop are the headers that describe a connection, or how a body is framed on it.
var ofOneHop = map[string]bool{
	"Connection": true, "Content-Length": true, "Expect": true, "Host": true, "Keep-Alive": true,
	"Proxy-Authenticate": true, "Proxy-Authorization": true, "Proxy-Connection": true,
	"Te": true, "Trailer": true, "Transfer-Encoding": true, "Upgrade": true,
}

// CopyHeader gives to what a proxy passes on of a reply's header. The two share their values.
func CopyHeader(to http.Header, from *http.Response) {
	for name, values := range from.Header {
		if !ofOneHop[name] {
			to[name] = values
		}
	}
}

// Request is what to send.
type Request struct {
	Method string
	// Target is a path and query, escaped.
	Target string
	// Header may be the one that the proxy received: what was for that hop is left out.
	Header http.Header
	Body   []byte
}

// Client calls one server. Its methods may be called from any goroutine.
type Client struct {
	// Addr is a host and port.
	Addr   string
	Dialer net.Dialer

	mu     sync.Mutex
	idle   []*conn
	closed bool
}

type conn struct {
	socket net.Conn
	reader *bufio.Reader
	head   bytes.Buffer
}

// errSilent is for a connection that ended before the first byte of a reply.
var errSilent = errors.New("no reply")

// Do returns once a reply's header has come. The caller must close its body.
// When ctx ends the connection is closed, which is how a server learns to stop.
//
// A server may close a kept connection at any moment, so a request that finds one
// closed is sent once more, on a new one. If the end comes later than that, the
// server has had the request, and may have died of it.
func (c *Client) Do(ctx context.Context, req Request) (*http.Response, error) {
	if kept := c.take(); kept != nil {
		sent := time.Now()
		resp, err := c.exchange(ctx, kept, req)
		if !errors.Is(err, errSilent) || time.Since(sent) > staleWithin {
			return resp, err
		}
	}
	socket, err := c.Dialer.DialContext(ctx, "tcp", c.Addr)
	if err != nil {
		return nil, err
	}
	return c.exchange(ctx, &conn{socket: socket, reader: bufio.NewReader(socket)}, req)
}

func (c *Client) exchange(ctx context.Context, cn *conn, req Request) (*http.Response, error) {
	stop := context.AfterFunc(ctx, func() { cn.socket.Close() })
	// A server may answer, say with 413, and hang up before it has the whole body.
	sendErr := cn.send(c.Addr, req)
	resp, err := cn.receive()
	if err != nil {
		stop()
		cn.socket.Close()
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return nil, err
	}
	resp.Body = &body{reader: resp.Body, client: c, conn: cn, stop: stop, reusable: sendErr == nil && !resp.Close}
	return resp, nil
}

func (cn *conn) send(host string, req Request) error {
	cn.head.Reset()
	for _, s := range []string{req.Method, " ", req.Target, " HTTP/1.1\r\nHost: ", host, "\r\nContent-Length: ", strconv.Itoa(len(req.Body)), "\r\n"} {
		cn.head.WriteString(s)
	}
	_ = req.Header.WriteSubset(&cn.head, ofOneHop) // A buffer takes every write.
	cn.head.WriteString("\r\n")
	_, err := (&net.Buffers{cn.head.Bytes(), req.Body}).WriteTo(cn.socket)
	return err
}

func (cn *conn) receive() (*http.Response, error) {
	if _, err := cn.reader.Peek(1); err != nil {
		return nil, fmt.Errorf("%w: %w", errSilent, err)
	}
	for {
		resp, err := http.ReadResponse(cn.reader, nil)
		if err != nil || resp.StatusCode >= http.StatusOK {
			return resp, err
		}
	}
}

// body gives its connection back if it is closed after being read to its end.
type body struct {
	reader          io.Reader
	client          *Client
	conn            *conn
	stop            func() bool
	reusable, ended bool
}

func (b *body) Read(p []byte) (int, error) {
	n, err := b.reader.Read(p)
	b.ended = err == io.EOF
	return n, err
}

func (b *body) Close() error {
	cn := b.conn
	if b.conn = nil; cn == nil || b.stop() && b.reusable && b.ended && cn.reader.Buffered() == 0 && b.client.keep(cn) {
		return nil
	}
	return cn.socket.Close()
}

// take returns the connection that was used last, which is the likeliest to be open, or nil.
func (c *Client) take() (cn *conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.idle) - 1; last >= 0 {
		cn, c.idle[last], c.idle = c.idle[last], nil, c.idle[:last]
	}
	return cn
}

func (c *Client) keep(cn *conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || len(c.idle) == maxIdle {
		return false
	}
	c.idle = append(c.idle, cn)
	return true
}

// Close closes the kept connections, and the others as their replies end.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, cn := range c.idle {
		cn.socket.Close()
	}
	c.idle, c.closed = nil, true
}
