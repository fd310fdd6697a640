package logging

import (
	"cmp"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// shortestSecret keeps a value such as "1" from blanking every digit of a log.
const shortestSecret = 4

// Mask blanks secrets out of text. It is a last guard: code should keep secrets out of text anyway.
type Mask struct{ replacer *strings.Replacer }

// NewMask returns a Mask for the secrets, also as they look when quoted or in a URL.
func NewMask(secrets []string) Mask {
	var forms []string
	for _, secret := range secrets {
		if len(secret) >= shortestSecret {
			quoted := strconv.Quote(secret)
			forms = append(forms, secret, quoted[1:len(quoted)-1], url.QueryEscape(secret), url.PathEscape(secret))
		}
	}
	// Longest first: if one secret is a prefix of another, the rest of the longer one must not show.
	slices.SortFunc(forms, func(a, b string) int { return cmp.Or(len(b)-len(a), cmp.Compare(a, b)) })
	var pairs []string
	for _, form := range slices.Compact(forms) {
		pairs = append(pairs, form, "[hidden]")
	}
	return Mask{strings.NewReplacer(pairs...)}
}

// Text returns text with its secrets blanked.
func (m Mask) Text(text string) string { return m.replacer.Replace(text) }

// Error returns an error that wraps err and has its text, with the secrets blanked.
func (m Mask) Error(err error) error {
	if err == nil {
		return nil
	}
	return maskedError{text: m.Text(err.Error()), err: err}
}

type maskedError struct {
	text string
	err  error
}

func (e maskedError) Error() string { return e.text }
func (e maskedError) Unwrap() error { return e.err }
