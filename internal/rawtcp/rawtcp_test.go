package rawtcp_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"runtime"
	"sync/atomic"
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
	for n := -1; n != 0; rest = rest[n:] {
		var err error
		if n, err = stream.Offer(rest); err != nil {
			t.Fatal(err)
		}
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

func TestWorkOnALargeMessageIsPreempted(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	near, far := connect(t)
	// A writer in this process would wake the monitor itself.
	file, err := far.File()
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	writer := exec.Command("sh", "-c", "sleep 0.2; echo")
	writer.Stdout = file
	if err := writer.Start(); err != nil {
		t.Fatal(err)
	}
	defer writer.Wait() //nolint:errcheck // What it wrote is read below.
	if _, err := rawtcp.New(near).Read(make([]byte, 1)); err != nil {
		t.Fatal(err)
	}

	rawtcp.Rouse(1 << 20)
	var otherRan atomic.Bool
	go otherRan.Store(true)
	for start := time.Now(); !otherRan.Load(); {
		if time.Since(start) > 20*time.Second {
			t.Fatal("the work kept the only processor")
		}
	}
}

func TestACallAllocatesNothing(t *testing.T) {
	near, far := connect(t)
	from, to, data := rawtcp.New(near), rawtcp.New(far), make([]byte, 2)
	allocations := testing.AllocsPerRun(100, func() {
		_, writeErr := from.Write(data[:1])
		_, offerErr := from.Offer(data[1:])
		if _, err := io.ReadFull(to, data); err != nil || writeErr != nil || offerErr != nil {
			t.Fatal(writeErr, offerErr, err)
		}
	})
	if allocations > 0 {
		t.Errorf("got %v allocations, want none", allocations)
	}
}
