package admin

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/shaper/shaper/internal/store"
	"github.com/shaper/shaper/internal/store/deadletter"
	"github.com/shaper/shaper/message"
)

const (
	// readLettersFor bounds how long one request reads dead letters. The next request reads on.
	readLettersFor = time.Second
	// retryReading is how long no letter is read after a request could read none.
	retryReading = 10 * time.Second
)

// letterReport is the stored dead letters, by the name of their route.
type letterReport struct {
	Routes map[string]routeLetters `json:"routes"`
	// Problem is why the letters cannot be read, and so stay uncounted.
	Problem string `json:"problem,omitempty"`
}

type routeLetters struct {
	Total uint64 `json:"total"`
	// Uncounted letters are in Total, and not yet in Causes.
	Uncounted uint64 `json:"uncounted"`
	// Causes has the commonest first.
	Causes []letterCause `json:"causes"`
}

type letterCause struct {
	Reason message.Reason `json:"reason"`
	Text   string         `json:"text"`
	Count  uint64         `json:"count"`
}

// letterCounter counts dead letters for every open dashboard, and does nothing while none asks.
type letterCounter struct {
	mu       sync.Mutex
	tally    *deadletter.Tally
	failedAt time.Time
}

func (c *letterCounter) count(ctx context.Context, space store.Space) (letterReport, error) {
	ctx, cancel := context.WithTimeout(ctx, 4*readLettersFor)
	defer cancel()
	c.mu.Lock()
	defer c.mu.Unlock()
	subjects := []string{space.API("STREAM.MSG.GET." + space.Name("dead")), space.API("DIRECT.GET." + space.Name("dead"))}
	if c.tally == nil {
		store.MayBeDenied(subjects...)
		c.tally = deadletter.Look(space).NewTally()
	}
	readFor := readLettersFor
	if time.Since(c.failedAt) < retryReading {
		readFor = 0
	}
	counts, err := c.tally.Update(ctx, readFor)
	report, unread := letterReport{Routes: map[string]routeLetters{}}, len(counts) > 0
	for name, count := range counts {
		report.Routes[name] = routeLetters{count.Total, count.Uncounted, sortedCauses(count)}
		unread = unread && count.Uncounted == count.Total
	}
	if unread && readFor > 0 && ctx.Err() == nil {
		c.failedAt = time.Now()
	}
	if unread {
		report.Problem = "none could be read: check that the worker may publish to " + strings.Join(subjects, " and ")
	}
	return report, err
}

func sortedCauses(count deadletter.Count) []letterCause {
	causes := []letterCause{}
	for cause, n := range count.ByCause {
		causes = append(causes, letterCause{cause.Reason, cause.Text, n})
	}
	slices.SortFunc(causes, func(a, b letterCause) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Reason, b.Reason), cmp.Compare(a.Text, b.Text))
	})
	return causes
}
