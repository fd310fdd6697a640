package stored

// PerRecord is the most messages in a parked record.
const PerRecord = 64

// Ref names a parked message. It fits in 44 bits. The zero Ref names none.
type Ref uint64

// NewRef returns the Ref of a record's message.
func NewRef(record uint64, index int) Ref { return Ref(record*PerRecord + uint64(index)) }

// Record returns the stream sequence of the message's record.
func (r Ref) Record() uint64 { return uint64(r / PerRecord) }

// Index returns the message's place in its record.
func (r Ref) Index() int { return int(r % PerRecord) }
