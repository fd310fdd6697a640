package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/overview"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/control"
	"github.com/shaper/shaper/internal/store/lease"
	"github.com/shaper/shaper/internal/support"
	"github.com/shaper/shaper/shaper"
)

// confirmTimeout is how long an order waits for the workers. It outlasts a dead worker's heartbeat.
const confirmTimeout = 10 * time.Second

// orderTarget is what a command gives an order for: a route, or one of its keys.
type orderTarget struct {
	file  *config.File
	route shaper.Route
	key   *[]byte // nil without --key
}

func findTarget(cmd *cobra.Command, name string, need config.Need) (orderTarget, error) {
	file, err := loadFile(cmd, need)
	if err != nil {
		return orderTarget{}, err
	}
	t := orderTarget{file: file}
	if key := keyFlag(cmd); key != nil {
		t.key = new([]byte(*key))
	}
	t.route, err = findRoute(file, name)
	return t, err
}

// findLine is findTarget for a key that names a line. A key is refused if the route has no keys,
// since the order would seem to work and do nothing.
func findLine(cmd *cobra.Command, name string) (orderTarget, error) {
	t, err := findTarget(cmd, name, config.NeedServer)
	if err != nil || t.key == nil {
		return t, err
	}
	lines, err := support.Classifier(t.route)
	if err == nil && !lines.Keyed() {
		return t, wrongCall("route %s has one line and no keys, so --key does not apply", t.route.Name)
	}
	return t, err
}

func (t orderTarget) owner() string { return control.RouteOwner(cmp.Or(t.route.ID, t.route.Name)) }

func (t orderTarget) String() string {
	if t.key == nil {
		return "route " + t.route.Name
	}
	return overview.Key(*t.key) + " of route " + t.route.Name
}

// withOrders runs do with the store of orders.
func (t orderTarget) withOrders(cmd *cobra.Command, do func(context.Context, orderer) error) error {
	return withSpace(cmd, t.file, func(ctx context.Context, space store.Space) error {
		orders, err := control.Open(ctx, space)
		if err != nil {
			return err
		}
		return do(ctx, orderer{orders, space})
	})
}

type orderer struct {
	*control.Store
	space store.Space
}

// give stores an order and waits until every live worker has it. It reports whether a worker is
// running the route or shared limit that owner names.
func (o orderer) give(ctx context.Context, owner string, edit func(*control.Orders)) (running bool, err error) {
	if err := o.Change(ctx, owner, edit); err != nil {
		return false, err
	}
	for end := time.Now().Add(confirmTimeout); time.Now().Before(end) && ctx.Err() == nil; {
		leases, err := lease.Read(ctx, o.space)
		if err != nil {
			return false, fmt.Errorf("the order is stored, but there is no telling whether the workers have it: %w", err)
		}
		live := 0
		for _, worker := range leases.Workers {
			if !worker.Stale && !worker.Leaving {
				live++
			}
		}
		round, cancel := context.WithTimeout(ctx, time.Second)
		if o.Confirm(round, live) == nil {
			cancel()
			holder, held := leases.Holders[owner]
			return held && !holder.Stale, nil
		}
		<-round.Done()
		cancel()
	}
	return false, errors.New(`the order is stored, but not every worker has confirmed it: see "shaper status"`)
}

// sayOrdered prints what was ordered, and that it has to wait for a worker if it does.
func sayOrdered(cmd *cobra.Command, running bool, format string, args ...any) {
	say(cmd, format, args...)
	if !running {
		say(cmd, "No worker runs it now; this applies when one does.")
	}
}

// say prints one line to stdout.
func say(cmd *cobra.Command, format string, args ...any) {
	_, _ = fmt.Fprintf(cmd.OutOrStdout(), format+"\n", args...)
}
