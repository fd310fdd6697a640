package sinks

import "github.com/shaper/shaper/sinks/httpsink"

// HTTP calls an API. [httpsink.Sink] describes its fields, of which only URL is required.
type HTTP = httpsink.Sink

// The types of HTTP's fields.
type (
	// BasicAuth is a user and password for the Authorization header.
	BasicAuth = httpsink.BasicAuth
	// OAuth2 gets a token with the client credentials grant.
	OAuth2 = httpsink.OAuth2
	// Sign signs each call just before it leaves.
	Sign = httpsink.Sign
	// Scheme is a way to sign a call.
	Scheme = httpsink.Scheme
	// TLS holds certificates as PEM.
	TLS = httpsink.TLS
	// Batch sends a line's messages as one JSON array.
	Batch = httpsink.Batch
	// Rule gives an outcome to the calls that match it.
	Rule = httpsink.Rule
	// Fault is why a call got no answer.
	Fault = httpsink.Fault
)

// The schemes of a Sign.
const (
	StandardWebhooks = httpsink.StandardWebhooks
	HMACSHA256       = httpsink.HMACSHA256
)

// The faults that a Rule can match.
const (
	Timeout    = httpsink.Timeout
	Connection = httpsink.Connection
)
