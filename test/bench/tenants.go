package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/testkit"
)

// TOML for the rows with tenants.
const (
	withLookup = keyed + "\nlookup = { bucket = \"tenants\" }"
	ownToken   = `headers = { Authorization = "Bearer {lookup.token}" }`
	signed     = ownToken + "\nsign = { secret = \"{lookup.secret}\" }"
	ownURL     = "{lookup.url}"
	onLoopback = "\nallow_networks = [\"127.0.0.0/8\"]\ntls_ca = \"ca.pem\"\ntimeout = \"15s\""
)

var ownRate = limit("leaky_bucket", "{lookup.rate}", keyed)

// troubled reports whether a tenant's endpoint is one of the tenth that is down or hangs.
func troubled(tenant int) bool { return tenant%10 == 9 }

// entry returns the message that stores a tenant's entry. Each version has another token.
func entry(tenant, version int, url string) *nats.Msg {
	return &nats.Msg{
		Subject: "$KV.tenants.tenant-" + strconv.Itoa(tenant),
		Data:    fmt.Appendf(nil, `{"token":"token-%020d-%019d","rate":"%d/s","secret":"whsec_%032d","url":%q}`, tenant, version, 1+tenant%50, tenant, url),
	}
}

// storeTenants gives each of the row's keys an entry.
func (t *trial) storeTenants() error {
	if _, err := t.js.CreateKeyValue(t.ctx, jetstream.KeyValueConfig{Bucket: "tenants"}); err != nil {
		return err
	}
	for tenant := range t.keys {
		var url string
		var err error
		if t.url == ownURL {
			if url, err = t.startEndpoint(tenant); err != nil {
				return err
			}
		}
		if (t.keys-1-tenant)%2000 == 0 {
			_, err = t.js.PublishMsg(t.ctx, entry(tenant, 0, url))
		} else {
			err = t.nc.PublishMsg(entry(tenant, 0, url))
		}
		if err != nil {
			return err
		}
	}
	return expect("entries stored", t.inStream("KV_tenants"), t.keys)
}

// startEndpoint gives a tenant a TLS server on a loopback port of its own. Of the troubled ones, half
// refuse connections, and half take a call and never answer.
func (t *trial) startEndpoint(tenant int) (url string, err error) {
	if troubled(tenant) && tenant%20 == 9 {
		address, err := t.reserveAddress()
		return "https://" + address, err
	}
	l, err := net.Listen("tcp", testkit.Loopback(0))
	if err != nil {
		return "", err
	}
	t.cleanups = append(t.cleanups, func() { _ = l.Close() })
	if l := tls.NewListener(l, t.tlsConfig); troubled(tenant) {
		go hang(l)
	} else {
		go serve(l, t.tally)
	}
	return "https://" + l.Addr().String(), nil
}

func hang(l net.Listener) {
	for {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			_, _ = io.Copy(io.Discard, conn)
		}()
	}
}

// manyTenants measures the time until a worker that has to read every entry makes its first call, and its
// memory while each tenant sends one message.
func manyTenants(t *trial) ([]figure, error) {
	if err := t.store(); err != nil {
		return nil, err
	}
	began := t.tally.now()
	if err := t.startWorker(); err != nil {
		return nil, err
	}
	u, err := t.follow("arrivals", t.arrived, t.messages)
	if err == nil {
		err = t.finish(t.messages)
	}
	first := figure{"until the first call, ms", t.arrivals()[0]/1000 - in(time.Millisecond, began)}
	return append(u.figures(), first), err
}

// gapsWhileEntriesChange is gaps while 100 tenants a second get a new token.
func gapsWhileEntriesChange(t *trial) ([]figure, error) {
	ctx, cancel := context.WithCancel(t.ctx)
	ended := make(chan error)
	go func() {
		var err error
		tick := time.NewTicker(10 * time.Millisecond)
		defer tick.Stop()
		for version := 1; err == nil && ctx.Err() == nil; version++ {
			<-tick.C
			_, err = t.js.PublishMsg(t.ctx, entry(version%t.keys, version, ""))
		}
		ended <- err
	}()
	figures, err := gaps(t)
	cancel()
	return figures, errors.Join(err, <-ended)
}

// manyEndpoints publishes 1,000 messages a second to the tenants in turn, and measures how long those
// of the sound endpoints take.
func manyEndpoints(t *trial) ([]figure, error) {
	if err := t.startReadyWorker(); err != nil {
		return nil, err
	}
	if _, err := t.timeOne(t.messages, 0); err != nil { // The route has its entries once this has passed.
		return nil, err
	}
	published := map[int]time.Duration{}
	u, err := t.meter(func() (int, error) {
		var m nats.Msg
		for id, began := 0, t.tally.now(); id < t.messages; id++ {
			time.Sleep(began + time.Duration(id)*time.Millisecond - t.tally.now())
			t.compose(&m, id, id%t.keys)
			if !troubled(id % t.keys) {
				published[id] = t.tally.now()
			}
			if err := t.nc.PublishMsg(&m); err != nil {
				return 0, err
			}
		}
		return t.reach("arrivals at the sound endpoints", t.arrived, len(published)+1)
	})
	if err != nil {
		return nil, err
	}
	var waits []float64
	for id, at := range published {
		arrived, _ := t.tally.arrival(id)
		waits = append(waits, in(time.Millisecond, arrived-at))
	}
	return append(spread("time to pass, ms", waits), u.figures()[1:]...), expect("arrivals", t.arrived, len(published)+1)
}
