package template

import (
	"bytes"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
)

// privateDomains are the top-level names under which strangers cannot register a host.
var privateDomains = []string{"localhost", "local", "internal", "test", "example", "invalid"}

// placeInURL checks a URL and finds the place of each placeholder in it.
func (t *Template) placeInURL() error {
	at := inHost
	switch {
	case len(t.parts) > 0 && t.parts[0].looksUp():
		if err := t.placeWholeURL(); err != nil {
			return err
		}
		at = inPath
	case len(t.parts) > 0 && t.parts[0].field != nil:
		return fmt.Errorf("a URL must start with http:// or https://, since only a lookup can give a whole URL, never a message: "+
			"in place of %s, keep each URL in a bucket and write {lookup.url} (see docs/lookups.md)", t.parts[0].field)
	case len(t.parts) == 0 || !hasScheme(t.parts[0].literal):
		return errors.New("a URL must start with http:// or https://")
	}
	u, err := url.Parse(t.outline("x"))
	if err != nil || u.Hostname() == "" {
		// The parser's own error quotes the URL.
		return errors.New("it is not a valid URL: check the host, the port and any % signs; a placeholder cannot give the port")
	}
	for i := range t.parts {
		p := &t.parts[i]
		text := p.literal
		if i == 0 && p.field != nil {
			continue
		} else if i == 0 {
			_, text, _ = strings.Cut(text, "://")
		}
		switch {
		case strings.ContainsAny(text, "?#"):
			at = inQuery
		case at == inHost && strings.Contains(text, "/"):
			at = inPath
		}
		p.place = at
		if at == inQuery { // net/http escapes a space in a path, and sends one in a query as it is.
			p.literal = strings.ReplaceAll(p.literal, " ", "%20")
		}
	}
	return t.placeInHost()
}

// placeWholeURL places a {lookup.…} that starts a URL. What follows it must not be able to change the host.
func (t *Template) placeWholeURL() error {
	switch first := &t.parts[0]; {
	case len(t.parts) == 1 || strings.HasPrefix(t.parts[1].literal, "?"):
		first.place = asURL
	case strings.HasPrefix(t.parts[1].literal, "/"):
		first.place = asBaseURL
	default:
		return fmt.Errorf("%s gives a whole URL, so only a / or a ? can follow it", first.field)
	}
	return nil
}

// placeInHost checks the placeholders in a URL's host.
func (t *Template) placeInHost() error {
	if t.FixedHost() || t.parts[0].field != nil {
		return nil
	}
	const mark = "\x00"
	authorityOf := func(text string) string {
		return strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune("/?#", r) })[1]
	}
	authority := authorityOf(t.outline(mark))
	if strings.LastIndex(authority, "@") > strings.Index(authority, mark) {
		return errors.New("a placeholder cannot give a URL's user or password: set an Authorization header instead")
	}
	// To a message, a domain that an entry gives is as fixed as one in the file.
	fixed := Template{parts: slices.Clone(t.parts)}
	for i, p := range t.parts {
		if p.looksUp() && p.place == inHost {
			fixed.parts[i], t.parts[i].place = part{literal: "x.example"}, inDomain
			if authority == mark {
				t.parts[i].place = asHost
			}
		}
	}
	if fixed.FixedHost() {
		return nil
	}
	authority = authorityOf(fixed.outline(mark))
	host, _, _ := strings.Cut(authority[strings.LastIndex(authority, mark):], ":")
	domain := strings.Split(strings.ToLower(strings.TrimSuffix(host, ".")), ".")[1:]
	named := len(domain) > 1 && strings.Trim(domain[len(domain)-1], "0123456789") != ""
	if named || len(domain) == 1 && slices.Contains(privateDomains, domain[0]) {
		return nil
	}
	return fmt.Errorf("%s would let a message choose the host: put it under a fixed domain, as in https://{key}.example.com", t.names(inHost))
}

func hasScheme(text string) bool {
	scheme, _, ok := strings.Cut(text, "://")
	return ok && (strings.EqualFold(scheme, "http") || strings.EqualFold(scheme, "https"))
}

// FixedHost reports whether a URL's host is the same for every message.
func (t *Template) FixedHost() bool {
	return !slices.ContainsFunc(t.parts, func(p part) bool { return p.field != nil && p.place.givesHost() })
}

// MessageGivesHost reports whether a message gives a part of a URL's host.
func (t *Template) MessageGivesHost() bool {
	return slices.ContainsFunc(t.parts, func(p part) bool { return p.field != nil && p.place == inHost })
}

func notInLabel(r rune) bool {
	return r != '-' && (r < '0' || r > '9') && (r < 'a' || r > 'z') && (r < 'A' || r > 'Z')
}

// maxURL bounds a URL that has placeholders. Few servers take a tenth of it.
const maxURL = 64 << 10

// checkRenderedURL refuses what values can do only together with the text around them.
func (t *Template) checkRenderedURL(text []byte) error {
	if len(text) > maxURL {
		return fmt.Errorf("the URL would be longer than %d bytes", maxURL)
	}
	if i := bytes.IndexAny(text, "?#"); i >= 0 {
		text = text[:i]
	}
	_, text, _ = bytes.Cut(text, []byte("://"))
	host, path, _ := bytes.Cut(text, []byte("/"))
	if t.MessageGivesHost() {
		host, _, _ = bytes.Cut(host[bytes.LastIndexByte(host, '@')+1:], []byte(":"))
		for len(host) > 0 {
			var label []byte
			label, host, _ = bytes.Cut(host, []byte("."))
			if len(label) > 63 || bytes.HasPrefix(label, []byte("-")) || bytes.HasSuffix(label, []byte("-")) {
				return fmt.Errorf("the value of %s is not one DNS label: it is too long, or has a - at one end", t.names(inHost))
			}
		}
	}
	if dotSegments(path) > 0 {
		// Those that the template has on its own are the user's choice.
		own, _, _ := strings.Cut(t.outline("x"), "?")
		if dotSegments(path) > dotSegments([]byte(own)) {
			return fmt.Errorf("the value of %s would become . or .. in the URL's path", t.names(inPath))
		}
	}
	return nil
}

func dotSegments(path []byte) (n int) {
	for len(path) > 0 { // bytes.SplitSeq would move each caller's buffer to the heap.
		var segment []byte
		segment, path, _ = bytes.Cut(path, []byte("/"))
		if string(segment) == "." || string(segment) == ".." {
			n++
		}
	}
	return n
}

// URL returns a URL template's text, parsed, with an x for each placeholder.
func (t *Template) URL() *url.URL {
	u, _ := url.Parse(t.outline("x")) // Parse has checked it.
	return u
}
