package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/shaper/shaper/internal/testkit"
)

var referenceProxy = testkit.Program{Name: "proxy", Package: "github.com/shaper/shaper/test/bench/proxy"}

// The ways from a caller to the API.
const (
	direct = iota
	viaReference
	viaNginx
	viaHolder
	viaOther
	ways
)

var wayNames = [ways]string{"no proxy", "ReverseProxy with x/time/rate", "nginx with limit_req", "shaper, the holder", "shaper, another worker"}

// rounds is how often the ways take turns, so that a drift in the machine's speed affects all alike.
const rounds = 5

// callerRates measures the requests a second that 64 callers get through, each way.
func callerRates(t *trial) ([]figure, error) {
	var rates [ways][]float64
	err := t.callEachWay(64, func(way int, took []float64, elapsed time.Duration) {
		rates[way] = append(rates[way], float64(len(took))/elapsed.Seconds())
	})
	var figures []figure
	for way, name := range wayNames {
		figures = append(figures, figure{name + ", requests a second", median(rates[way])})
	}
	for _, way := range []int{viaHolder, viaOther} {
		figures = append(figures, figure{wayNames[way] + ", against ReverseProxy", median(rates[way]) / median(rates[viaReference])})
	}
	return figures, err
}

// callerLatency measures what each way adds to the median request of a lone caller.
func callerLatency(t *trial) ([]figure, error) {
	var times [ways][]float64
	err := t.callEachWay(1, func(way int, took []float64, _ time.Duration) { times[way] = append(times[way], took...) })
	figures := []figure{{wayNames[direct] + ", median, µs", median(times[direct])}}
	for way := direct + 1; way < ways; way++ {
		figures = append(figures, figure{wayNames[way] + ", added at the median, µs", median(times[way]) - median(times[direct])})
	}
	return figures, err
}

func median(values []float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	return percentile(values, 50)
}

// callEachWay shares the row's requests among the ways. After a round to warm up, it passes on each
// request's time in microseconds, and the round's own.
func (t *trial) callEachWay(callers int, measured func(way int, took []float64, elapsed time.Duration)) error {
	addresses, err := t.startProxies()
	if err != nil {
		return err
	}
	each, sent := max(t.messages/ways/(rounds+1), 1), 0
	_, err = t.meter(func() (int, error) {
		for round := range rounds + 1 {
			for way, address := range addresses {
				if address == "" {
					continue
				}
				began := time.Now()
				took, err := t.call(address, callers, sent, each)
				if err != nil {
					return 0, fmt.Errorf("%s: %w", wayNames[way], err)
				}
				if round > 0 {
					measured(way, took, time.Since(began))
				}
				sent += each
			}
		}
		return sent, nil
	})
	if err != nil {
		return err
	}
	return t.finish(sent)
}

// call makes the requests with count ids, from first on. Like the API, it does as little as it can.
func (t *trial) call(address string, callers, first, count int) ([]float64, error) {
	took, errs := make([]float64, count), make([]error, callers)
	var next atomic.Int64
	caller := func() error {
		conn, err := net.Dial("tcp", address)
		if err != nil {
			return err
		}
		defer conn.Close()
		answers, request, m := bufio.NewReader(conn), []byte(nil), new(nats.Msg)
		for i := int(next.Add(1)) - 1; i < count; i = int(next.Add(1)) - 1 {
			t.compose(m, first+i, 0)
			request = fmt.Appendf(request[:0], "POST /v1/a HTTP/1.1\r\nHost: %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", address, len(m.Data), m.Data)
			began := time.Now()
			_, err := conn.Write(request)
			if err = errors.Join(err, conn.SetReadDeadline(began.Add(stallTimeout))); err != nil {
				return err
			}
			if status, err := answers.ReadSlice('\n'); err != nil || !bytes.HasPrefix(status, []byte("HTTP/1.1 200")) {
				return errors.Join(fmt.Errorf("the answer was %q", status), err)
			}
			if _, err := readHead(answers); err != nil {
				return err
			}
			took[i] = in(time.Microsecond, time.Since(began))
		}
		return nil
	}
	var group sync.WaitGroup
	for i := range callers {
		group.Go(func() { errs[i] = caller() })
	}
	group.Wait()
	return took, errors.Join(errs...)
}

const nginxFile = `
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
	access_log off;
	client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
	keepalive_requests 100000000;
	limit_req_zone $server_port zone=all:1m rate=%dr/s;
	upstream api { server %s; keepalive 256; keepalive_requests 100000000; }
	server {
		listen %s;
		location / {
			limit_req zone=all burst=%d nodelay;
			proxy_pass http://api;
			proxy_http_version 1.1;
			proxy_set_header Connection "";
		}
	}
}
`

// startProxies returns the address of each way. That of nginx is empty if nginx is not installed.
func (t *trial) startProxies() (addresses [ways]string, err error) {
	addresses[direct] = strings.TrimPrefix(t.target, "http://")
	for way := direct + 1; way < ways; way++ {
		addresses[way], err = t.reserveAddress()
		if err != nil {
			return addresses, err
		}
	}
	// The first worker to start holds the route. It is the one that a profile records.
	t.listen = addresses[viaHolder]
	if err := t.startReadyWorker(); err != nil {
		return addresses, err
	}
	other, otherFile, nginxPath := t.row, filepath.Join(t.dir, "other.toml"), filepath.Join(t.dir, "nginx.conf")
	other.listen = addresses[viaOther]
	errs := []error{
		os.WriteFile(otherFile, []byte(other.file(t.nc.ConnectedUrl(), testkit.Loopback(0), t.target)), 0o600),
		os.WriteFile(nginxPath, fmt.Appendf(nil, nginxFile, openRate, addresses[direct], addresses[viaNginx], openBurst), 0o600),
	}
	proxy, err := referenceProxy.Build()
	commands := map[int]*exec.Cmd{
		viaOther:     testkit.Command(t.programs.shaper, "run", "-c", otherFile),
		viaReference: testkit.Command(proxy, "-listen", addresses[viaReference], "-target", t.target, fmt.Sprint("-rate=", openRate), fmt.Sprint("-burst=", openBurst)),
	}
	if nginx, missing := exec.LookPath("nginx"); missing == nil {
		commands[viaNginx] = testkit.Command(nginx, "-p", t.dir, "-e", "stderr", "-c", nginxPath)
	} else {
		addresses[viaNginx] = ""
	}
	err = errors.Join(append(errs, err)...)
	for way, cmd := range commands {
		if err == nil {
			_, err = t.start(cmd, fmt.Sprintf("way%d.log", way))
		}
		if err == nil {
			err = t.await(wayNames[way]+" to listen", func() bool {
				conn, err := net.Dial("tcp", addresses[way])
				return err == nil && conn.Close() == nil
			})
		}
	}
	return addresses, err
}
