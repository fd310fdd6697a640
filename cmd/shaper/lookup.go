package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/shaper/shaper/internal/config"
	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/bucket"
	"github.com/shaper/shaper/internal/term"
	"github.com/shaper/shaper/message"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
)

// maxEntry is the most that a NATS server takes by default.
const maxEntry = 1 << 20

func newLookupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lookup",
		Short: "Set, remove and list tenants' entries in a route's lookup bucket",
		Example: `  shaper lookup put hooks acme '{"url":"https://acme.example.com/hooks"}'
  shaper lookup list hooks`,
	}
	list := &cobra.Command{
		Use:               "list ROUTE",
		Short:             "List the keys that have an entry",
		Long:              "List the keys that have an entry, one on each line. The values are secrets, and are never shown.",
		Example:           "  shaper lookup list hooks",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeRoute,
		RunE:              listEntries,
	}
	addJSONFlag(list)
	cmd.AddCommand(&cobra.Command{
		Use:   "put ROUTE KEY [JSON]",
		Short: "Store a key's entry",
		Long: `Store a JSON object as a key's whole entry, and create the bucket if it is missing. Workers have
the entry within a second.

Without JSON, or with -, the object is read from stdin. That keeps secrets out of the shell's history.`,
		Example: `  shaper lookup put hooks acme '{"url":"https://acme.example.com/hooks","rate":"50/s"}'
  shaper lookup put hooks acme < acme.json`,
		Args:              cobra.RangeArgs(2, 3),
		ValidArgsFunction: completeRoute,
		RunE:              putEntry,
	}, &cobra.Command{
		Use:               "delete ROUTE KEY",
		Short:             "Remove a key's entry",
		Long:              `Remove a key's entry. Its messages then wait until it has one again, or until "shaper purge" drops them.`,
		Example:           "  shaper lookup delete hooks acme",
		Args:              cobra.ExactArgs(2),
		ValidArgsFunction: completeRoute,
		RunE:              deleteEntry,
	}, list)
	return cmd
}

// lookupTarget is a route that has a lookup.
type lookupTarget struct {
	file  *config.File
	route shaper.Route
}

// findLookup takes a command's arguments: a route, and perhaps a key.
func findLookup(cmd *cobra.Command, args []string) (t lookupTarget, err error) {
	t.file, err = loadFile(cmd, config.NeedServer)
	if err != nil {
		return t, err
	}
	t.route, err = findRoute(t.file, args[0])
	switch {
	case err != nil:
		return t, err
	case t.route.Lookup.Bucket == "":
		return t, wrongCall(`route %s has no lookup: add one to it, as in lookup = { bucket = "tenants" }`, t.route.Name)
	case len(args) > 1 && lookup.CheckKey(args[1]) != nil:
		return t, wrongCallError{lookup.CheckKey(args[1])}
	}
	return t, nil
}

func (t lookupTarget) withBucket(cmd *cobra.Command, do func(context.Context, bucket.Bucket) error) error {
	return withSpace(cmd, t.file, func(ctx context.Context, space store.Space) error {
		return do(ctx, bucket.Bucket{Space: space, Name: t.route.Lookup.Bucket})
	})
}

func putEntry(cmd *cobra.Command, args []string) error {
	t, err := findLookup(cmd, args)
	if err != nil {
		return err
	}
	key := args[1]
	object, err := readEntry(cmd, args[2:])
	if err != nil {
		return wrongCallError{err}
	}
	return t.withBucket(cmd, func(ctx context.Context, b bucket.Bucket) error {
		created, err := b.Put(ctx, key, object)
		if err != nil {
			return err
		}
		if created {
			say(cmd, "Created the bucket %s.", b.Name)
		}
		say(cmd, "Stored the entry of %s.", key)
		// Another route may share the bucket and need other fields, so this is no reason to refuse.
		if err := checkEntry(ctx, t.route, message.NewEntry(key, object)); err != nil {
			_, _ = fmt.Fprintf(cmd.ErrOrStderr(), "warning: route %s will hold this key's messages: %s\n", t.route.Name, term.Safe(err.Error()))
		}
		return nil
	})
}

// readEntry returns the JSON object in the argument, or else on stdin. Its errors quote nothing.
func readEntry(cmd *cobra.Command, args []string) (value []byte, err error) {
	if len(args) > 0 && args[0] != "-" {
		value = []byte(args[0])
	} else if len(args) == 0 && term.IsTerminal(cmd.InOrStdin()) {
		return nil, errors.New("give the entry's JSON after the key, or on stdin")
	} else if value, err = io.ReadAll(io.LimitReader(cmd.InOrStdin(), maxEntry+1)); err != nil {
		return nil, err
	}
	if len(value) > maxEntry {
		return nil, fmt.Errorf("an entry can have at most %s", term.Bytes(maxEntry))
	}
	object, ok := lookup.Object(value)
	if !ok {
		return nil, errors.New(`an entry must be one JSON object, such as {"token":"abc"}; in a shell, put single quotes around it`)
	}
	return object, nil
}

// checkEntry reports why a route's limits or HTTP sink cannot use an entry.
func checkEntry(ctx context.Context, route shaper.Route, entry *shaper.Entry) error {
	for _, l := range route.Limits {
		if limit, _ := lookup.ParseLimit(l.Lookup.Rate, l.Lookup.Burst, l.Lookup.Capacity); limit != nil {
			if _, err := limit.Rule(entry); err != nil {
				return err
			}
		}
	}
	sink, isHTTP := route.Sink.(sinks.HTTP)
	if !isHTTP || sink.Validate() != nil { // The sink may lack variables that only the worker has.
		return nil
	}
	sender, err := sink.Open(ctx, shaper.Env{}, func(...*shaper.Call) {})
	if err != nil {
		return err
	}
	defer sender.Close()
	_, err = sender.(shaper.EntryReader).ReadEntry(entry)
	return err
}

func deleteEntry(cmd *cobra.Command, args []string) error {
	t, err := findLookup(cmd, args)
	if err != nil {
		return err
	}
	return t.withBucket(cmd, func(ctx context.Context, b bucket.Bucket) error {
		found, err := b.Delete(ctx, args[1])
		switch {
		case err != nil:
		case found:
			say(cmd, "Deleted the entry of %s. Its messages wait until it has one again.", args[1])
		default:
			say(cmd, "The bucket %s has no entry for %s.", b.Name, args[1])
		}
		return err
	})
}

func listEntries(cmd *cobra.Command, args []string) error {
	t, err := findLookup(cmd, args)
	if err != nil {
		return err
	}
	return t.withBucket(cmd, func(ctx context.Context, b bucket.Bucket) error {
		keys, err := b.Keys(ctx)
		if err != nil {
			return err
		}
		if wantsJSON(cmd) {
			return printJSON(cmd, append([]string{}, keys...))
		}
		for _, key := range keys {
			say(cmd, "%s", term.Safe(key))
		}
		return nil
	})
}
