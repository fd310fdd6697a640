// Package sinks has the usual places for a route's messages to go: an HTTP API, a NATS subject, a
// JetStream stream and a file. Each is a plain value whose zero fields take their defaults, and
// whose Validate method finds its mistakes offline.
//
// Every sink reports a message as delivered only once its receiver has confirmed it, and answers
// each call exactly once. A receiver that cannot be reached is an outage, which loses no message.
//
// Each sink has a file of its own; file.go is the simplest to start with. NATS and JetStream share
// publisher.go, and HTTP is implemented in package httpsink. Templates are described in
// docs/configuration.md, and the HTTP sink in docs/apis.md.
package sinks
