package rawtcp_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/nomad-caravan/caravan/internal/rawtcp"
)

func connect(t *testing.T) (near, far *net.TCPConn) {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if near, err = net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr)); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { near.Close() })
	if far, err = listener.AcceptTCP(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { far.Close() })
	return near, far
}

// tooMuch is more than the sockets' buffers hold.
func tooMuch() []byte {
	data := make([]byte, 32<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestWhatIsOfferedAndThenWrittenArrivesWhole(t *testing.T) {
	near, far := connect(t)
	stream, want := rawtcp.New(near), tooMuch()
	rest := want
	for n := stream.Offer(rest); n > 0; n = stream.Offer(rest) {
		rest = rest[n:]
	}
	if len(rest) == 0 || len(rest) == len(want) {
		t.Fatalf("the offers left %d of %d bytes, want a part", len(rest), len(want))
	}
	go func() {
		defer near.Close()
		if n, err := stream.Write(rest); n != len(rest) || err != nil {
			t.Errorf("wrote %d of %d bytes: %v", n, len(rest), err)
		}
	}()
	if got, err := io.ReadAll(rawtcp.New(far)); !bytes.Equal(got, want) || err != nil {
		t.Errorf("got %d bytes and %v, want the %d that were sent", len(got), err, len(want))
	}
}

func TestACallEndsWithItsConnection(t *testing.T) {
	soon := func(do func() error) { time.AfterFunc(10*time.Millisecond, func() { _ = do() }) }
	for name, c := range map[string]struct {
		end  func(near, far *net.TCPConn) error
		want error
	}{
		"deadline": {func(near, _ *net.TCPConn) error { return near.SetDeadline(time.Now()) }, os.ErrDeadlineExceeded},
		"close":    {func(near, _ *net.TCPConn) error { return near.Close() }, net.ErrClosed},
		"reset":    {func(_, far *net.TCPConn) error { return errors.Join(far.SetLinger(0), far.Close()) }, syscall.ECONNRESET},
	} {
		for verb, call := range map[string]func(*rawtcp.Stream, []byte) (int, error){"read": (*rawtcp.Stream).Read, "write": (*rawtcp.Stream).Write} {
			t.Run(name+" in a "+verb, func(t *testing.T) {
				near, far := connect(t)
				data := tooMuch()
				soon(func() error { return c.end(near, far) })
				if _, err := call(rawtcp.New(near), data); !errors.Is(err, c.want) {
					t.Errorf("got %v, want %v", err, c.want)
				}
			})
		}
	}
}

func TestACallAllocatesNothing(t *testing.T) {
	near, far := connect(t)
	from, to, data := rawtcp.New(near), rawtcp.New(far), make([]byte, 1)
	allocations := testing.AllocsPerRun(100, func() {
		_, writeErr := from.Write(data)
		if _, err := to.Read(data); err != nil || writeErr != nil {
			t.Fatal(writeErr, err)
		}
	})
	if allocations > 0 {
		t.Errorf("got %v allocations, want none", allocations)
	}
}
