package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/send"
	"github.com/shaper/shaper/internal/simulate"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
)

// newJob returns the job that the flags describe, less its input and stdout, and the file of its route.
func (f *sendFlags) newJob(cmd *cobra.Command) (*send.Job, *config.File, error) {
	header, err := parseHeaders(f.headers)
	if err != nil {
		return nil, nil, err
	}
	job := &send.Job{GiveUp: time.Duration(f.giveUp)}
	if f.output != "-" {
		job.OutputPath = f.output
	}
	var file *config.File
	if cmd.Flags().Changed("url") {
		file, err = f.fileFromFlags(cmd, header)
	} else {
		job.Header = header
		file, err = f.loadFile(cmd)
	}
	if err != nil {
		return nil, nil, err
	}
	job.ShutdownTimeout = file.Worker.ShutdownTimeout
	job.Route, err = f.chooseRoute(file)
	if err != nil {
		return nil, nil, err
	}
	job.Subject, err = f.chooseSubject(job.Route)
	if err != nil {
		return nil, nil, err
	}
	if f.url == "" {
		err = checkNoWorkerRuns(cmd, file, job.Route)
	}
	if job.Route.MaxWait > 0 || slices.ContainsFunc(job.Route.Limits, func(l shaper.Limit) bool { return l.Overflow != shaper.Wait }) {
		cmd.PrintErrln("warning: the route has a max_wait or a limit that overflows, and a file counts as published all at once, so some items may not be sent")
	}
	return job, file, err
}

func (f *sendFlags) loadFile(cmd *cobra.Command) (*config.File, error) {
	for _, name := range []string{"rate", "key", "method", "concurrency"} {
		if cmd.Flags().Changed(name) {
			return nil, wrongCall("--%s goes with --url; a file's route has its own", name)
		}
	}
	if _, err := os.Stat(filePath(cmd)); err != nil && !cmd.Flags().Changed("config") {
		return nil, wrongCall("say where to send: --url URL --rate 10/s, or a file's route with -c FILE")
	}
	file, err := loadFile(cmd, config.NeedAll)
	if err == nil {
		for _, warning := range file.Warnings {
			cmd.PrintErrln(term.Safe("warning: " + warning.String()))
		}
	}
	return file, err
}

// fileFromFlags writes the flags as a file of one route, so that they mean exactly what its keys do.
func (f *sendFlags) fileFromFlags(cmd *cobra.Command, header map[string][]string) (*config.File, error) {
	if cmd.Flags().Changed("config") || f.route != "" {
		return nil, wrongCall("give --url or a file's route, not both")
	}
	type table = map[string]any
	headers := table{}
	for name, values := range header {
		value := strings.Join(values, ", ")
		if strings.EqualFold(name, "Authorization") && slices.Contains([]string{"", "bearer", "basic", "token"}, strings.ToLower(value)) {
			return nil, wrongCall("the Authorization header has no token: is its variable set?")
		}
		headers[name] = value
	}
	key := f.key
	if key != "" && !strings.Contains(key, "{") {
		key = "{json." + strings.TrimLeft(key, "$.") + "}"
	}
	sink := table{"type": "http", "url": f.url, "method": cmp.Or(f.method, "POST"), "headers": headers}
	if cmd.Flags().Changed("concurrency") {
		sink["concurrency"] = f.concurrency
	}
	route := table{"name": "send", "key": key, "source": table{"subjects": []string{"send"}}, "sink": sink}
	if cmd.Flags().Changed("rate") {
		route["limit"] = []table{{"algorithm": "leaky_bucket", "rate": f.rate, "key": key}}
	}
	text, err := toml.Marshal(table{"route": []table{route}})
	if err != nil {
		return nil, err
	}
	file, err := config.Parse("", text, config.Options{IgnoreOverrides: true})
	if bad, ok := errors.AsType[*config.Error](err); ok {
		return nil, wrongCall("%s", inFlagWords(bad.Problems[0]))
	} else if err != nil {
		return nil, err
	}
	for _, warning := range file.Warnings {
		cmd.PrintErrln(term.Safe("warning: " + inFlagWords(warning)))
	}
	return file, nil
}

// inFlagWords names the flag in place of the key that a problem starts with.
func inFlagWords(p config.Problem) string {
	if strings.HasPrefix(p.Cause, "route: has no limit") {
		return "there is no --rate, so calls are made as fast as the API answers them"
	}
	if rest, ok := strings.CutPrefix(p.Cause, "headers."); ok {
		return "-H " + rest
	}
	return "--" + p.Cause
}

func (f *sendFlags) chooseRoute(file *config.File) (route shaper.Route, err error) {
	switch routes := file.Worker.Routes; {
	case f.route != "":
		route, err = findRoute(file, f.route)
	case len(routes) == 1:
		route = routes[0]
	default:
		err = wrongCall("%s has %d routes: choose one with --route, such as %s", file.Path, len(routes), routes[0].Name)
	}
	if route.Lookup.Bucket != "" {
		err = wrongCall(`route %s has a lookup, whose bucket is on a server, and send uses none: use "shaper run" and "shaper publish"`, route.Name)
	}
	switch route.Sink.(type) {
	case sinks.NATS, sinks.JetStream:
		err = wrongCall(`route %s publishes to NATS, and send uses no server: use "shaper run" and "shaper publish"`, route.Name)
	}
	return route, err
}

func (f *sendFlags) chooseSubject(route shaper.Route) (string, error) {
	if f.subject != "" {
		return f.subject, checkPublishSubject(f.subject)
	}
	subject, err := simulate.DefaultSubject(route)
	if err != nil {
		return "", wrongCall("%w: give one with --subject", err)
	}
	return subject, nil
}

// checkNoWorkerRuns refuses a route whose budgets a worker is spending, since the job would spend them a
// second time. A server that cannot be reached has no such worker, as far as anyone can tell.
func checkNoWorkerRuns(cmd *cobra.Command, file *config.File, route shaper.Route) (refusal error) {
	if _, err := os.Stat(file.Embedded.DataDir); file.UsesEmbedded() && err != nil {
		return nil // No worker has ever run, and connecting would create its folder.
	}
	rivals := slices.DeleteFunc(slices.Clone(file.Worker.Routes), func(other shaper.Route) bool {
		return other.ID != route.ID && !sharesLimit(route, other)
	})
	err := withSpace(cmd, file, func(ctx context.Context, space store.Space) error {
		for _, r := range overview.Gather(ctx, space, overview.Expect(rivals)).Routes {
			if r.Worker != "" && slices.ContainsFunc(rivals, func(rival shaper.Route) bool { return rival.ID == r.ID }) {
				refusal = wrongCall(`a worker is running route %s, and send would spend its budgets a second time: give the items to that worker with "shaper publish", or stop it`, r.Name)
			}
		}
		return nil
	})
	if err != nil && cmd.Context().Err() == nil {
		cmd.PrintErrln(term.Safe(fmt.Sprintf("warning: there is no telling whether a worker also runs this route: %v", err)))
	}
	return refusal
}

func sharesLimit(a, b shaper.Route) bool {
	return slices.ContainsFunc(a.Limits, func(l shaper.Limit) bool {
		return l.Shared && slices.ContainsFunc(b.Limits, func(m shaper.Limit) bool { return m.Shared && m.Name == l.Name })
	})
}
