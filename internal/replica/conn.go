package replica

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	handshakeTimeout = 10 * time.Second
	// A peer that reads nothing for this long is gone, and must not hold memory.
	writeTimeout    = 30 * time.Second
	readBufferBytes = 64 << 10
)

// dialer notices a host that has vanished within seconds, where TCP's defaults
// take minutes, so that its requests can still be retried before their deadlines.
var dialer = net.Dialer{
	KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 2 * time.Second, Interval: 2 * time.Second},
	Control: func(_, _ string, raw syscall.RawConn) (err error) {
		const unacknowledgedMillis = 10_000
		set := func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, unacknowledgedMillis)
		}
		if closed := raw.Control(set); closed != nil {
			return closed
		}
		return err
	},
}

// Conn is one end of a stream of frames.
type Conn struct {
	socket net.Conn
	reader *bufio.Reader

	mu      sync.Mutex
	outbox  net.Buffers
	writing sync.WaitGroup // holds the one goroutine that empties the outbox
	active  bool
	err     error
}

func newConn(socket net.Conn, buffered *bufio.Reader) *Conn {
	return &Conn{socket: socket, reader: bufio.NewReaderSize(buffered, readBufferBytes)}
}

// Dial connects to the replica at a host and port, and completes the handshake.
// The first message to arrive is [Ready], or else [Draining].
func Dial(ctx context.Context, addr, token string) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	socket, err := dialer.DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	c := newConn(socket, bufio.NewReader(socket))
	stop := context.AfterFunc(ctx, func() { _ = c.fail(ctx.Err()) })
	err = c.greet(ctx, addr, token)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("greet replica at %s: %w", addr, err)
	}
	return c, nil
}

func (c *Conn) greet(ctx context.Context, addr, token string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+FramesPath, nil)
	if err != nil {
		return err
	}
	req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {upgradeToken}}
	if err := req.Write(c.socket); err != nil {
		return err
	}
	resp, err := http.ReadResponse(c.reader, req) //nolint:bodyclose // The body is the socket, which the Conn closes.
	if err != nil {
		return err
	}
	if resp.StatusCode != http.StatusSwitchingProtocols {
		return fmt.Errorf("%s answered %s", FramesPath, resp.Status)
	}

	c.Send(Hello{Version: Version, Token: token})
	welcome, err := expect[Welcome](c)
	switch {
	case err != nil:
		return err
	case welcome.Refusal != "":
		return fmt.Errorf("refused: %s", welcome.Refusal)
	case welcome.Version < 1 || welcome.Version > Version:
		return fmt.Errorf("got protocol version %d, want 1 to %d", welcome.Version, Version)
	}
	return nil
}

func expect[M Message](c *Conn) (M, error) {
	got, err := c.Receive()
	m, ok := got.(M)
	if err == nil && !ok {
		err = fmt.Errorf("got %T, want %T", got, m)
	}
	return m, err
}

// Receive waits for the next message. One goroutine calls it, until it fails.
func (c *Conn) Receive() (Message, error) {
	m, err := readFrame(c.reader)
	if err != nil {
		return nil, c.fail(err)
	}
	return m, nil
}

// Send queues messages and never blocks; credits bound what can queue. It keeps
// their tensors' data until it is written. A failure shows in Receive.
func (c *Conn) Send(messages ...Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range messages {
		if c.err != nil {
			return
		}
		var err error
		if c.outbox, err = appendFrame(c.outbox, m); err != nil {
			c.failLocked(err)
		}
	}
	if !c.active && c.err == nil {
		c.active = true
		c.writing.Go(c.write)
	}
}

func (c *Conn) write() {
	for {
		c.mu.Lock()
		frames := c.outbox
		c.outbox, c.active = nil, len(frames) > 0
		c.mu.Unlock()
		if len(frames) == 0 {
			return
		}
		err := c.socket.SetWriteDeadline(time.Now().Add(writeTimeout))
		if err == nil {
			_, err = frames.WriteTo(c.socket)
		}
		if err != nil {
			_ = c.fail(err)
		}
	}
}

// Close hangs up at once, and drops what is not yet written.
func (c *Conn) Close() {
	_ = c.fail(net.ErrClosed)
	c.writing.Wait()
}

// fail ends the connection, and returns the first reason that it was given.
func (c *Conn) fail(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failLocked(err)
	return c.err
}

func (c *Conn) failLocked(err error) {
	if c.err == nil {
		c.err, c.outbox = err, nil
		_ = c.socket.Close()
	}
}
