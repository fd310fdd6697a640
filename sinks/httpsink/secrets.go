package httpsink

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"net/url"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// secrets holds text that must not be passed on, in each spelling that an API may echo it in. The
// longest is first, so that a secret which contains another is blanked whole.
type secrets [][]byte

// allSecrets returns Secrets together with the credentials. inURL is nil, or the URL's own.
func (s Sink) allSecrets(inURL *BasicAuth) []string {
	all := slices.Clone(s.Secrets)
	for _, auth := range []*BasicAuth{s.BasicAuth, inURL} {
		if auth != nil {
			all = append(all, auth.Password, auth.encoded())
		}
	}
	if o := s.OAuth2; o != nil {
		all = append(all, grant{id: o.ClientID, secret: o.ClientSecret}.secrets()...)
	}
	if s.Sign != nil {
		all = append(all, s.Sign.Secret)
	}
	return all
}

func newSecrets(texts ...string) (s secrets) {
	var forms []string
	for _, text := range texts {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		quoted := gjson.AppendJSONString(nil, text)
		inJSON := string(quoted[1 : len(quoted)-1])
		forms = append(forms, text, url.QueryEscape(text), url.PathEscape(text), inJSON, strings.ReplaceAll(inJSON, "/", `\/`))
		if len(text) >= minBodySecret {
			forms = append(forms, base64.RawStdEncoding.EncodeToString([]byte(text)))
		}
		for _, part := range partsOf(text) {
			if len(part) >= minBodySecret {
				forms = append(forms, part, url.QueryEscape(part), strings.ReplaceAll(part, "/", `\/`))
			}
		}
	}
	slices.SortFunc(forms, func(a, b string) int { return cmp.Or(len(b)-len(a), strings.Compare(a, b)) })
	for _, form := range slices.Compact(forms) {
		s = append(s, []byte(form))
	}
	return s
}

// partsOf returns the parts of a secret that an API may quote alone: the token of a header, or the path of a
// URL and each value of its query.
func partsOf(secret string) []string {
	_, credential, _ := strings.Cut(secret, " ")
	parts := []string{credential}
	if u, err := url.Parse(secret); err == nil && u.Host != "" {
		parts = append(parts, u.RequestURI(), u.EscapedPath(), u.Path)
		for _, values := range u.Query() {
			parts = append(parts, values...)
		}
	}
	return parts
}

// blank returns text without the secrets of at least the given length.
func (s secrets) blank(text []byte, shortest int) []byte {
	for _, secret := range s {
		if len(secret) >= shortest && bytes.Contains(text, secret) {
			text = bytes.ReplaceAll(text, secret, []byte("***"))
		}
	}
	return text
}
