package timer

import (
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shaper/shaper/internal/nonblock"
)

// alarm is a timerfd. Read through os.File, it wakes Go's network poller on time, and holds no
// thread however long the wait.
type alarm struct {
	fd   int
	file *os.File
	done chan struct{}
}

// newAlarm returns an alarm that calls fire, or nil if the system refuses one.
func newAlarm(fire func()) *alarm {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil
	}
	a := &alarm{fd, os.NewFile(uintptr(fd), "timerfd"), make(chan struct{})}
	raw, _ := a.file.SyscallConn() // It fails only for a nil file.
	go func() {
		defer close(a.done)
		var expirations [8]byte
		for {
			if _, err := nonblock.Read(raw, expirations[:]); err != nil {
				return
			}
			fire()
		}
	}()
	return a
}

// set makes the alarm fire once, d from now. Zero disarms it.
func (a *alarm) set(d time.Duration) error {
	// The call cannot block, so it is kept from Go's scheduler. Package nonblock says why.
	spec := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(d))}
	if _, _, errno := unix.RawSyscall6(unix.SYS_TIMERFD_SETTIME, uintptr(a.fd), 0, uintptr(unsafe.Pointer(&spec)), 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

func (a *alarm) close() {
	_ = a.file.Close() // nothing was written, so nothing can be lost
	<-a.done
}
