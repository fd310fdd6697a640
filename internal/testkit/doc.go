// Package testkit holds what the tests and the benchmark need around a worker: a Proxy that
// damages TCP connections, a Process that runs beside a test, and a Receiver that records HTTP calls.
// Package natstest adds NATS servers.
//
// Everything listens on loopback and on a port of its own, so any number of tests can run at once.
// The package imports nothing of the product, so a test that judges the product can rely on it.
//
// Start with StartProxy, with Build, Command and StartProcess, or with StartReceiver.
package testkit
