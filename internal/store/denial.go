package store

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	"github.com/nats-io/nats.go"
)

var violation = regexp.MustCompile(`(Publish|Subscription) to "([^"]*)"`)

// ExplainDenial says what to grant, for an error that is nats.ErrPermissionViolation.
func ExplainDenial(nc *nats.Conn, err error) error {
	match := violation.FindStringSubmatch(err.Error())
	if match == nil {
		return err
	}
	verb, subject := "publish", match[2]
	// These differ for each message or request, so only a wildcard can grant them.
	for _, prefix := range []string{"$JS.ACK", "$JS.FC", cmp.Or(nc.Opts.InboxPrefix, "_INBOX")} {
		if strings.HasPrefix(subject, prefix+".") {
			subject = prefix + ".>"
		}
	}
	if match[1] == "Subscription" {
		verb = "subscribe"
	}
	return denial(fmt.Sprintf("NATS does not let this user %s to %q: add that subject to the user's %s permissions", verb, subject, verb))
}

type denial string

func (d denial) Error() string { return string(d) }
func (denial) Unwrap() error   { return nats.ErrPermissionViolation }
