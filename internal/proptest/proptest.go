// Package proptest runs property tests from a fixed seed, so that a run's result depends only on the code.
// The flags -rapid.seed and -rapid.checks look further.
package proptest

import (
	"flag"
	"testing"

	"pgregory.net/rapid"
)

//nolint:gochecknoinits // The command line is parsed after init, and so wins over these.
func init() {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "200", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
}

// Check fails the test if property fails for any of the drawn values.
func Check(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	rapid.Check(t, property)
}
