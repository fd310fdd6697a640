package message

// The reasons that only a waiting caller is given, as its answer's Shaper-Reason. A caller never becomes
// a dead letter.
const (
	// ReasonNoAnswer says that the API could not be reached, or broke off or fell silent.
	ReasonNoAnswer Reason = "no_answer"
	// ReasonForbidden says that the request lacks the source's token, or comes from another site.
	ReasonForbidden Reason = "forbidden"
	// ReasonTooLarge says that the body alone is larger than the source's max_bytes.
	ReasonTooLarge Reason = "too_large"
	// ReasonLeft says that the caller hung up before it had an answer. Only logs and history show it.
	ReasonLeft Reason = "left"
)
