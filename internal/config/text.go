package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/shaper/shaper/internal/rules"
	"github.com/shaper/shaper/internal/template"
)

// forms are the shapes that text can be held to.
var forms = map[string]struct {
	shape *regexp.Regexp
	rule  string
}{
	"name":    {rules.Name, rules.NameAdvice},
	"bucket":  {rules.Bucket, rules.BucketAdvice},
	"token":   {regexp.MustCompile(`^[^\pZ\pC.*>/\\]+$`), "it cannot have a space, dot, slash or wildcard"},
	"subject": {regexp.MustCompile(`^[^\pZ\pC.*>]+(\.[^\pZ\pC.*>]+)*$`), "it cannot have a space, a wildcard or an empty token"},
	"filter": {
		regexp.MustCompile(`^((\*|[^\pZ\pC.*>]+)\.)*(\*|>|[^\pZ\pC.*>]+)$`),
		"a subject has no space or empty token, * stands for one whole token, and > for all that follow",
	},
	"host":   {regexp.MustCompile(`^[A-Za-z0-9_.-]+(:[0-9]+)?$`), "give a name alone, such as shaper.example.com"},
	"header": {regexp.MustCompile("^[A-Za-z0-9!#$%&'*+.^_`|~-]+$"), "a header's name cannot have a space, a colon or the like"},
}

// maxToken is not in the pattern, where a counted repeat of Unicode classes would slow every start.
const maxToken = 255

func checkForm(form, text string) error {
	if form == "token" && len(text) > maxToken {
		return fmt.Errorf("%.80q is not valid: it may have at most %d bytes", text, maxToken)
	}
	if f, ok := forms[form]; ok && !f.shape.MatchString(text) {
		return fmt.Errorf("%.80q is not valid: %s", text, f.rule)
	}
	return nil
}

// text is a string. Every other value that is written as a string embeds it.
type text struct {
	position
	// v is the value, with each ${…} replaced.
	v string
	// shown is v with each ${…} as its name.
	shown string
	// lookedUp says that v has {lookup.…}, although its key takes no other placeholder.
	lookedUp bool
}

func (t *text) read(d *decoder, n *node, k keySpec) error {
	if err := t.expand(d, n, k, false); err != nil || t.v == "" {
		return err
	}
	if err := t.readLookups(d, k); err != nil {
		return err
	}
	if k.credential && t.usable() && !t.lookedUp {
		d.externals.secrets = append(d.externals.secrets, t.v)
	}
	return checkForm(k.form, t.v)
}

// expand reads a string with its ${…} replaced. One that comes out empty counts as left out.
func (t *text) expand(d *decoder, n *node, k keySpec, isTemplate bool) error {
	switch {
	case n.kind == unstable.Table || n.kind == unstable.Array:
		return fmt.Errorf("must be text, not %s", n.typeName())
	case n.kind != unstable.String:
		return fmt.Errorf("must be text, not %s: put it in quotes", n.typeName())
	case n.verbatim:
		t.v, t.shown = n.text, n.text
		if k.secret {
			t.shown = "${" + n.env + "}"
		}
		return nil
	}
	d.warnOfLookalikes(t, n.text, k, isTemplate)
	quote := func(value string) string { return value }
	if isTemplate {
		quote = template.Quote
	}
	e, err := d.externals.expand(n.text, k, quote)
	t.v, t.shown = e.text, e.shown
	switch {
	case err != nil:
		return err
	case !e.complete:
		t.state = unknown
	case e.empty != "" && (t.v != "" || k.emptiable):
		d.report.warn(t, "%s is empty", e.empty)
	case t.v != "" || k.emptiable:
	case k.required && t.shown != "":
		return fmt.Errorf("%s is empty", t.shown)
	case k.required:
		return errors.New("cannot be empty")
	default:
		t.state = absent
	}
	return nil
}

// enum is one of a fixed list, in any letter case and with - for _.
type enum struct{ text }

