package template

import (
	"errors"
	"net/url"
	"strings"
	"unicode/utf8"
)

// place is where a value lands, which decides how it is kept from being more than data.
type place uint8

const (
	inText place = iota
	inHost
	inPath
	inQuery
	inHeader
	inSubject
	inJSONString
	asJSON
	// asJSONValue is outside any string in a JSON body that is written as text.
	asJSONValue
	inXML
	// Only an entry can fill these: a whole URL, a URL that a path follows, a host with or without a
	// port, and any number of a host name's labels.
	asURL
	asBaseURL
	asHost
	inDomain
)

func (at place) givesHost() bool { return at == inHost || at >= asURL }

var errLineBreak = errors.New("a header cannot hold a line break or another control character")

// escape returns value as it is written in p's place. An error reads on from the value's name.
func (p *part) escape(value string) (string, error) {
	if p.field.kind == lookupField {
		return p.escapeLookedUp(value)
	}
	return p.escapeAny(value)
}

// escapeAny has the rules that hold for a value from any source.
func (p *part) escapeAny(value string) (string, error) {
	switch p.place {
	case inHost:
		if value == "" || strings.ContainsFunc(value, notInLabel) {
			return "", errors.New("is not one DNS label: only letters, digits and - can go into a host name")
		}
	case inPath:
		return url.PathEscape(value), nil
	case inQuery:
		return url.QueryEscape(value), nil
	case inHeader:
		if !ValidHeaderValue(value) {
			return "", errors.New("would break a header line")
		}
	case inSubject:
		if strings.ContainsFunc(value, notInSubject) || p.field.kind != subject && strings.Contains(value, ".") {
			return "", errors.New("would put a wildcard, space or dot into a subject")
		}
	case asJSONValue:
		return p.field.jsonValue(value)
	case inXML:
		return escapeXML(value), nil
	case inJSONString, asJSON:
		if !utf8.ValidString(value) {
			return "", errors.New("is not UTF-8, so JSON cannot carry it")
		}
		if p.place == inJSONString {
			return escapeJSON(value), nil
		}
	}
	return value, nil
}

// ValidHeaderValue reports whether value can be sent as an HTTP header's.
func ValidHeaderValue(value string) bool {
	for i := range len(value) {
		if c := value[i]; c < ' ' && c != '\t' || c == 0x7f {
			return false
		}
	}
	return true
}
