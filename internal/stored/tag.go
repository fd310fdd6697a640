package stored

import (
	"iter"
	"math/bits"
)

// Tag is what the scheduler needs to know of a parked message before it reads the message back. A
// record's tags are stored apart from its bodies, so that a worker can take a route over cheaply.
type Tag struct {
	// Sequence and Published, in Unix nanoseconds, identify the message.
	Sequence  uint64
	Published int64
	// Replay marks a dead letter that is being sent again.
	Replay bool
	// Size is the bytes in the subject, headers and body.
	Size int

	// Key is that of the message's line, and CollapseKey that of the messages which it supersedes.
	Key, CollapseKey string
	Priority         int32
	// Due is when the message joins its line, or zero if it did so when it was published.
	Due int64
}

// Record is the index of one parked record.
type Record struct {
	// Sequence names the record. It stays the same when the record is written again to free space.
	Sequence uint64
	// Stamp is the publish time of the first message that the record was written with.
	Stamp int64
	// Stored has a bit for each of those messages that it still holds, and Tags has their tags.
	Stored uint64
	Tags   []Tag
}

// AppendTags appends tags, each as its difference from the one before.
func AppendTags(buf []byte, tags []Tag) []byte {
	buf = AppendInts(buf, int64(len(tags)))
	var last Tag
	for _, t := range tags {
		var replay, delay int64
		if t.Replay {
			replay = 1
		}
		if t.Due != 0 {
			delay = t.Due - t.Published + 1
		}
		buf = AppendInts(buf, int64(t.Sequence-last.Sequence), t.Published-last.Published, replay, int64(t.Size), int64(t.Priority), delay)
		buf = appendKey(appendKey(buf, t.Key, last.Key), t.CollapseKey, last.CollapseKey)
		last = t
	}
	return buf
}

// appendKey writes how many bytes key shares with the start of last, and then the rest.
func appendKey(buf []byte, key, last string) []byte {
	shared := 0
	for shared < min(len(key), len(last)) && key[shared] == last[shared] {
		shared++
	}
	return append(AppendInts(buf, int64(shared), int64(len(key)-shared)), key[shared:]...)
}

// Tags reads what AppendTags wrote, into the memory of buffer.
func (r *Reader) Tags(buffer []Tag) []Tag {
	count, tags := r.Int(), buffer[:0]
	if count < 0 || count > PerRecord {
		r.Fail()
		return nil
	}
	var last Tag
	for range count {
		t := Tag{Sequence: last.Sequence + uint64(r.Int()), Published: last.Published + r.Int(), Replay: r.Int() == 1, Size: int(r.Int()), Priority: int32(r.Int())}
		if delay := r.Int(); delay != 0 {
			t.Due = t.Published + delay - 1
		}
		t.Key, t.CollapseKey = r.key(last.Key), r.key(last.CollapseKey)
		tags, last = append(tags, t), t
	}
	return tags
}

func (r *Reader) key(last string) string {
	shared := r.Int()
	if shared < 0 || shared > int64(len(last)) {
		r.Fail()
		return ""
	}
	return last[:shared] + r.Text()
}

// All yields the tag of each message that the record holds, with the message's index in the record.
func (r *Record) All() iter.Seq2[int, *Tag] {
	return func(yield func(int, *Tag) bool) {
		for i, left := 0, r.Stored; left != 0; i, left = i+1, left&(left-1) {
			if !yield(bits.TrailingZeros64(left), &r.Tags[i]) {
				return
			}
		}
	}
}
