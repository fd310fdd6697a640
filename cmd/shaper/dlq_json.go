package main

import (
	"context"
	"encoding/json"
	"io"
	"time"
	"unicode/utf8"

	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/message"
)

// exactText is a JSON string, or {"base64": "…"} where it is not UTF-8.
type exactText string

func (t exactText) MarshalJSON() ([]byte, error) {
	if utf8.ValidString(string(t)) {
		return json.Marshal(string(t))
	}
	return json.Marshal(map[string][]byte{"base64": []byte(t)})
}

type letterReport struct {
	Sequence  uint64         `json:"sequence"`
	Stored    time.Time      `json:"stored"`
	Route     string         `json:"route"`
	RouteID   string         `json:"route_id"`
	Reason    message.Reason `json:"reason"`
	Detail    exactText      `json:"detail"`
	Subject   exactText      `json:"subject"`
	Key       exactText      `json:"key"`
	Published time.Time      `json:"published"`
	Attempts  int            `json:"attempts"`
	ID        string         `json:"id"`

	exactContent
}

// printJSON writes one array, a letter at a time.
func (job letterJob) printJSON(ctx context.Context, whole bool) (uint64, error) {
	out := job.cmd.OutOrStdout()
	before := "[\n"
	count, err := job.each(ctx, whole, func(_ uint64, k *deadletter.Kept) error {
		m := k.Message
		report := letterReport{
			Sequence: k.Sequence, Stored: k.Time.UTC(), Route: k.Route, RouteID: k.RouteID, Reason: k.Reason,
			Detail: exactText(k.Detail), Subject: exactText(m.Subject), Key: exactText(m.Key),
			Published: m.Published, Attempts: m.Attempts, ID: k.ID,
		}
		if whole {
			report.exactContent = contentOf(m)
		}
		line, err := json.Marshal(report)
		if err == nil {
			_, err = io.WriteString(out, before+string(line))
		}
		before = ",\n"
		return err
	})
	if err != nil {
		return count, err
	}
	if count == 0 {
		_, err = io.WriteString(out, "[]\n")
	} else {
		_, err = io.WriteString(out, "\n]\n")
	}
	return count, err
}
