//go:build !unix

package httpsink

// descriptors returns how many files and sockets the process may have open.
func descriptors() int { return maxDescriptors }
