package httpsink

import (
	"net/url"
	"testing"
)

func TestACallersURLStaysUnderTheSinks(t *testing.T) {
	t.Parallel()
	for _, c := range [][3]string{
		{"https://api.test", "/a%2Fb/?x=%20;y", "https://api.test/a%2Fb/?x=%20;y"},
		{"https://u:p@api.test/v%2F1/", "/a", "https://api.test/v%2F1/a"},
		{"https://api.test/hook", "/", "https://api.test/hook"},
		{"https://api.test", "//other.test/a", "https://api.test//other.test/a"},
		{"https://api.test/v1", "http://other.test/a", "https://api.test/v1/a"},
		{"https://api.test/v1?key=own", "/a?%6Bey=mine&page=2", "https://api.test/v1/a?key=own&page=2"},
	} {
		base, _ := url.Parse(c[0])
		caller, _ := url.ParseRequestURI(c[1])
		if got := joinURL(base, caller).String(); got != c[2] {
			t.Errorf("%s under %s is %s, want %s", c[1], c[0], got, c[2])
		}
	}
}
