package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// row is one line of the benchmark: traffic, a file for the worker, and what to measure.
type row struct {
	name     string
	messages int
	// minMessages is the fewest messages with which the row still does what it says. -scale keeps that many.
	minMessages int
	size        int // of a body; 256 if zero
	keys        int // messages take them in turn
	keyBy       keySource
	withIDs     bool // each message has a Nats-Msg-Id

	core   bool // the source is a core subscription, not a stream
	sink   sinkKind
	routes int
	// listen is the address of an http source, which takes the place of the others.
	listen string
	// pace is the rate of a leaky bucket that takes the place of limits.
	pace int
	// These are TOML: keys of each route, its limits (openLimit if empty), keys of its sink, and tables
	// for the whole file. KEY stands for the template of a message's key.
	route, limits, sinkKeys, tables string
	// url is the sink's URL, if that is not the receiver's own.
	url string
	// refuseEvery makes the API fail the first call for one message in so many.
	refuseEvery int
	// answerAfter is how long the API takes over each call.
	answerAfter time.Duration
	// roundTrip and bytesPerSecond put a slower link between the worker and NATS.
	roundTrip      time.Duration
	bytesPerSecond int
	embedded       bool // the worker runs its own server

	reference    bool // the reference worker, which is written by hand, runs in shaper's place
	bare         bool // the reference worker makes up its messages, and so does nothing but send
	hasReference bool // the reference worker can do the same job, so the two are compared
	// against names the row that this one is compared with, if that is not the plain path to its sink.
	against string
	// speed measures a row of the speed table, and by default drains the messages. A row that has
	// figures is measured by that function instead, and goes into the table of figures.
	speed   func(*trial) (usage, error)
	figures func(*trial) ([]figure, error)
}

// sinkKind is a sink's type, or a variety of http.
type sinkKind string

const (
	toHTTP      sinkKind = "http"
	toHTTPS     sinkKind = "https"
	toHTTP2     sinkKind = "http2"
	toNATS      sinkKind = "nats"
	toJetStream sinkKind = "jetstream"
	toFile      sinkKind = "file"
)

func (k sinkKind) sinkType() sinkKind {
	if k == toHTTPS || k == toHTTP2 {
		return toHTTP
	}
	return k
}

// keySource is the template that reads a message's key.
type keySource string

const (
	bySubject keySource = "{subject.3}"
	byHeader  keySource = "{header.Tenant}"
	byJSON    keySource = "{json.tenant}"
)

// plain returns the path without features that a row of the speed table is compared with.
func (r row) plain() row {
	name := cmp.Or(r.against, "stream/"+string(r.sink.sinkType()))
	return rows[slices.IndexFunc(rows, func(other row) bool { return other.name == name })]
}

// scaled returns the row with its messages multiplied by factor, and its defaults filled in.
func (r row) scaled(factor float64) row {
	r.messages = max(int(float64(r.messages)*factor), min(r.messages, cmp.Or(r.minMessages, 100)))
	r.keys = max(min(r.keys, r.messages), 1)
	r.size, r.routes, r.keyBy = cmp.Or(r.size, 256), cmp.Or(r.routes, 1), cmp.Or(r.keyBy, bySubject)
	return r
}

// file returns the worker's file. The target is the sink's URL, subject or path.
func (r row) file(server, admin, target string) string {
	limits := cmp.Or(r.limits, openLimit)
	if r.pace > 0 {
		limits = limit("leaky_bucket", fmt.Sprint(r.pace, "/s"), `margin = "0s"`)
	}
	source := "jetstream"
	if r.core {
		source = "core"
	}
	targetKey := map[sinkKind]string{toHTTP: "url", toNATS: "subject", toJetStream: "subject", toFile: "path"}[r.sink.sinkType()]

	var file strings.Builder
	if r.embedded {
		fmt.Fprintf(&file, "[embedded]\nlisten = %q\n", strings.TrimPrefix(server, "nats://"))
	} else {
		fmt.Fprintf(&file, "[nats]\nurl = %q\n", server)
	}
	fmt.Fprintf(&file, "[admin]\nlisten = %q\n%s\n", admin, r.tables)
	for i := range r.routes {
		fmt.Fprintf(&file, "[[route]]\nname = \"r%d\"\n%s\n", i, r.route)
		from := fmt.Sprintf("type = %q\nsubjects = [\"in.r%d.>\"]", source, i)
		if r.listen != "" {
			from = fmt.Sprintf("type = \"http\"\nlisten = %q", r.listen)
		}
		fmt.Fprintf(&file, "[route.source]\n%s\n%s", from, limits)
		fmt.Fprintf(&file, "[route.sink]\ntype = %q\n%s = %q\n%s\n", r.sink.sinkType(), targetKey, cmp.Or(r.url, target), r.sinkKeys)
	}
	return strings.ReplaceAll(file.String(), "KEY", string(r.keyBy))
}

// referenceFlags says the same as file to the reference worker.
func (r row) referenceFlags(server, admin, target, ca string) []string {
	rate, burst := openRate, openBurst
	if r.pace > 0 {
		rate, burst = r.pace, 1
	}
	flags := []string{
		"-server", server, "-admin", admin, "-sink", string(r.sink.sinkType()), "-target", target,
		fmt.Sprint("-core=", r.core), fmt.Sprint("-routes=", r.routes), fmt.Sprint("-rate=", rate), fmt.Sprint("-burst=", burst),
	}
	if r.sink != r.sink.sinkType() {
		flags = append(flags, "-ca", ca)
	}
	if r.bare {
		flags = append(flags, fmt.Sprint("-bare=", r.messages))
	}
	if r.keyBy == byHeader {
		flags = append(flags, "-key", "Tenant")
	}
	return flags
}

// idPrefix begins every body.
const idPrefix = `{"id":`

var padding = strings.Repeat("x", 1<<20)

// publisherID looks random, as a UUID does, so that history cannot store it in less room.
func publisherID(id int) string {
	const odd, otherOdd = 0x9e3779b97f4a7c15, 0xc2b2ae3d27d4eb4f
	return fmt.Sprintf("%016x%016x", uint64(id)*odd, uint64(id)*otherOdd)
}

// compose makes m the message with this id and key. It reuses m's memory, since for a core source
// it runs while the worker is measured.
func (r row) compose(m *nats.Msg, id, key int) {
	m.Data = strconv.AppendInt(append(m.Data[:0], idPrefix...), int64(id), 10)
	inSubject := 0
	switch r.keyBy {
	case bySubject:
		inSubject = key
	case byHeader:
		m.Header = nats.Header{"Tenant": {"tenant-" + strconv.Itoa(key)}}
	case byJSON:
		m.Data = fmt.Appendf(m.Data, `,"tenant":"tenant-%d"`, key)
	}
	if r.withIDs {
		m.Header = nats.Header{jetstream.MsgIDHeader: {publisherID(id)}}
	}
	m.Subject = "in.r" + strconv.Itoa(id%r.routes) + ".tenant-" + strconv.Itoa(inSubject)
	m.Data = append(m.Data, `,"pad":"`...)
	m.Data = append(append(m.Data, padding[:r.size-len(m.Data)-2]...), `"}`...)
}