func (w *enum) read(d *decoder, n *node, k keySpec) error {
	if n.kind != unstable.String {
		return fmt.Errorf("must be %s, not %s", either(k.words), n.typeName())
	}
	k.required = true
	if err := w.text.read(d, n, k); err != nil {
		return err
	}
	found, ok := findWord(w.v, k)
	if !ok {
		return fmt.Errorf("%.80q is not %s%s", w.v, either(k.words), didYouMean(w.v, k.words))
	}
	w.v = found
	return nil
}

// findWord returns the one of k's words that text spells.
func findWord(text string, k keySpec) (string, bool) {
	text = fold(strings.TrimSpace(text))
	i := slices.IndexFunc(k.words, func(w string) bool { return fold(w) == text })
	if i < 0 {
		return "", false
	}
	return k.words[i], true
}

// path is a place on disk, made absolute, or one of its key's words.
type path struct{ text }

func (p *path) read(d *decoder, n *node, k keySpec) (err error) {
	if err = p.text.read(d, n, k); err != nil || p.v == "" || slices.Contains(k.words, p.v) {
		return err
	}
	if n.env != "" && !strings.HasPrefix(p.v, "~/") { // A variable knows nothing of the file's folder.
		p.v, err = filepath.Abs(p.v)
	}
	p.v = d.externals.resolve(p.v)
	return err
}

// namedFile is the path of a file that must be readable, with its content.
type namedFile struct {
	path
	data []byte
}

var keyMaterial = regexp.MustCompile(`-----BEGIN|\n|[/\\]S[UAO][A-Z2-7]{56}$`)

func (c *namedFile) read(d *decoder, n *node, k keySpec) (err error) {
	if err = c.path.read(d, n, k); err != nil || !c.usable() {
		return err
	}
	if keyMaterial.MatchString(c.v) {
		return errors.New("must be the path of a file, not its content")
	}
	c.data, err = d.externals.readFile(c.v)
	if err != nil && d.externals.skip(k, c.shown) {
		c.state = unknown
	}
	return err
}

// address is a host and port to listen on.
type address struct{ text }

func (a *address) read(d *decoder, n *node, k keySpec) error {
	if n.kind == unstable.Integer {
		return fmt.Errorf(`must be a host and port, such as "127.0.0.1:%s"`, n.text)
	}
	k.required = true
	if err := a.text.read(d, n, k); err != nil {
		return err
	}
	host, port, err := net.SplitHostPort(a.v)
	if _, notPort := strconv.ParseUint(port, 10, 16); cmp.Or(err, notPort) != nil || strings.ContainsAny(host, " /") {
		return fmt.Errorf("%.80q is not a host and port such as %q", a.v, cmp.Or(k.fallback, "127.0.0.1:8481"))
	}
	return nil
}

// loopback reports whether only this machine can connect.
func (a *address) loopback() bool {
	host, _, _ := net.SplitHostPort(a.v)
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
}

// serverURL lists NATS servers, with commas between them.
type serverURL struct{ text }

func (s *serverURL) read(d *decoder, n *node, k keySpec) error {
	if n.kind == unstable.Array {
		return errors.New(`must be text, not a list: write "nats://a:4222,nats://b:4222"`)
	}
	if err := s.text.read(d, n, k); err != nil || s.v == "" {
		return err
	}
	for server := range strings.FieldsFuncSeq(s.v, func(r rune) bool { return r == ',' || r == ' ' }) {
		if !strings.Contains(server, "://") {
			server = "nats://" + server
		}
		u, err := url.Parse(server)
		if err != nil || u.Hostname() == "" || !slices.Contains([]string{"nats", "tls", "ws", "wss"}, u.Scheme) {
			return errors.New("must be like nats://host:4222, or start with tls://, ws:// or wss://; in a password, write / ? # % and , as %2F %3F %23 %25 and %2C")
		}
		if password, ok := u.User.Password(); ok {
			d.externals.secrets = append(d.externals.secrets, password)
		} else if u.User != nil {
			d.externals.secrets = append(d.externals.secrets, u.User.Username()) // a token
		}
	}
	return nil
}
