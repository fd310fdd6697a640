package config

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/shaper/shaper/algorithms"
	"github.com/shaper/shaper/internal/budget"
	"github.com/shaper/shaper/internal/lookup"
	"github.com/shaper/shaper/internal/rules"
	"github.com/shaper/shaper/internal/schedule"
	"github.com/shaper/shaper/internal/template"
	"github.com/shaper/shaper/shaper"
	"github.com/shaper/shaper/sinks"
)

var (
	errLookupNotHere = errors.New("{lookup.…} is read when a call starts, so it can stand only in a sink, in timezone, and in a limit's rate, burst or capacity")
	errFilePerKey    = errors.New("${file:…} is read once, when the file is loaded, so its path cannot have a placeholder: " +
		"keep each tenant's value in a bucket, and write {lookup.token} (see docs/lookups.md)")

	placeholderStart = regexp.MustCompile(`\{(subject|header|json|key|lookup)\b`)
)

// noteLookup records a template that has {lookup.…}, or refuses it where none can stand.
func (d *decoder) noteLookup(at field, parsed *template.Template, k keySpec) error {
	switch {
	case !parsed.UsesLookup():
	case k.lookup || strings.HasPrefix(k.path, "route.sink.") || k.path == "route.timezone":
		d.lookups = append(d.lookups, at)
	default:
		return errLookupNotHere
	}
	return nil
}

// readLookups checks the {lookup.…} in text that is otherwise no template, such as a credential.
func (t *text) readLookups(d *decoder, k keySpec) error {
	if !k.lookup || !strings.Contains(t.v, "{lookup") {
		return nil
	}
	parsed, err := template.ParseLookups(t.v, template.Text)
	if err != nil {
		return err
	}
	t.lookedUp = parsed.UsesLookup()
	return d.noteLookup(t, parsed, k)
}

// network is a range of IP addresses, or a single address.
type network struct {
	text
	prefix netip.Prefix
}

func (w *network) read(d *decoder, n *node, k keySpec) (err error) {
	if err = w.text.read(d, n, k); err != nil || !w.usable() {
		return err
	}
	written := strings.TrimSpace(w.v)
	if address, err := netip.ParseAddr(written); err == nil {
		written = fmt.Sprint(address, "/", address.BitLen())
	}
	w.prefix, err = netip.ParsePrefix(written)
	if err != nil || w.prefix.Addr().Is4In6() {
		return fmt.Errorf(`%.80q is not a network such as "10.20.0.0/16" or "fd00::/8"`, w.v)
	}
	w.prefix = w.prefix.Masked()
	return nil
}

func (b *sinkBuilder) allowNetworks(t *sinkTable) (prefixes []netip.Prefix) {
	for _, allowed := range t.AllowNetworks.items {
		prefixes = append(prefixes, allowed.prefix)
	}
	if len(prefixes) > 0 && t.URL.usable() && !t.URL.parsed.LooksUpHost() && !t.OAuth2.TokenURL.lookedUp {
		b.report.warn(&t.AllowNetworks, "has no effect, since it applies only to a host that {lookup.…} gives")
	}
	return prefixes
}

func (b *sinkBuilder) sign(t *signTable) *sinks.Sign {
	if !t.written() {
		return nil
	}
	sign := &sinks.Sign{Scheme: sinks.Scheme(t.Scheme.v), Secret: t.Secret.v, Header: t.Header.v, Prefix: t.Prefix.v, Encoding: t.Encoding.v}
	if t.Secret.usable() && t.Scheme.usable() {
		alone := sinks.HTTP{URL: "http://localhost", Sign: &sinks.Sign{Scheme: sign.Scheme, Secret: sign.Secret}}
		if err := alone.Validate(); err != nil {
			b.report.fail(&t.Secret, "%s", strings.TrimPrefix(err.Error(), "sign: "))
		}
	}
	return sign
}

// limitLookup gives a limit the templates of its looked-up parts, and their defaults.
func (b *builder) limitLookup(t *limitTable, limit *shaper.Limit) {
	parts := map[string]*text{"rate": &t.Rate.text, "burst": &t.Burst.text, "capacity": &t.Capacity.text}
	written := func(name string) string {
		return when(parts[name].lookedUp && parts[name].usable(), "%s", parts[name].v)
	}
	limit.Lookup = shaper.LimitLookup{Rate: written("rate"), Burst: written("burst"), Capacity: written("capacity")}
	parsed, err := lookup.ParseLimit(limit.Lookup.Rate, limit.Lookup.Burst, limit.Lookup.Capacity)
	if fault, ok := errors.AsType[*algorithms.FieldError](err); ok {
		b.report.fail(parts[fault.Field], "%s", fault.Cause)
	} else if parsed != nil {
		limit.Config = parsed.Base(limit.Config)
	}
}

// lookup checks a route's lookup against all that uses it. route has its limits already.
func (b *builder) lookup(t *routeTable, route shaper.Route) shaper.Lookup {
	uses := slices.Clone(t.lookups)
	for _, l := range t.shared {
		uses = append(uses, l.lookups...)
	}
	if !t.Lookup.written() {
		if len(uses) > 0 {
			b.report.lacks(t, "lookup", `%s on line %d has {lookup.…}, so [[route]] needs a lookup, as in lookup = { bucket = "tenants" }`, uses[0].at().name, uses[0].at().line)
		}
		return shaper.Lookup{}
	}
	if len(uses) == 0 {
		b.report.warn(&t.Lookup, "nothing has {lookup.…}, so all that it does is hold the lines that have no entry")
	}
	if t.Lookup.Bucket.usable() && len(b.report.problems) == 0 {
		b.checkLookupKey(t, route)
	}
	return shaper.Lookup{Bucket: t.Lookup.Bucket.v, Key: t.Lookup.Key.v}
}

func (b *builder) checkLookupKey(t *routeTable, route shaper.Route) {
	var limits []budget.Limit
	for _, l := range route.Limits {
		limits = append(limits, budget.Limit{Key: l.Key})
	}
	shape := schedule.Shape{Key: route.Key, Ordered: route.Ordered, Priority: route.Priority, Timezone: route.Timezone, Bucket: t.Lookup.Bucket.v, LookupKey: t.Lookup.Key.v}
	lines, err := schedule.NewClassifier(shape, limits)
	if err != nil {
		b.report.fail(&t.Lookup, "%s", strings.TrimPrefix(err.Error(), "lookup: "))
		return
	}
	for _, l := range t.limits() {
		if len(l.lookups) == 0 {
			continue
		}
		if err := rules.CheckLookedUpLimit(l.Key.v, lines.LookupKey()); err != nil {
			b.report.fail(l.lookups[0], "%v", err)
		}
		l.bucket = cmp.Or(l.bucket, shape.Bucket)
		if l.bucket != shape.Bucket {
			b.report.fail(&t.Lookup.Bucket, "%s", rules.OneBucket(l.Name.v))
		}
	}
}

func (t *lookupTable) summary() string {
	return when(t.written(), "the entry of %s in bucket %s; a line with none waits", cmp.Or(t.Key.String(), "each line's key"), &t.Bucket)
}
