//go:build unix

package descriptors

import "syscall"

// limit returns how many files and sockets the process may have open.
func limit() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return 1024
	}
	return int(min(limit.Cur, most))
}
