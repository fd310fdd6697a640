package message

// Footprint estimates the bytes of a worker's memory that a waiting message takes, given its [Message.Size]
// and the number of its headers. It is what a message counts for against a source's memory limit.
func Footprint(size, headers int) int64 {
	const (
		perMessage = 280 // the scheduler's record, and the rounding of allocations
		perMap     = 400 // the least that a map of headers takes
		perHeader  = 64
	)
	live := int64(size + perMessage)
	if headers > 0 {
		live += int64(perMap + headers*perHeader)
	}
	// The garbage collector lets a large heap grow by 60% before it collects.
	return live * 8 / 5
}
