package httpsink

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"github.com/tidwall/gjson"

	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
)

const (
	maxHeaderBytes = 1 << 20
	// minMaxBody is how much of an answer's body is kept, unless a result can carry more.
	minMaxBody = 1 << 20
	// maxZstdWindow is the most that a sender may ask a receiver to remember (RFC 9659).
	maxZstdWindow = 8 << 20
)

var errCorrupt = errors.New("the answer's body could not be decompressed")

// reply is what came back from a call. With a fault it has no status, and its body says what happened.
type reply struct {
	status    int
	header    http.Header
	body      []byte         // decompressed
	truncated bool           // body is only the start
	costs     []message.Cost // read from the whole body, before any secret is blanked out of it
	fault     Fault
}

func (r *reply) json() gjson.Result { return gjson.ParseBytes(r.body) }

// exchange sends req and reads up to maxBody bytes of the answer. With an error, it returns what it read.
// readCosts gets the whole answer, even a longer one such as a stream of events, unless that is also compressed.
func exchange(c *conn, req *http.Request, maxBody int, readCosts func(io.Reader) []message.Cost) (reply, error) {
	resp, err := c.roundTrip(req)
	if err != nil {
		return reply{}, err
	}
	defer resp.Body.Close()
	c.answered.Store(true)
	r := reply{status: resp.StatusCode, header: resp.Header}
	if resp.Body == http.NoBody || r.status == http.StatusSwitchingProtocols || req.Method == http.MethodHead {
		return r, nil
	}
	if n := resp.ContentLength; n > 0 && n <= int64(maxBody) {
		// The extra byte makes it read on to the end, which is what frees the connection.
		r.body = make([]byte, n+1)
		var read int
		read, err = io.ReadFull(resp.Body, r.body)
		r.body = r.body[:read]
		if int64(read) == n && errors.Is(err, io.ErrUnexpectedEOF) {
			err = nil
		}
	} else {
		err = r.read(resp.Body, maxBody)
		if r.truncated && err == nil && first(r.header["Content-Encoding"]) == "" {
			// To find that there is more, read took one byte past those that it kept.
			r.costs = readCosts(io.MultiReader(bytes.NewReader(r.body[:maxBody+1]), resp.Body))
		}
	}
	if codings := r.header["Content-Encoding"]; err == nil && len(codings) > 0 && len(r.body) > 0 {
		err = r.decompress(strings.Split(strings.ToLower(strings.Join(codings, ",")), ","), maxBody)
	}
	if err == nil && len(r.body) > 0 && !r.truncated {
		r.costs = readCosts(bytes.NewReader(r.body))
	}
	return r, err
}

// read replaces the body with up to maxBody bytes of from.
func (r *reply) read(from io.Reader, maxBody int) (err error) {
	r.body, err = io.ReadAll(io.LimitReader(from, int64(maxBody)+1))
	if len(r.body) > maxBody {
		r.body, r.truncated = r.body[:maxBody], true
	}
	return err
}

// decompress undoes the codings, which are listed in the order in which they were applied.
func (r *reply) decompress(codings []string, maxBody int) error {
	const maxCodings = 4
	if len(codings) > maxCodings {
		return errCorrupt
	}
	for _, coding := range slices.Backward(codings) {
		decoder, err := newDecoder(strings.TrimSpace(coding), r.body)
		if err != nil {
			return errCorrupt
		}
		err = r.read(decoder, maxBody)
		decoder.Close()
		if err != nil && !r.truncated {
			return errCorrupt
		}
	}
	return nil
}

// newDecoder passes data through unchanged if the coding is unknown, or is gzip in name only. Servers
// put charsets into Content-Encoding, and proxies decompress without removing it.
func newDecoder(coding string, data []byte) (io.ReadCloser, error) {
	switch {
	case (coding == "gzip" || coding == "x-gzip") && bytes.HasPrefix(data, []byte{0x1f, 0x8b}):
		return gzip.NewReader(bytes.NewReader(data))
	case coding == "deflate":
		if decoder, err := zlib.NewReader(bytes.NewReader(data)); err == nil {
			return decoder, nil
		}
		return flate.NewReader(bytes.NewReader(data)), nil // Some servers leave out the zlib wrapper.
	case coding == "br":
		return io.NopCloser(brotli.NewReader(bytes.NewReader(data))), nil
	case coding == "zstd":
		decoder, err := zstd.NewReader(bytes.NewReader(data), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
		if err != nil {
			return nil, err
		}
		return decoder.IOReadCloser(), nil
	}
	return io.NopCloser(bytes.NewReader(data)), nil
}

// usage returns what r, which was judged to have the given outcome, says about its connection.
func (r *reply) usage(outcome shaper.Outcome) usage {
	u := usage{result: refused}
	switch {
	case r.status == http.StatusMisdirectedRequest:
		u.result = misdirected
	case r.fault != "", r.status >= 500 && outcome != shaper.Delivered:
		u.result = serverFailed
	case outcome != shaper.Failed && outcome != shaper.Outage:
		u.result = served
	}
	// Giving a connection up just before the server does means that no request meets its closing.
	if keepAlive := first(r.header["Keep-Alive"]); keepAlive != "" {
		if seconds, ok := parseNumber(parameter(keepAlive, "timeout")); ok {
			timeout := toWait(seconds, time.Second)
			u.maxIdle = max(timeout-time.Second, timeout/2)
		}
	}
	return u
}
