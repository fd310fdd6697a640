// Package sources has the sources that take a route's messages from NATS: [JetStream] reads a stream,
// and [Core] subscribes to subjects.
//
// A JetStream Reader returns each message once and in the order of its stream, through reconnects,
// elections, a deleted consumer and a server that has lost its latest writes. It leaves a message
// unacknowledged until the worker is done with it, so the next Reader gets every unfinished message
// first. Two things make that possible:
//
//   - A consumer numbers its deliveries. When a number is missing the Reader is "out of step": it
//     ignores deliveries and sends no acks until it has taken back every unacknowledged message.
//   - A message is known by its sequence and the time at which it was stored, so a sequence that the
//     server has given out twice is not mistaken for a finished message.
//
// A Core Reader holds messages in memory, and counts those that it has no room for.
//
// Start at reader.go for the path of a delivery, run.go for what is sent to the server, and resync.go
// for recovery. stream.go and consumer.go find or create what a route reads, and settings.go decides
// which of their settings a route can work with.
package sources
