// Package httpsink is the sink that calls an HTTP API. Programs use it as sinks.HTTP, and
// docs/apis.md describes what users see.
//
// It guarantees that:
//   - every request was charged to the route's limits. It uses [net/http.ClientConn], because
//     [net/http.Client] repeats some requests by itself and follows redirects;
//   - a call has its connection before it is charged, so slow handshakes cause no burst;
//   - a call that the server did not read ends as Unsent, which uses no attempt;
//   - no connection waits long for its first request, and all sinks together leave half of the
//     process's file descriptors alone;
//   - a host that a lookup gives is reached only at an address that guard.go allows;
//   - no Answer holds a secret, the URL or the host.
//
// Start at sender.go, which takes a call through five parts that do not know each other:
//
//	request.go, headers.go, body.go    build the request from the messages
//	tenant.go, sign.go                 add the host and credentials of its lookup entry, and sign it
//	oauth2.go, grant.go                keep the token that goes with it
//	pool.go, connlimit.go, dial.go     find it a connection; dial.go opens every socket
//	reply.go, judge.go                 read the reply and say what it means, with rule.go and hints.go
//
// forward.go uses the same parts to pass on the request of a caller that waits for its answer.
package httpsink
