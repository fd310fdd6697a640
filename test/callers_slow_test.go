package test

import (
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestCallersThatDoNotReadOrVanishFreeTheirSlots(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	ended := make(chan struct{}, 2)
	api := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path != "/v1/endless" {
			fmt.Fprint(w, request.Proto)
			return
		}
		for err := error(nil); err == nil; {
			_, err = io.WriteString(w, strings.Repeat("x", 64<<10))
		}
		ended <- struct{}{}
	}))
	api.EnableHTTP2 = true
	api.StartTLS()
	t.Cleanup(api.Close)
	r.api.URL = api.URL
	p := proxy{address: freeAddress(t)}
	p.worker = newWorker(t, r.file(liveRoute{sink: "concurrency = 1\ntimeout = '2s'\ntls_ca = 'ca.pem'", limits: roomy}.text(p.address)))
	p.write("ca.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: api.Certificate().Raw})))
	p.start()
	for _, vanishes := range []bool{false, true} {
		conn, err := net.Dial("tcp", p.address)
		must(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		fmt.Fprint(conn, "GET /endless HTTP/1.1\r\nHost: localhost\r\n\r\n")
		_, err = conn.Read(make([]byte, 1))
		must(t, err)
		if vanishes {
			must(t, conn.Close())
		}
		if got := p.ask("/", ""); got.body != "HTTP/2.0" {
			t.Fatalf("the next caller got %s: %s", got, got.body)
		}
		<-ended
	}
}
