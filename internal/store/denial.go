package store

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/nats-io/nats.go"
)

// Denial is the server's refusal of a subject. The server never answers a request that it forbids:
// it only sends the connection an error. Denial wraps [nats.ErrPermissionViolation], and its text
// says what to grant.
type Denial struct {
	// Subject is the subject that was refused.
	Subject string
	// Subscribing says that a subscription was refused, and not a publish.
	Subscribing bool

	inboxPrefix string
}

var violation = regexp.MustCompile(`(Publish|Subscription) to ("(?:[^"\\]|\\.)*")`)

// ParseDenial returns the denial that an error of the connection reports, or nil.
func ParseDenial(nc *nats.Conn, err error) *Denial {
	if !errors.Is(err, nats.ErrPermissionViolation) {
		return nil
	}
	match := violation.FindStringSubmatch(err.Error())
	if match == nil {
		return nil
	}
	subject, _ := strconv.Unquote(match[2]) // The server quotes as Go does.
	return &Denial{Subject: subject, Subscribing: match[1] == "Subscription", inboxPrefix: cmp.Or(nc.Opts.InboxPrefix, "_INBOX")}
}

// LastDenial returns the connection's last error if that was a denial, and otherwise nil.
func LastDenial(nc *nats.Conn) *Denial { return ParseDenial(nc, nc.LastError()) }

// ExplainDenial returns the Denial that err reports, or else err itself.
func ExplainDenial(nc *nats.Conn, err error) error {
	if denial := ParseDenial(nc, err); denial != nil {
		return denial
	}
	return err
}

func (d *Denial) Error() string {
	verb, subject := "publish", d.Subject
	if d.Subscribing {
		verb = "subscribe"
	}
	// These subjects differ for each message or request, so only a wildcard can grant them.
	for _, prefix := range []string{"$JS.ACK", "$JS.FC", d.inboxPrefix} {
		if strings.HasPrefix(subject, prefix+".") {
			subject = prefix + ".>"
		}
	}
	return fmt.Sprintf("NATS does not let this user %s to %q: add that subject to the user's %s permissions", verb, subject, verb)
}

func (*Denial) Unwrap() error { return nats.ErrPermissionViolation }
