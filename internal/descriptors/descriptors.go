// Package descriptors shares out the files and sockets that the process may have open, so that neither
// calls nor callers can leave NATS without any. The embedded server needs one for each client and file.
package descriptors

// most is the most that are counted on, however many the system allows.
const most = 1 << 16

// ForCalls is how many connections all HTTP sinks together may open.
func ForCalls() int { return limit() / 2 }

// ForCallers is how many connections may be accepted from callers. It leaves room for the 4,096 calls
// that a route can have in flight, and a sixteenth for the rest.
func ForCallers() int {
	n := limit()
	return max(n-min(n/2, 4096)-n/16, 1)
}
