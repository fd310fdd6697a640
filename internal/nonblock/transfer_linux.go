package nonblock

import (
	"cmp"
	"sync"
	"syscall"
	"unsafe"
)

// Read waits until a descriptor in non-blocking mode has something to read, and reads it. At the end of
// the input it returns zero and no error.
func Read(from syscall.RawConn, p []byte) (int, error) {
	t := newTransfer(syscall.SYS_READ, p)
	return t.end(from.Read(t.tryFunc))
}

// write writes all of p to a descriptor in non-blocking mode, and waits for room as it has to.
func write(to syscall.RawConn, p []byte) (int, error) {
	t := newTransfer(syscall.SYS_WRITE, p)
	return t.end(to.Write(t.tryFunc))
}

// transfer is one read or write. Transfers are reused, to save two allocations each time.
type transfer struct {
	// tryFunc is the method try, bound once.
	tryFunc func(fd uintptr) bool

	call   uintptr
	buffer []byte
	done   int
	err    error
}

var transfers = sync.Pool{New: func() any {
	t := new(transfer)
	t.tryFunc = t.try
	return t
}}

func newTransfer(call uintptr, buffer []byte) *transfer {
	t := transfers.Get().(*transfer)
	t.call, t.buffer = call, buffer
	return t
}

// try goes on with the transfer, and reports false if it has to wait for the descriptor.
func (t *transfer) try(fd uintptr) bool {
	for t.done < len(t.buffer) {
		rest := t.buffer[t.done:]
		n, _, errno := syscall.RawSyscall(t.call, fd, uintptr(unsafe.Pointer(&rest[0])), uintptr(len(rest)))
		switch errno {
		case 0:
			t.done += int(n)
			if t.call == syscall.SYS_READ {
				return true
			}
		case syscall.EINTR:
		case syscall.EAGAIN:
			return false
		default:
			t.err = errno
			return true
		}
	}
	return true
}

// end returns the result, given the error of waiting for the descriptor.
func (t *transfer) end(waitErr error) (int, error) {
	done, err := t.done, cmp.Or(waitErr, t.err)
	*t = transfer{tryFunc: t.tryFunc}
	transfers.Put(t)
	return done, err
}
