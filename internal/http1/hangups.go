package http1

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// hangUps tells when a client has closed its end. To learn that, net/http starts a
// goroutine for each request, which reads; here Linux keeps watch, and costs nothing until then.
type hangUps struct {
	file *os.File // an epoll instance, which Go's own poller waits for

	mu    sync.Mutex
	last  int32
	tells map[int32]func()
}

func watchHangUps() (*hangUps, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err == nil {
		err = unix.SetNonblock(fd, true)
	}
	if err != nil {
		return nil, fmt.Errorf("watch for hang-ups: %w", err)
	}
	h := &hangUps{file: os.NewFile(uintptr(fd), "epoll"), tells: map[int32]func(){}}
	raw, err := h.file.SyscallConn()
	if err == nil {
		go raw.Read(h.tellAll) //nolint:errcheck // It ends when the file is closed.
	}
	return h, err
}

func (h *hangUps) tellAll(fd uintptr) (done bool) {
	var events [64]unix.EpollEvent
	for {
		n, _ := unix.EpollWait(int(fd), events[:], 0) // With no wait, it cannot be interrupted.
		if n <= 0 {
			return false
		}
		h.mu.Lock()
		for _, event := range events[:n] {
			if tell := h.tells[event.Fd]; tell != nil {
				tell()
			}
		}
		h.mu.Unlock()
	}
}

// watch has tell called once, if the client hangs up before stop. Closing the socket ends Linux's part.
func (h *hangUps) watch(socket syscall.Conn, tell func()) (stop func(), err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.last++
	id := h.last // and not the descriptor, which may be another's by the time that its event is read
	err = control(h.file, func(epoll int) error {
		return control(socket, func(fd int) error {
			return unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLRDHUP | unix.EPOLLONESHOT, Fd: id})
		})
	})
	if err != nil {
		return nil, err
	}
	h.tells[id] = tell
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.tells, id)
	}, nil
}

func (h *hangUps) close() { h.file.Close() }

// control uses a descriptor, which cannot be closed meanwhile.
func control(of syscall.Conn, use func(fd int) error) error {
	raw, err := of.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = use(int(fd)) })
	return errors.Join(closed, err)
}
