// Package budget keeps what has been spent of each limit. It has no clock and does no I/O: time is
// an argument, and what must be stored comes back as entries for a journal.
//
// It guarantees that a caller who charges only what [Budget.Next] and [Budget.Prepaid] allow never
// passes a limit:
//
//   - A new rate, period or algorithm gives no fresh budget, and a rule that returns remembers what
//     was spent before it left and while it was away. See carry.go.
//   - A restart loses nothing, and a crash hides no call. A quick limit, which refills within about ten
//     seconds, is taken to have been spent whole. A slower limit is written ahead: a small block of
//     credit is stored as spent before calls use it. See save.go and restore.go.
//
// A key is forgotten once its spending can no longer matter, so memory follows the keys in use. What a
// forgotten key spent is not counted against a later rule that looks further back than its own did. Nor is what
// a key spent under a quick rule more than a period before a crash. A limit without a key forgets neither.
//
// Start at [Set], which has a [Limiter] for each [Limit]. A Limiter has a [Budget] for each key, and
// each Budget follows a [Rule]. A limit that overflows also judges publish times: see meter.go.
package budget
