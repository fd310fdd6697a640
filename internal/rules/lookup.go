package rules

import (
	"errors"
	"fmt"
	"regexp"
)

// Bucket matches the names that a NATS KV bucket can have.
var Bucket = regexp.MustCompile(`^[A-Za-z0-9_-]{1,252}$`)

// BucketAdvice tells a user what Bucket matches.
const BucketAdvice = "use letters, digits, _ and -"

// CheckLookedUpLimit reports why a limit with the given key cannot take its rule from entries.
// lookupKey is the template of their keys, and is empty if the route has no lookup.
func CheckLookedUpLimit(key, lookupKey string) error {
	switch {
	case lookupKey == "":
		return errors.New("the limit has {lookup.…}, and the route has no lookup")
	case lookupKey == "{key}":
		return fmt.Errorf("a limit with {lookup.…} must have the lookup's key, and the route's lines have several keys: give the lookup key = %q", key)
	case key != lookupKey:
		return fmt.Errorf("a limit with {lookup.…} must have the lookup's key, so that each budget has one entry: write key = %q", lookupKey)
	}
	return nil
}

// OneBucket is the fault of a shared limit with {lookup.…} whose routes have different buckets.
func OneBucket(limit string) string {
	return fmt.Sprintf("shared limit %q has {lookup.…}, so all of its routes must have the same lookup bucket", limit)
}
