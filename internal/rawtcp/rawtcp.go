// Package rawtcp reads and writes a socket without telling Go's runtime of the system call.
//
// The first call that the runtime is told of after an idle moment wakes its monitor thread,
// in case that call blocks. These never do, and the wake-ups were a tenth of a lone request's time.
// But while the monitor sleeps no goroutine is preempted, so long work must start with [Rouse].
package rawtcp

import (
	"cmp"
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// quickBytes take well under a millisecond to decode.
const quickBytes = 4 << 10

// Rouse wakes the monitor if a message that has just been read is large enough to mean long work.
func Rouse(messageBytes int64) {
	if messageBytes > quickBytes {
		_, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0)
	}
}

// Stream takes one read and one write at a time. Its connection's deadlines and Close apply.
type Stream struct {
	raw     syscall.RawConn
	in, out transfer
	offer   func(fd uintptr)
}

// transfer is a call under way. It is kept, with its method bound, so that a call allocates nothing.
type transfer struct {
	name  string
	trap  uintptr
	try   func(fd uintptr) (done bool)
	bytes []byte
	moved int
	errno syscall.Errno
}

// New returns a stream of the connection's bytes.
func New(conn *net.TCPConn) *Stream {
	s := &Stream{in: transfer{name: "read", trap: unix.SYS_READ}, out: transfer{name: "write", trap: unix.SYS_WRITE}}
	s.raw, _ = conn.SyscallConn() // It fails only for a connection that was never open.
	s.in.try, s.out.try, s.offer = s.in.once, s.out.once, func(fd uintptr) { s.out.once(fd) }
	return s
}

func (s *Stream) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	s.in.bytes = p
	n, err := s.in.end(s.raw.Read(s.in.try))
	if n == 0 {
		return 0, cmp.Or(err, io.EOF)
	}
	return n, nil
}

func (s *Stream) Write(p []byte) (written int, err error) {
	for n := 0; written < len(p) && err == nil; written += n {
		s.out.bytes = p[written:]
		n, err = s.out.end(s.raw.Write(s.out.try))
	}
	return written, err
}

// Offer writes as much as the socket has room for now, which may be nothing. No deadline applies.
func (s *Stream) Offer(p []byte) (written int, err error) {
	s.out.bytes = p
	return s.out.end(s.raw.Control(s.offer))
}

func (t *transfer) once(fd uintptr) (done bool) {
	for {
		moved, _, errno := unix.RawSyscall(t.trap, fd, uintptr(unsafe.Pointer(unsafe.SliceData(t.bytes))), uintptr(len(t.bytes)))
		if t.moved, t.errno = int(moved), errno; errno != unix.EINTR {
			return errno != unix.EAGAIN
		}
	}
}

// end takes the error of waiting for the socket, and gives the call's result.
func (t *transfer) end(err error) (int, error) {
	if t.bytes = nil; err == nil && t.errno != 0 && t.errno != unix.EAGAIN {
		err = os.NewSyscallError(t.name, t.errno)
	}
	if err != nil {
		return 0, err
	}
	return max(t.moved, 0), nil
}
