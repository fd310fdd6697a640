package deadletter

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/natsmsg"
	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/message"
)

// Letter is a message that could not be delivered, and why.
type Letter struct {
	Message        *message.Message
	Route, RouteID string
	Reason         message.Reason
	Detail         string
	// KeepID says that a call for the message may have acted, so a replay must keep its idempotency key.
	// A replay also keeps the key of every letter whose Reason is not "rejected".
	KeepID bool
}

const (
	reasonHeader    = "Shaper-Reason"
	detailHeader    = "Shaper-Detail"
	routeHeader     = "Shaper-Route"
	routeIDHeader   = "Shaper-Route-Id"
	subjectHeader   = "Shaper-Subject"
	keyHeader       = "Shaper-Key"
	publishedHeader = "Shaper-Published"
	attemptsHeader  = "Shaper-Attempts"
	idHeader        = "Shaper-Id"
	// keepIDHeader holds Letter.KeepID. Letters of format 1 lack it.
	keepIDHeader = "Shaper-Keep-Id"
	// digestHeader holds the SHA-256 of a key that was cut short, so that the key can still be matched.
	digestHeader = "Shaper-Key-Sha256"
	// restHeader lists the parts that hold what did not fit: the subject, the message's own headers
	// and the end of the body.
	restHeader = "Shaper-Rest"
)

var ownHeaders = []string{
	reasonHeader, detailHeader, routeHeader, routeIDHeader, subjectHeader, keyHeader, publishedHeader,
	attemptsHeader, idHeader, keepIDHeader, digestHeader, restHeader,
}

const (
	// longestText is the most bytes of a key or a detail in a header, once escaped.
	longestText = 1024
	// mostHeaderBytes is a little under what a stream takes.
	mostHeaderBytes = 60 << 10
)

// encode returns the letter as a message of at most room bytes. If that is not all of it, it also
// returns the rest, and leaves room for restHeader.
func (l Letter) encode(room int) (msg *nats.Msg, rest []byte) {
	m, longest := l.Message, min(longestText, room/16)
	header := l.header(natsmsg.Header(m, ownHeaders...), natsmsg.Escape(m.Subject), longest)
	size := natsmsg.Size(header, nil)
	if size <= mostHeaderBytes && size+len(m.Body) <= room {
		return &nats.Msg{Header: header, Data: m.Body}, nil
	}
	if size > min(mostHeaderBytes, room/2) {
		subject, _ := escape(m.Subject, longest)
		header = l.header(nats.Header{}, subject, longest)
	}
	// A part holds 512 KiB or nearly all of room, and takes under 20 bytes to list.
	listing := 80 + m.Size()/(256<<10)*20
	head := min(max(room-natsmsg.Size(header, nil)-listing, 0), len(m.Body))
	rest = store.AppendMessage([]byte{version}, &message.Message{
		Subject: m.Subject, Header: m.Header, Body: m.Body[head:], Published: m.Published,
	})
	return &nats.Msg{Header: header, Data: m.Body[:head]}, rest
}

// header adds what describes the letter to the message's own headers.
func (l Letter) header(header nats.Header, subject string, longest int) nats.Header {
	m := l.Message
	values := make([]string, 0, len(ownHeaders)) // one allocation for all
	set := func(name, value string) {
		values = append(values, value)
		header[name] = slices.Clip(values[len(values)-1:])
	}
	key, whole := escape(m.Key, longest)
	set(keyHeader, key)
	if !whole {
		set(digestHeader, digest(m.Key))
	}
	detail, _ := escape(l.Detail, longest)
	set(detailHeader, detail)
	set(reasonHeader, string(l.Reason))
	set(routeHeader, l.Route)
	set(routeIDHeader, l.RouteID)
	set(subjectHeader, subject)
	set(publishedHeader, m.Published.UTC().Format(time.RFC3339Nano))
	set(attemptsHeader, strconv.Itoa(m.Attempts))
	set(idHeader, m.ID())
	set(keepIDHeader, strconv.FormatBool(l.KeepID))
	set(jetstream.MsgIDHeader, m.Instance())
	return header
}

