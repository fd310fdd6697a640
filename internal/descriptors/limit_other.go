//go:build !unix

package descriptors

// limit returns how many files and sockets the process may have open.
func limit() int { return most }
