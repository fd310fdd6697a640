package shaper_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
	"github.com/shaper/shaper/sources"
)

// The sinks of the TOML file are plain values in package sinks.
func ExampleRun_http() {
	nc, closeServer := serverWithJobs("jobs.acme")
	defer closeServer()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	api := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		fmt.Println(r.Method, r.URL.Path)
		stop()
	}))
	defer api.Close()

	err := shaper.Run(ctx, nc, shaper.Route{
		Name:   "jobs",
		Source: sources.JetStream{Subjects: []string{"jobs.>"}},
		Sink:   sinks.HTTP{URL: api.URL + "/customers/{subject.2}"},
	})
	if err != nil {
		fmt.Println(err)
	}
	// Output: POST /customers/acme
}

// bulkInsert is a custom sink that takes up to three messages in a call.
type bulkInsert struct{ inserted func() }

func (s bulkInsert) Open(_ context.Context, _ shaper.Env, done func(...*shaper.Call)) (shaper.Sender, error) {
	return bulkSender{s, done}, nil
}

type bulkSender struct {
	bulkInsert

	done func(...*shaper.Call)
}

func (bulkSender) Traits() shaper.Traits {
	return shaper.Traits{Concurrency: 4, BatchSize: 3, BatchWait: time.Minute}
}

func (bulkSender) Check(*shaper.Message) error { return nil }
func (bulkSender) Close() error                { return nil }

// Send must not block, so each call gets a goroutine.
func (s bulkSender) Send(calls []*shaper.Call) {
	for _, call := range calls {
		go func() {
			defer s.done(call)
			if !call.Allowed() {
				call.Answer.Outcome = shaper.Unsent
				return
			}
			fmt.Println("inserted", len(call.Messages), "rows")
			call.Answer.Outcome = shaper.Delivered // An answer that is left unset means Failed.
			s.inserted()
		}()
	}
}

// A custom sink implements Sink and Sender. Its Traits can ask for batches.
func ExampleSink() {
	nc, closeServer := serverWithJobs("jobs.acme", "jobs.acme", "jobs.acme")
	defer closeServer()
	ctx, stop := context.WithCancel(context.Background())
	defer stop()

	err := shaper.Run(ctx, nc, shaper.Route{
		Name:   "jobs",
		Source: sources.JetStream{Subjects: []string{"jobs.>"}},
		Sink:   bulkInsert{inserted: stop},
	})
	if err != nil {
		fmt.Println(err)
	}
	// Output: inserted 3 rows
}
