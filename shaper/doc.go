// Package shaper paces messages on their way from a source to a sink.
//
// A [Route] names a source (package sources), its limits, and a sink (package sinks, or a
// [SinkFunc]). [Run] runs routes until its context ends. Any number of processes may run the same
// routes: NATS is all that they need to agree.
//
// While NATS keeps what it has acknowledged:
//
//   - A sink never receives more than any limit allows, across retries, restarts and failover.
//   - While messages wait and the sink can take them, at least 97% of the limits is used.
//   - A JetStream message ends delivered, dead-lettered, or dropped because the route says so. A crash
//     repeats only what was in flight or just finished, with the same [Message.ID].
//   - One key's backlog or failures do not hold up another's.
//   - Overflow is judged by when a message was published, so a backlog is not a burst.
//
// To read the code, start at runner.run in lifecycle.go, the life of one route. docs/architecture.md has
// the map.
package shaper
