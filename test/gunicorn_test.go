package test

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

const gunicornApp = `
import time

def app(environ, start_response):
    environ["wsgi.input"].read()
    time.sleep(0.01)
    start_response("200 OK", [("Content-Length", "0")])
    return []
`

// writeCertificate puts cert.pem and key.pem for 127.0.0.1 into dir, and returns a client that trusts them.
func writeCertificate(t *testing.T, dir string) *http.Client {
	s := httptest.NewTLSServer(nil)
	defer s.Close()
	key, err := x509.MarshalPKCS8PrivateKey(s.TLS.Certificates[0].PrivateKey)
	must(t, err)
	must(t, os.WriteFile(filepath.Join(dir, "cert.pem"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw}), 0o600))
	must(t, os.WriteFile(filepath.Join(dir, "key.pem"), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	client := s.Client()
	client.Timeout = natstest.Timeout
	return client
}

// deliverAllAtOnce sends count jobs to url, with one attempt each, and requires that all are delivered.
// dir holds the server's certificate.
func deliverAllAtOnce(t *testing.T, url, dir string, count int) {
	t.Helper()
	r := newRig(t)
	r.publish("jobs.a", count)
	route := strings.Replace(jobsRoute("1000/s"), "$API", url, 1)
	if strings.HasPrefix(url, "https") {
		route += fmt.Sprintf("tls_ca = %q\n", filepath.Join(dir, "cert.pem"))
	}
	r.start(route+retryTable(1, "1s")).awaitOutcomes(count, 0, 0)
}

// gunicorn's default worker serves one connection at a time, and waits on it for a request. If that
// takes longer than its timeout, the worker is killed.
func TestGunicornIsNotBlocked(t *testing.T) {
	t.Parallel()
	program, err := exec.LookPath("gunicorn")
	if err != nil {
		t.Skip("gunicorn is not installed")
	}
	for _, scheme := range []string{"http", "https"} {
		t.Run(scheme, func(t *testing.T) {
			t.Parallel()
			dir, address := t.TempDir(), testkit.Loopback(testkit.Port(t))
			client, url := writeCertificate(t, dir), scheme+"://"+address
			must(t, os.WriteFile(filepath.Join(dir, "jobs.py"), []byte(gunicornApp), 0o600))
			args := []string{"--chdir", dir, "--bind", address, "--timeout", "20", "jobs:app"}
			if scheme == "https" {
				args = append(args, "--certfile", filepath.Join(dir, "cert.pem"), "--keyfile", filepath.Join(dir, "key.pem"))
			}
			gunicorn := startProcess(t, testkit.Command(program, args...))
			t.Cleanup(func() { // A kill would leave its worker running.
				_ = gunicorn.Signal(syscall.SIGQUIT)
				_, _ = gunicorn.Wait()
			})
			natstest.Until(t, "gunicorn to listen", func() bool { return answersWith(client, url, http.StatusOK) })

			deliverAllAtOnce(t, url, dir, 100)
			if !answersWith(client, url, http.StatusOK) || strings.Contains(gunicorn.Log(), "WORKER TIMEOUT") {
				t.Error("another client was kept out")
			}
		})
	}
}
