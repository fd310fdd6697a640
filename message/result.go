package message

// Result is what finally became of a message.
type Result struct {
	Message *Message
	// Outcome is "delivered", "dropped" or "dead_lettered".
	Outcome string
	// Reason and Detail say why the message was not delivered.
	Reason Reason
	Detail string
	// Status and Body are the receiver's last answer. Status is 0 if there was none.
	Status int
	Body   []byte
	// Truncated says that Body is only the start of that answer.
	Truncated bool
}