// escape makes text a header value of about longest bytes at most, and says whether it is whole.
func escape(text string, longest int) (value string, whole bool) {
	if len(text) <= longest {
		if value := natsmsg.Escape(text); len(value) <= longest {
			return value, true
		}
	}
	for cut := min(len(text), longest); ; cut /= 2 {
		if value := natsmsg.Escape(text[:cut] + "…"); len(value) <= longest+len("…") {
			return value, false
		}
	}
}

func digest(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hex.EncodeToString(sum[:])
}

func formatParts(parts []uint64) string { return strings.Trim(fmt.Sprint(parts), "[]") }

// Kept is a letter as it is read back. A long key or detail is cut short.
type Kept struct {
	Letter

	// Sequence is the letter's number, and Time is when it was stored.
	Sequence uint64
	Time     time.Time
	// ID is the idempotency key that the message had.
	ID string

	rest []uint64
}

// Partial reports whether the message lacks something until Complete is called.
func (k *Kept) Partial() bool { return k.rest != nil }

// decode never fails, so that a message that shaper did not write can still be seen and purged.
func decode(m *store.Stored) *Kept {
	h := m.Header
	k := &Kept{Sequence: m.Sequence, Time: m.Time, ID: h.Get(idHeader), Letter: Letter{
		Route:   cmp.Or(h.Get(routeHeader), m.Subject[strings.LastIndexByte(m.Subject, '.')+1:]),
		RouteID: h.Get(routeIDHeader),
		Reason:  message.Reason(h.Get(reasonHeader)),
		Detail:  natsmsg.Unescape(h.Get(detailHeader)),
		Message: &message.Message{
			Subject: natsmsg.Unescape(h.Get(subjectHeader)),
			Key:     natsmsg.Unescape(h.Get(keyHeader)),
			Header:  natsmsg.Restore(h, ownHeaders...),
			Body:    m.Data,
		},
	}}
	k.Message.Published, _ = time.Parse(time.RFC3339Nano, h.Get(publishedHeader))
	k.Message.Attempts, _ = strconv.Atoi(h.Get(attemptsHeader))
	k.rest = parts(m)
	keep, err := strconv.ParseBool(h.Get(keepIDHeader))
	if err != nil {
		// A letter of format 1 does not say. An attempt that it used is an earlier call that may have acted.
		keep = k.Message.Attempts > 0 || !definiteRefusal.MatchString(k.Detail)
	}
	k.KeepID = keep
	return k
}

// definiteRefusal matches the detail of an HTTP status that says that the receiver did not act. That
// is any 4xx but 408 and 409, which APIs also give while an earlier call with the key is running.
var definiteRefusal = regexp.MustCompile(`^HTTP 4(0[0-7]|[1-9]\d)\b`)

// parts returns the sequences of a letter's rest.
func parts(m *store.Stored) (sequences []uint64) {
	for field := range strings.FieldsSeq(m.Header.Get(restHeader)) {
		if sequence, err := strconv.ParseUint(field, 10, 64); err == nil && sequence > 0 {
			sequences = append(sequences, sequence)
		}
	}
	return sequences
}

// ErrRestGone means that the end of a very large letter is no longer in NATS.
var ErrRestGone = errors.New("the part of it that was stored apart is gone")

// Complete fetches what did not fit in a very large letter.
func (s *Store) Complete(ctx context.Context, k *Kept) error {
	if !k.Partial() {
		return nil
	}
	data, err := s.rests.GetParts(ctx, k.rest)
	if err != nil {
		return err
	}
	if data == nil {
		return fmt.Errorf("dead letter %d: %w", k.Sequence, ErrRestGone)
	}
	f := store.ReadFields(data, version)
	rest := f.Message()
	if f.Err() != nil {
		return fmt.Errorf("dead letter %d: %w", k.Sequence, f.Err())
	}
	m := k.Message
	m.Subject, m.Header, m.Body, k.rest = rest.Subject, rest.Header, slices.Concat(m.Body, rest.Body), nil
	return nil
}
