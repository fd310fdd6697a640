package shaper

import "github.com/shaper/shaper/message"

// Entry is a value of a lookup bucket. Its JSON method returns the object, and Key the key.
type Entry = message.Entry

// EntryReader is a Sender that takes values from Message.Entry.
type EntryReader interface {
	// ReadEntry returns the values that calls take from an entry, or why no call can be made with it.
	// The error shows in the status, so it must quote no value. ReadEntry must not block.
	ReadEntry(e *Entry) (values []string, err error)
}
