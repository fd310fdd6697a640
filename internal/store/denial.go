package store

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/nats-io/nats.go"
)

// DenialError is the server's refusal of a subject. The server never answers a request that it forbids:
// it only sends the connection an error. DenialError wraps [nats.ErrPermissionViolation], and its text
// says what to grant.
type DenialError struct {
	// Subject is the subject that was refused.
	Subject string
	// Subscribing says that a subscription was refused, and not a publish.
	Subscribing bool
	// Expected says that the subject was given to MayBeDenied.
	Expected bool

	inboxPrefix string
}

var violation = regexp.MustCompile(`(Publish|Subscription) to ("(?:[^"\\]|\\.)*")`)

// optional holds what MayBeDenied was given.
var optional sync.Map

// MayBeDenied names subjects that this process can do without. One that ends in a dot stands for all that
// start with it. Whoever uses them reports their denial, so that no other request is blamed for it.
func MayBeDenied(subjects ...string) {
	for _, subject := range subjects {
		optional.Store(subject, true)
	}
}

func isOptional(subject string) bool {
	for key := range optional.Range {
		if name, _ := key.(string); name == subject || strings.HasSuffix(name, ".") && strings.HasPrefix(subject, name) {
			return true
		}
	}
	return false
}

// ParseDenial returns the denial that an error of the connection reports, or nil.
func ParseDenial(nc *nats.Conn, err error) *DenialError {
	if !errors.Is(err, nats.ErrPermissionViolation) {
		return nil
	}
	match := violation.FindStringSubmatch(err.Error())
	if match == nil {
		return nil
	}
	subject, _ := strconv.Unquote(match[2]) // The server quotes as Go does.
	return &DenialError{
		Subject: subject, Subscribing: match[1] == "Subscription", Expected: isOptional(subject),
		inboxPrefix: strings.TrimSuffix(InboxPrefix(nc), "."),
	}
}

// LastDenial returns the connection's last error if that was a denial and not Expected, and otherwise nil.
func LastDenial(nc *nats.Conn) *DenialError {
	if denial := ParseDenial(nc, nc.LastError()); denial != nil && !denial.Expected {
		return denial
	}
	return nil
}

// ExplainDenial returns the DenialError that err reports, or else err itself.
func ExplainDenial(nc *nats.Conn, err error) error {
	if denial := ParseDenial(nc, err); denial != nil {
		return denial
	}
	return err
}

func (d *DenialError) Error() string {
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

func (*DenialError) Unwrap() error { return nats.ErrPermissionViolation }
