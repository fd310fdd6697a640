package stored

import "cmp"

// Identity tells a message from every other of its route.
type Identity struct {
	Sequence uint64 `json:"sequence"`
	// Published is in Unix nanoseconds.
	Published int64 `json:"published"`
}

// Compare orders messages as they were published.
func (id Identity) Compare(other Identity) int {
	return cmp.Or(cmp.Compare(id.Published, other.Published), cmp.Compare(id.Sequence, other.Sequence))
}
