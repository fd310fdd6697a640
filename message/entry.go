package message

// Entry is one value of a route's lookup bucket: a JSON object with a tenant's token, URL and the like.
// It is immutable. Its values are secrets, so printing or marshalling an Entry shows none of them.
type Entry struct {
	// text is the key and then the object, in one allocation, since there may be millions of entries.
	text   string
	keyLen int
}

// NewEntry returns the entry of a key. It copies object, which must be valid JSON.
func NewEntry(key string, object []byte) *Entry { return &Entry{key + string(object), len(key)} }

// Key returns the entry's key in its bucket.
func (e *Entry) Key() string { return e.text[:e.keyLen] }

// JSON returns the object.
func (e *Entry) JSON() string { return e.text[e.keyLen:] }

// String names the entry without its values.
func (e *Entry) String() string { return "the entry of " + e.Key() }

// GoString is like String, for the verb %#v.
func (e *Entry) GoString() string { return e.String() }
