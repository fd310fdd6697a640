package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"time"

	"github.com/shaper/shaper/internal/testkit"
)

// startAPI starts the receiver of an http sink, and returns its URL.
func (t *trial) startAPI() (string, error) {
	t.tally.answerAfter = t.answerAfter
	l, err := net.Listen("tcp", testkit.Loopback(0))
	if err != nil {
		return "", err
	}
	t.cleanups = append(t.cleanups, func() { _ = l.Close() })
	if t.sink == toHTTP {
		go serve(l, t.tally)
		return "http://" + l.Addr().String(), nil
	}

	// net/http answers HTTP/2, and lends its certificate to the cheaper responder.
	full := httptest.NewUnstartedServer(t.tally)
	full.EnableHTTP2 = true
	full.StartTLS()
	t.cleanups = append(t.cleanups, full.Close)
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: full.Certificate().Raw})
	err = os.WriteFile(t.caPath(), ca, 0o600)
	if t.sink == toHTTP2 {
		return full.URL, err
	}
	t.tlsConfig = &tls.Config{Certificates: full.TLS.Certificates}
	go serve(tls.NewListener(l, t.tlsConfig), t.tally)
	return "https://" + l.Addr().String(), err
}

func (t *tally) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if body, err := io.ReadAll(r.Body); err != nil || r.ProtoMajor != 2 || !t.take(body) {
		w.WriteHeader(http.StatusInternalServerError)
	}
}

// serve answers HTTP/1.1 until l is closed. It shares the cores with the worker, and a
// testkit.Receiver would take CPU from what is measured. So it does as little as it can, and knows
// only requests with a Content-Length.
func serve(l net.Listener, tally *tally) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go answer(conn, tally)
	}
}

var (
	accept = []byte("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
	refuse = []byte("HTTP/1.1 500 Internal Server Error\r\nContent-Length: 0\r\n\r\n")
)

func answer(conn net.Conn, tally *tally) {
	defer conn.Close()
	requests := bufio.NewReaderSize(conn, 16<<10)
	var body []byte
	for {
		size, err := readHead(requests)
		if err != nil {
			return
		}
		body = slices.Grow(body[:0], size)[:size]
		if _, err := io.ReadFull(requests, body); err != nil {
			return
		}
		reply := refuse
		if tally.take(body) {
			reply = accept
		}
		time.Sleep(tally.answerAfter)
		if _, err := conn.Write(reply); err != nil {
			return
		}
	}
}

// readHead reads up to a request's body, and returns the body's size.
func readHead(requests *bufio.Reader) (size int, err error) {
	for {
		line, err := requests.ReadSlice('\n')
		if err != nil || len(line) <= len("\r\n") {
			return size, err
		}
		if value, ok := bytes.CutPrefix(line, []byte("Content-Length:")); ok {
			size, _ = number(bytes.TrimSpace(value))
		}
	}
}
