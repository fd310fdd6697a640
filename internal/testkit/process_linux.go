package testkit

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func dieWithParent() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }

// CPU returns the CPU time that a running process has used. /proc counts it only in steps of 10 ms,
// so this reads the clock that clock_getcpuclockid(3) names.
func (p *Process) CPU() (time.Duration, error) {
	const schedulerClock = 2
	var used unix.Timespec
	err := unix.ClockGettime(int32(^p.PID()<<3|schedulerClock), &used)
	return time.Duration(used.Nano()), err
}

// PeakMiB returns the most memory that a running process has had resident.
func (p *Process) PeakMiB() (float64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "VmHWM:")
	var kib float64
	_, err = fmt.Sscan(rest, &kib)
	return kib / 1024, err
}
