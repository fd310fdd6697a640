// Command bench measures the shaper binary against a NATS server, each in its own process, and
// prints Markdown tables. It runs on Linux, from anywhere in the module:
//
//	go run ./test/bench                                  # all but the scale/ rows
//	go run ./test/bench -run '^keys/' -count 3           # medians of three
//	go run ./test/bench -run '^scale/'
//	go run ./test/bench -run '^stream/http$' -profile /tmp/http
//
// Every row checks that the right messages arrived, and the exit status is 1 if one fails.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
)

type options struct {
	run     string
	scale   float64
	count   int
	bin     string
	profile string
}

func main() {
	var o options
	flag.StringVar(&o.run, "run", "", "run the rows that match this `regexp`; scale/ rows run only if it has the word scale")
	flag.Float64Var(&o.scale, "scale", 1, "multiply the numbers of messages, and cap the keys, by this `factor`")
	flag.IntVar(&o.count, "count", 1, "run each row this many `times`, and report medians")
	flag.StringVar(&o.bin, "bin", "", "measure this shaper `binary` in place of a fresh build")
	flag.StringVar(&o.profile, "profile", "", "write `prefix`.cpu.prof and prefix.heap.prof for the worker of the one row that -run matches")
	list := flag.Bool("list", false, "list the rows")
	flag.Parse()
	if *list {
		for _, r := range rows {
			fmt.Println(r.name)
		}
		return
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) error {
	chosen, err := o.choose()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "shaper-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	programs, err := build(ctx, dir, o)
	if err != nil {
		return err
	}
	fmt.Printf("%s/%s, %d cores, %s; scale %g; runs of each row: %d.\n", runtime.GOOS, runtime.GOARCH, runtime.NumCPU(), runtime.Version(), o.scale, o.count)

	out := report{w: os.Stdout}
	var failed []string
	for _, r := range chosen {
		figures, err := medians(o.count, func() ([]figure, error) {
			return compare(r, o.profile == "", func(r row) ([]figure, error) { return runTrial(ctx, r.scaled(o.scale), programs, o.profile) })
		})
		switch {
		case ctx.Err() != nil:
			return errors.New("interrupted")
		case err != nil:
			fmt.Fprintf(os.Stderr, "%s failed: %v\n", r.name, err)
			failed = append(failed, r.name)
		default:
			out.add(r.scaled(o.scale), figures)
		}
	}
	if len(failed) > 0 {
		return fmt.Errorf("these rows failed: %s", strings.Join(failed, ", "))
	}
	return nil
}

// choose checks the options, and returns the rows to run.
func (o options) choose() ([]row, error) {
	pattern, err := regexp.Compile(o.run)
	if err != nil {
		return nil, fmt.Errorf("-run: %w", err)
	}
	chosen := slices.DeleteFunc(slices.Clone(rows), func(r row) bool {
		return !pattern.MatchString(r.name) || strings.HasPrefix(r.name, "scale/") && !strings.Contains(o.run, "scale")
	})
	switch {
	case runtime.GOOS != "linux":
		return nil, errors.New("it measures processes on Linux only")
	case o.count < 1 || !(o.scale > 0):
		return nil, errors.New("-count and -scale must be above zero")
	case len(chosen) == 0:
		return nil, fmt.Errorf("no row matches %q; -list names them", o.run)
	case o.profile != "" && (len(chosen) > 1 || chosen[0].reference || o.bin != ""):
		return nil, errors.New("-profile needs a -run that matches one of shaper's rows, and no -bin")
	}
	return chosen, nil
}
