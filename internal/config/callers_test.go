package config

import (
	"strings"
	"testing"
)

func TestWhatCannotGoWithCallersIsExplained(t *testing.T) {
	t.Parallel()
	const file = "[[route]]\nname = 'live'\n#route\nsource = { type = 'http', listen = '127.0.0.1:8481' }\n" +
		"[route.sink]\ntype = 'http'\nurl = 'https://api.example.com'\n#sink\n"
	for _, c := range [][3]string{
		{"#route", "key = '{method} {path.2}'\nhours = ['08:00-21:00']", ""},
		{"127.0.0.1:8481'", "0.0.0.0:8481', token = 'sesame'", ""},
		{"127.0.0.1", "0.0.0.0", "needs a token"},
		{"8481", "8480", "is taken by another listener"},
		{", listen = '127.0.0.1:8481'", "", "listen"},
		{"#route", "retry.attempts = 3", "its caller decides"},
		{"#route", "not_before = '1m'", "is not stored for later"},
		{"#route", "collapse = { key = '{json.id}' }", "none can stand in"},
		{"#route", "key = '{subject.2}'", "have no subject"},
		{"#sink", "batch.size = 5", "makes its own call"},
		{"#sink", "results = 'done'", "the answer goes to the caller"},
		{"#sink", "json.a = 1", "body is passed on"},
		{"api.example", "{path.1}.example", "cannot choose the host"},
		{"https://api.example.com", "http://127.0.0.1:8481/v1", "own listener"},
		{"type = 'http'\nurl = 'https://api.example.com'", "type = 'file'", `must be "http"`},
		{"{ type = 'http', listen = '127.0.0.1:8481' }", "{ subjects = ['a'] }\nkey = '{path.1}'", "only an http source has"},
	} {
		_, err := Parse("shaper.toml", []byte(strings.Replace(file, c[0], c[1], 1)), Options{Need: NeedNothing})
		if (err == nil) != (c[2] == "") || err != nil && !strings.Contains(err.Error(), c[2]) {
			t.Errorf("with %s: got %v, want %q", c[1], err, c[2])
		}
	}
}
