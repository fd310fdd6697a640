package main

import (
	"encoding/json"
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/shaper/shaper/internal/jsonpath"
	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/simulate"
	"github.com/shaper/shaper/shaper"
)

// simulateLookups gives the routes that have a lookup the entries of --lookups, and for any other key
// an entry with the values of --set lookup.NAME=VALUE. It takes those out of f.values.
func (f *simulateFlags) simulateLookups(routes []shaper.Route) error {
	var entries map[string]json.RawMessage
	if f.lookups != "" {
		text, err := os.ReadFile(f.lookups)
		if err != nil {
			return wrongCall("--lookups: %w", err)
		}
		if object, ok := lookup.Object(text); !ok || json.Unmarshal(object, &entries) != nil {
			return wrongCall(`--lookups: %s must hold one JSON object of keys and their entries, such as {"acme":{"rate":"50/s"}}`, f.lookups)
		}
	}
	others := simulate.Object{}
	var faults []error
	f.values = slices.DeleteFunc(f.values, func(text string) bool {
		name, value, ok := strings.Cut(text, "=")
		name, isLookup := strings.CutPrefix(strings.Trim(name, "{}"), "lookup.")
		if !ok || !isLookup {
			return false
		}
		if path, err := jsonpath.Parse(name); err != nil {
			faults = append(faults, wrongCall("--set %q: %w", text, err))
		} else {
			others.Set(path.Names, value)
		}
		return true
	})
	if (f.lookups != "" || len(others) > 0) && !slices.ContainsFunc(routes, func(r shaper.Route) bool { return r.Lookup.Bucket != "" }) {
		return wrongCall("none of these routes has a lookup")
	}
	other, err := json.Marshal(others)
	for i := range routes {
		routes[i].Lookup.Simulated = func(key string) []byte {
			if entry, listed := entries[key]; listed {
				return entry
			}
			return other
		}
	}
	return errors.Join(append(faults, err)...)
}
