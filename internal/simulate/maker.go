package simulate

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/shaper/shaper/internal/jsonpath"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
)

const (
	// keyMark stands for the key in a messageMaker's subjects, headers and body.
	keyMark = "%KEY%"
	// defaultValue is the value of any other placeholder. It is good as a cost, a priority and a token.
	defaultValue = "1"
	// largestBody is the most that a NATS server can be set to take.
	largestBody = 64 << 20
)

// messageMaker makes up messages that have every value which one route's templates read.
type messageMaker struct {
	subjects []string
	header   map[string]string
	body     string
	size     int // the body is padded to this

	base     *shaper.Message // has the parts that are the same for every key
	numbered []*shaper.Message
	named    map[string]*shaper.Message
}

// newMessageMakers works out from each route's templates what its messages must hold.
func newMessageMakers(routes []shaper.Route, given map[string]string) ([]*messageMaker, error) {
	var makers []*messageMaker
	unused := maps.Clone(given)
	for _, route := range routes {
		keys, others := placeholders(route)
		values := map[string]string{}
		for _, p := range others {
			if !p.HasDefault {
				values[canonicalName(p.Name)] = defaultValue
			}
		}
		for _, p := range keys {
			values[canonicalName(p.Name)] = keyMark
		}
		delete(values, "size")
		for name, value := range given {
			if name == "size" || slices.ContainsFunc(slices.Concat(keys, others), func(p template.Placeholder) bool { return canonicalName(p.Name) == canonicalName(name) }) {
				values[canonicalName(name)] = value
				delete(unused, name)
			}
		}
		subjects := subjectsOf(route)
		if _, takesCallers := route.Source.(shaper.CallerSource); takesCallers {
			subjects = []string{requestLine(values)}
		}
		m, err := newMessageMaker(subjects, values)
		if err != nil {
			return nil, err
		}
		makers = append(makers, m)
	}
	if len(unused) > 0 {
		return nil, fmt.Errorf("no template of these routes has {%s}", slices.Sorted(maps.Keys(unused))[0])
	}
	return makers, nil
}

// canonicalName gives one name to a header, whatever its letter case.
func canonicalName(name string) string {
	if strings.HasPrefix(name, "header.") {
		return strings.ToLower(name)
	}
	return name
}

// placeholders returns the placeholders in the route's keys, and those in its other templates.
func placeholders(route shaper.Route) (keys, others []template.Placeholder) {
	// The file has been checked, and Simulate checks it again.
	of := func(t *template.Template, err error) []template.Placeholder {
		if err != nil {
			return nil
		}
		return t.Placeholders()
	}
	in := func(text string) []template.Placeholder { return of(template.Parse(text, template.Text)) }
	keys = slices.Concat(in(route.Key), in(route.Lookup.Key), in(route.Collapse.Key))
	others = slices.Concat(in(route.Priority), in(route.NotBefore), in(route.Timezone))
	for _, l := range route.Limits {
		keys, others = append(keys, in(l.Key)...), append(others, in(l.Cost)...)
	}
	switch sink := route.Sink.(type) {
	case sinks.NATS:
		others = append(others, in(sink.Subject)...)
	case sinks.JetStream:
		others = append(others, in(sink.Subject)...)
	case sinks.HTTP:
		others = slices.Concat(others, in(sink.URL), in(sink.Body), of(template.ParseForm(sink.Form)),
			of(template.ParseJSON(sink.JSON)), of(template.ParseJSON(sink.JSONDefaults)))
		for _, value := range sink.Headers {
			others = append(others, in(value)...)
		}
	}
	return keys, others
}

func newMessageMaker(subjects []string, values map[string]string) (*messageMaker, error) {
	m := &messageMaker{header: map[string]string{}, named: map[string]*shaper.Message{}}
	body := Object{}
	// Sorted, so that a field inside another comes after it, and wins.
	for _, name := range slices.Sorted(maps.Keys(values)) {
		switch {
		case strings.HasPrefix(name, "header."):
			m.header[strings.TrimPrefix(name, "header.")] = values[name]
		case strings.HasPrefix(name, "json"):
			path, err := jsonpath.Parse(strings.TrimPrefix(name, "json"))
			if err != nil {
				return nil, err
			}
			body.Set(path.Names, values[name])
		case name == "size":
			var err error
			m.size, err = strconv.Atoi(values[name])
			if err != nil || m.size < 0 || m.size > largestBody {
				return nil, fmt.Errorf("size must be a number of bytes, up to %d", largestBody)
			}
		}
	}
	text, err := json.Marshal(body)
	m.body = string(text)
	for _, pattern := range subjects {
		m.subjects = append(m.subjects, fillSubject(pattern, values))
	}
	m.base = m.build("", 0)
	return m, err
}

