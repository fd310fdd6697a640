//go:build !linux

package testkit

import (
	"errors"
	"syscall"
	"time"
)

func dieWithParent() *syscall.SysProcAttr { return nil }

// CPU works only on Linux.
func (*Process) CPU() (time.Duration, error) { return 0, errors.ErrUnsupported }

// PeakMiB works only on Linux.
func (*Process) PeakMiB() (float64, error) { return 0, errors.ErrUnsupported }
