// Command proxy is the benchmark's yardstick for waiting callers: the rate-limiting proxy that one would
// write by hand, from httputil.ReverseProxy and x/time/rate. Its limit is its own, and is not stored.
package main

import (
	"flag"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// buffers spares the proxy 32 KiB of garbage for each answer.
type buffers struct{ sync.Pool }

func (b *buffers) Get() []byte    { return b.Pool.Get().(*[32 << 10]byte)[:] }
func (b *buffers) Put(buf []byte) { b.Pool.Put((*[32 << 10]byte)(buf)) }

func main() {
	listen := flag.String("listen", "", "where callers connect")
	target := flag.String("target", "", "the API's URL")
	perSecond := flag.Float64("rate", 0, "calls a second")
	burst := flag.Int("burst", 1, "calls at once")
	flag.Parse()
	api, err := url.Parse(*target)
	if err != nil {
		log.Fatal(err)
	}
	limiter := rate.NewLimiter(rate.Limit(*perSecond), *burst)
	proxy := &httputil.ReverseProxy{
		Rewrite:    func(r *httputil.ProxyRequest) { r.SetURL(api) },
		Transport:  &http.Transport{MaxIdleConnsPerHost: 256},
		BufferPool: &buffers{sync.Pool{New: func() any { return new([32 << 10]byte) }}},
	}
	server := &http.Server{Addr: *listen, ReadHeaderTimeout: 30 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if limiter.Wait(r.Context()) == nil {
			proxy.ServeHTTP(w, r)
		}
	})}
	log.Fatal(server.ListenAndServe())
}
