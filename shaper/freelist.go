package shaper

// freeList keeps values for reuse. On the fastest paths, allocating and collecting them would be a
// large part of the work. They are reused in the order in which they came back, so that values which
// lie side by side in memory are also visited in turn, and the processor can fetch them ahead.
type freeList[T any] struct{ kept []*T }

// take returns a zero value.
func (s *freeList[T]) take() *T {
	if len(s.kept) == 0 {
		return new(T)
	}
	v := s.kept[0]
	s.kept[0], s.kept = nil, s.kept[1:]
	return v
}

// keep takes back a value that nothing else points to.
func (s *freeList[T]) keep(v *T) {
	*v = *new(T)
	if len(s.kept) < 4*fullWindow {
		s.kept = append(s.kept, v)
	}
}

// topUp moves values from other, until s has n or other has none.
func (s *freeList[T]) topUp(other *freeList[T], n int) {
	for len(s.kept) < n && len(other.kept) > 0 {
		s.kept = append(s.kept, other.take())
	}
}
