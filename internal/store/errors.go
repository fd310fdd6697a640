package store

import (
	"errors"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/shaper/shaper/internal/stored"
)

var (
	// ErrNewerFormat is returned for anything that a later release has stored.
	ErrNewerFormat = stored.ErrNewerFormat
	// ErrDamaged is returned for stored bytes that no release can have written.
	ErrDamaged = stored.ErrDamaged
)

// JetStream error codes that the client library has no name for.
const (
	codeAccountFull       = 10002
	codeNoPeers           = 10005
	codeNoLeader          = 10008
	codeNoResources       = 10023
	codeNoSequence        = 10043
	codeNoStorage         = 10047
	codeInvalidConfig     = 10052
	codeDeleteFailed      = 10057
	codeWrongSequence     = 10071
	codeNotClustered      = 10074
	codeStoreFailed       = 10077
	codeMaxBytesRequired  = 10113
	codeOffline           = 10118
	codeNoTier            = 10120
	codeMaxBytesTooHigh   = 10122
	codeIDInFlight        = 10158
	codeSequenceInFlight  = 10164
	codeTooManyRequests   = 10167
	codeOfflineWithReason = 10194
)

// HasCode reports whether err is a JetStream error with one of the given codes.
func HasCode(err error, codes ...jetstream.ErrorCode) bool {
	api, ok := errors.AsType[*jetstream.APIError](err)
	return ok && slices.Contains(codes, api.ErrorCode)
}

// IsConflict reports whether a compare-and-set lost.
func IsConflict(err error) bool { return HasCode(err, codeWrongSequence, codeSequenceInFlight) }

// IsFull reports whether a write was refused for lack of room: in the account, the server or the
// stream.
func IsFull(err error) bool {
	return HasCode(err, codeAccountFull, codeNoResources, codeNoStorage, codeStoreFailed)
}

// FullError returns an error with the given text for which IsFull holds.
func FullError(text string) error {
	return &jetstream.APIError{Code: 400, ErrorCode: codeAccountFull, Description: text}
}

// IsTooLarge reports whether a stream was refused where one with a lower max_bytes might not be.
func IsTooLarge(err error) bool {
	return IsFull(err) || HasCode(err, codeMaxBytesTooHigh) ||
		HasCode(err, codeNoPeers) && strings.Contains(err.Error(), "insufficient storage")
}

// IsTransient reports whether err says only that NATS could not answer just then. A write that ends
// with such an error may have landed.
func IsTransient(err error) bool {
	return errors.Is(err, nats.ErrTimeout) || errors.Is(err, nats.ErrNoResponders) || errors.Is(err, nats.ErrReconnectBufExceeded) ||
		HasCode(err, codeNoLeader, codeOffline, codeOfflineWithReason, codeIDInFlight, codeTooManyRequests)
}

// IsNoJetStream reports whether a request to the JetStream API failed because the server, the
// account or the domain has none.
func IsNoJetStream(err error) bool {
	return errors.Is(err, nats.ErrNoResponders) ||
		HasCode(err, jetstream.JSErrCodeJetStreamNotEnabled, jetstream.JSErrCodeJetStreamNotEnabledForAccount)
}

// isMissing reports whether err says that the message, or its whole stream, is not there.
func isMissing(err error) bool {
	return HasCode(err, jetstream.JSErrCodeStreamNotFound, jetstream.JSErrCodeMessageNotFound, codeNoSequence)
}