// Object is a JSON object under construction.
type Object map[string]any

// Set puts a value at a path, and makes the objects that lead to it.
func (o Object) Set(path []string, value string) {
	name := path[0]
	switch {
	case len(path) > 1:
		inner, ok := o[name].(Object)
		if !ok {
			inner = Object{}
			o[name] = inner
		}
		inner.Set(path[1:], value)
	case json.Valid([]byte(value)):
		o[name] = json.RawMessage(value)
	default:
		o[name] = value
	}
}

// fillSubject returns a subject that matches pattern, with every token that values names.
func fillSubject(pattern string, values map[string]string) string {
	tokens := strings.Split(pattern, ".")
	filled := map[int]string{}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if name == "subject" {
			name, values = "subject.1+", maps.Clone(values)
			values[name] = values["subject"]
		}
		place, ok := strings.CutPrefix(name, "subject.")
		if !ok {
			continue
		}
		place, onward := strings.CutSuffix(place, "+")
		n, _ := strconv.Atoi(place)
		for len(tokens) < n && tokens[len(tokens)-1] == ">" {
			tokens = append(tokens, ">")
		}
		for onward && n < len(tokens) && !isWildcard(tokens[n-1]) {
			n++
		}
		if filled[n] == "" || filled[n] == defaultValue {
			filled[n] = values[name]
		}
	}
	for i, token := range tokens {
		if isWildcard(token) {
			tokens[i] = cmp.Or(filled[i+1], defaultValue)
		}
	}
	return strings.Join(tokens, ".")
}

// requestLine returns the subject of a waiting caller, with its method and every segment that values names.
func requestLine(values map[string]string) string {
	segments := []string{defaultValue}
	for _, name := range slices.Sorted(maps.Keys(values)) {
		place, ok := strings.CutPrefix(name, "path.")
		if !ok && name != "path" {
			continue
		}
		n, _ := strconv.Atoi(strings.TrimSuffix(place, "+"))
		n = max(n, 1)
		for len(segments) < n {
			segments = append(segments, defaultValue)
		}
		if segments[n-1] == defaultValue {
			segments[n-1] = values[name]
		}
	}
	return cmp.Or(values["method"], "POST") + " /" + strings.Join(segments, "/")
}

func isWildcard(token string) bool { return token == "*" || token == ">" }

// message returns the message for a named key or, if key is empty, for the numbered key of this turn. The
// first use of each turn must come in order. A key gets the same *Message each time.
func (m *messageMaker) message(key string, turn int) *shaper.Message {
	if key != "" {
		if m.named[key] == nil {
			m.named[key] = m.build(key, 0)
		}
		return m.named[key]
	}
	if turn == len(m.numbered) {
		m.numbered = append(m.numbered, m.build("key"+strconv.Itoa(turn+1), turn))
	}
	return m.numbered[turn]
}

// build makes a key's message. Successive keys get successive subjects of the route, since the key may be the subject.
func (m *messageMaker) build(key string, turn int) *shaper.Message {
	out := new(shaper.Message)
	if m.base != nil {
		*out = *m.base
	}
	out.Subject = strings.ReplaceAll(m.subjects[turn%len(m.subjects)], keyMark, key)
	if m.base == nil || strings.Contains(m.body, keyMark) {
		body := strings.ReplaceAll(m.body, keyMark, key)
		out.Body = []byte(body + strings.Repeat(" ", max(m.size-len(body), 0)))
	}
	if len(m.header) > 0 {
		out.Header = map[string][]string{}
		for name, value := range m.header {
			out.Header[name] = []string{strings.ReplaceAll(value, keyMark, key)}
		}
	}
	return out
}
