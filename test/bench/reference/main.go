// Command reference is the benchmark's yardstick: the worker that one would write by hand, from
// nats.go, a pool of goroutines, x/time/rate and net/http. It has one limit, and no stored state,
// idempotency keys or dead letters.
package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"golang.org/x/time/rate"
)

// poolSize is the default concurrency of shaper's http sink.
const poolSize = 64

var (
	server    = flag.String("server", "", "the NATS server")
	admin     = flag.String("admin", "", "where to answer once it is ready")
	core      = flag.Bool("core", false, "subscribe to in.>, in place of consuming the stream IN")
	bare      = flag.Int("bare", 0, "make up this many messages, in place of reading any from NATS")
	routes    = flag.Int("routes", 1, "how many consumers share the stream")
	key       = flag.String("key", "", "a header whose values each get a limiter")
	ca        = flag.String("ca", "", "a file with the API's certificate")
	sink      = flag.String("sink", "", "http, jetstream or nats")
	target    = flag.String("target", "", "the URL or subject")
	perSecond = flag.Float64("rate", 0, "messages a second")
	burst     = flag.Int("burst", 1, "messages at once")
)

// work is one message. Its ack is nil if it came from a core subscription.
type work struct {
	key  string
	body []byte
	ack  func() error
}

func main() {
	flag.Parse()
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := trust(*ca); err != nil {
		return err
	}
	nc, err := nats.Connect(*server)
	if err != nil {
		return err
	}
	defer nc.Close()
	js, err := jetstream.New(nc)
	if err != nil {
		return err
	}
	queue := make(chan work, poolSize)
	if err := receive(ctx, js, queue); err != nil {
		return err
	}
	ready := &http.Server{Addr: *admin, Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}), ReadHeaderTimeout: time.Second}
	go func() { log.Fatal(ready.ListenAndServe()) }()

	send := map[string]func([]byte) error{
		"http": post,
		"nats": func(body []byte) error { return nc.Publish(*target, body) },
		"jetstream": func(body []byte) error {
			_, err := js.Publish(context.Background(), *target, body)
			return err
		},
	}[*sink]
	var pool sync.WaitGroup
	for range poolSize {
		pool.Go(func() { serve(ctx, queue, send) })
	}
	pool.Wait()
	return nc.Flush()
}

func receive(ctx context.Context, js jetstream.JetStream, queue chan<- work) error {
	if *bare > 0 {
		go func() {
			for id := range *bare {
				queue <- work{body: fmt.Appendf(nil, `{"id":%d,"pad":"%235s"}`, id, "")}
			}
		}()
		return nil
	}
	if *core {
		if _, err := js.Conn().Subscribe("in.>", func(m *nats.Msg) { queue <- work{body: m.Data} }); err != nil {
			return err
		}
		return js.Conn().Flush()
	}
	for i := range *routes {
		config := jetstream.ConsumerConfig{Durable: fmt.Sprint("r", i), FilterSubject: fmt.Sprintf("in.r%d.>", i)}
		consumer, err := js.CreateConsumer(ctx, "IN", config)
		if err == nil {
			_, err = consumer.Consume(func(m jetstream.Msg) { queue <- work{m.Headers().Get(*key), m.Data(), m.Ack} })
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var (
	onlyLimiter = sync.OnceValue(newLimiter)
	limitersMu  sync.Mutex
	limiters    = map[string]*rate.Limiter{}
)

func newLimiter() *rate.Limiter { return rate.NewLimiter(rate.Limit(*perSecond), *burst) }

func limiterOf(key string) *rate.Limiter {
	if key == "" {
		return onlyLimiter()
	}
	limitersMu.Lock()
	defer limitersMu.Unlock()
	limiter := limiters[key]
	if limiter == nil {
		limiter = newLimiter()
		limiters[key] = limiter
	}
	return limiter
}

// serve does not ack a message whose call fails, so NATS delivers that message again.
func serve(ctx context.Context, queue <-chan work, send func([]byte) error) {
	for {
		var w work
		select {
		case w = <-queue:
		case <-ctx.Done():
			return
		}
		if limiterOf(w.key).Wait(ctx) != nil {
			return
		}
		err := send(w.body)
		if err == nil && w.ack != nil {
			err = w.ack()
		}
		if err != nil {
			log.Print(err)
		}
	}
}

var (
	transport = &http.Transport{MaxIdleConnsPerHost: poolSize, ForceAttemptHTTP2: true}
	client    = &http.Client{Timeout: time.Minute, Transport: transport}
)

func trust(path string) error {
	if path == "" {
		return nil
	}
	pem, err := os.ReadFile(path)
	transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
	transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(pem)
	return err
}

func post(body []byte) error {
	answer, err := client.Post(*target, "application/json", bytes.NewReader(body))
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	if answer.StatusCode != http.StatusOK {
		return fmt.Errorf("the API answered %s", answer.Status)
	}
	_, err = io.Copy(io.Discard, answer.Body)
	return err
}
