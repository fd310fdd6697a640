package test

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shaper/shaper/internal/natstest"
	"github.com/shaper/shaper/internal/testkit"
)

// A stalled machine can bunch only the calls that are in flight. With fewer of those than nginx's
// burst, a refusal is a fault in pacing, however loaded the machine is.
const nginxRate, nginxBurst, nginxInFlight = 200, 10, 4

const nginxConfig = `
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
	client_body_temp_path tmp;
	proxy_temp_path tmp;
	fastcgi_temp_path tmp;
	uwsgi_temp_path tmp;
	scgi_temp_path tmp;
	log_format brief '$request_method $status';
	access_log access.log brief;
	limit_req_zone $server_port zone=all:1m rate=%dr/s;
	limit_req_status 429;
	server {
		listen 127.0.0.1:%d;
		# A return here would answer before the limit is applied.
		location / { limit_req zone=all burst=%d nodelay; try_files /none @accept; }
		location @accept { return 204; }
	}
	# This one retires each connection after a few calls, over HTTP/2 with a GOAWAY.
	server {
		listen 127.0.0.1:%d ssl http2;
		ssl_certificate cert.pem;
		ssl_certificate_key key.pem;
		keepalive_requests 25;
		return 204;
	}
}
`

// startNginx returns the URLs of a limited server and of one with TLS, and the folder with their files.
func startNginx(t *testing.T) (url, tlsURL, dir string) {
	program, err := exec.LookPath("nginx")
	if err != nil {
		if program, err = exec.LookPath("/usr/sbin/nginx"); err != nil {
			t.Skip("nginx is not installed; on Debian, install nginx-light")
		}
	}
	dir = t.TempDir()
	port, tlsPort := testkit.Port(t), testkit.Port(t)
	writeCertificate(t, dir)
	must(t, os.WriteFile(filepath.Join(dir, "nginx.conf"), fmt.Appendf(nil, nginxConfig, nginxRate, port, nginxBurst, tlsPort), 0o600))
	startProcess(t, testkit.Command(program, "-p", dir, "-c", "nginx.conf", "-e", "stderr"))
	url = "http://" + testkit.Loopback(port)
	natstest.Until(t, "nginx to listen", func() bool { return answersWith(patientClient, url, http.StatusNoContent) })
	return url, "https://" + testkit.Loopback(tlsPort), dir
}

func TestNginxRetiringConnectionsCostsNoAttempt(t *testing.T) {
	t.Parallel()
	_, url, dir := startNginx(t)
	deliverAllAtOnce(t, url, dir, 500)
	var calls int
	natstest.Until(t, "nginx to log every call", func() bool {
		text, err := os.ReadFile(filepath.Join(dir, "access.log"))
		must(t, err)
		calls = strings.Count(string(text), "POST 204")
		return calls >= 500
	})
	if calls != 500 {
		t.Errorf("nginx served %d calls for 500 messages", calls)
	}
}

func TestNginxRefusesNothingAtItsOwnRate(t *testing.T) {
	t.Parallel()
	url, _, dir := startNginx(t)
	r := newRig(t)
	r.publish("jobs.a", 1000)
	route := strings.Replace(jobsRoute(fmt.Sprint(nginxRate, "/s")), "$API", url, 1)
	w := r.start(route + fmt.Sprintln("concurrency =", nginxInFlight))
	w.awaitOutcomes(1000, 0, 0)

	// Unpaced calls show that the limit was in force.
	natstest.Until(t, "nginx to refuse a burst", func() bool {
		for range 10 * nginxBurst {
			if answersWith(patientClient, url, http.StatusTooManyRequests) {
				return true
			}
		}
		return false
	})
	text, err := os.ReadFile(filepath.Join(dir, "access.log"))
	must(t, err)
	if calls, accepted := strings.Count(string(text), "POST"), strings.Count(string(text), "POST 204"); calls != 1000 || accepted != 1000 {
		t.Errorf("nginx accepted %d of %d calls, want all of 1000", accepted, calls)
	}
}

var patientClient = &http.Client{Timeout: natstest.Timeout}

func answersWith(client *http.Client, url string, status int) bool {
	response, err := client.Get(url)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == status
}
