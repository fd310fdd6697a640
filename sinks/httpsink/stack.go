package httpsink

import "net/http"

// roundTrip makes a call on c.
func (c *conn) roundTrip(req *http.Request) (*http.Response, error) {
	if c.multiplexed {
		return roundTripOnLargeStack(c.ClientConn, req, nil)
	}
	return c.RoundTrip(req)
}

// roundTripOnLargeStack waits for the answer with 8 KiB of stack to spare. net/http starts a goroutine for each
// HTTP/2 call, and growing that goroutine's stack takes a sixth of a busy worker's time. Go starts goroutines
// with the average stack that is in use, so while many calls wait here, new goroutines start large enough.
//
// spare is always nil. The branch on it only makes the compiler set the room aside, without clearing it.
//
//go:noinline
func roundTripOnLargeStack(c *http.ClientConn, req *http.Request, spare []byte) (*http.Response, error) {
	if spare != nil {
		var room [8 << 10]byte
		copy(spare, room[len(spare):])
	}
	return c.RoundTrip(req)
}
