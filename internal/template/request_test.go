package template

import (
	"testing"

	"github.com/shaper/shaper/message"
)

func TestSpellingsOfAPathGiveOneValue(t *testing.T) {
	t.Parallel()
	parsed, err := Parse("{method} {path} {path.2} {path.2+} {path.4|none}", Text)
	if err != nil {
		t.Fatal(err)
	}
	for _, subject := range []string{"GET /shops/acme/orders", "get //shops/./%61cme/orders/"} {
		if got, err := parsed.Render(&message.Message{Subject: subject}); got != "GET /shops/acme/orders acme acme/orders none" {
			t.Errorf("%s gives %q, %v", subject, got, err)
		}
	}
}
