package connect

import (
	"cmp"
	"context"
	"net/url"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/shaper/shaper/internal/timer"
)

const (
	cutOffPoll = 250 * time.Millisecond
	// firstMoveAfter is how long a worker stays cut off before it moves. An election takes less.
	firstMoveAfter = 3 * time.Second
	// lastMoveAfter is the longest wait between moves, for when no server is any better.
	lastMoveAfter = time.Minute
	// serverMemory is how long a server stays a candidate after the cluster last named it.
	serverMemory = time.Minute
)

// MoveWhileCutOff reconnects to another server whenever cutOff has been true for a few seconds, until
// ctx ends. A server that has lost its cluster still answers pings, so the client library would stay
// with it although the other servers have a quorum.
func (l *Link) MoveWhileCutOff(ctx context.Context, cutOff func() bool, log *zap.Logger) {
	if l.server != nil {
		return
	}
	nc := l.Space.Conn()
	lastNamed := map[string]time.Time{}
	since, wait, moves := time.Now(), firstMoveAfter, 0
	for timer.Sleep(ctx, cutOffPoll) {
		now := time.Now()
		servers := nc.Servers()
		for _, server := range servers {
			lastNamed[server] = now
		}
		var forgotten []string
		for server, named := range lastNamed {
			if now.Sub(named) > serverMemory {
				delete(lastNamed, server)
			} else if !slices.Contains(servers, server) {
				forgotten = append(forgotten, server)
			}
		}
		switch {
		case !nc.IsConnected():
			since = now
		case !cutOff():
			since, wait, moves = now, firstMoveAfter, 0
		case now.Sub(since) >= wait && (len(lastNamed) > 1 || nc.ConnectedClusterName() != ""):
			log.Warn("JetStream does not answer through this server, so the worker tries another", serverFields(nc)...)
			// A server that is cut off tells its clients that the others have gone, and the client
			// library then forgets those that it had only learned of.
			if len(forgotten) > 0 {
				_ = nc.SetServerPool(withLogins(slices.Concat(forgotten, servers), l.url)) // The URLs came from the library.
			}
			_ = nc.ForceReconnect() // It fails only on a closed connection.
			since = now
			moves++
			// Core messages are missed during a move, so moves become rare once each server was tried.
			if moves >= len(lastNamed) {
				wait = min(2*wait, lastMoveAfter)
			}
		}
	}
}

// withLogins puts back the credentials that the client library leaves out of the URLs that it lists.
// A server gets those of its own entry in configured, or else those of the first entry that has any.
func withLogins(servers []string, configured string) []string {
	var fallback *url.Userinfo
	logins := map[string]*url.Userinfo{}
	for text := range strings.SplitSeq(configured, ",") {
		if u, err := parseServer(strings.TrimSpace(text)); err == nil {
			logins[u.Host] = u.User
			fallback = cmp.Or(fallback, u.User)
		}
	}
	var urls []string
	for _, server := range servers {
		if u, err := parseServer(server); err == nil {
			u.User = cmp.Or(logins[u.Host], fallback)
			urls = append(urls, u.String())
		}
	}
	return urls
}
