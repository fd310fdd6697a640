// Package budget keeps what has been spent of each limit. It has no clock and does no I/O: time is
// an argument, and what must be stored comes back as entries for a journal.
//
// It guarantees that a caller who charges only what [Budget.Next] and [Budget.Prepaid] allow never
// passes a limit:
//
//   - A new rate, period or algorithm gives no fresh budget, and a rule that returns remembers what
//     was spent before it left and while it was away. See carry.go.
//   - A restart loses nothing. A crash hides no call: a slow limit is written ahead in small blocks,
//     and a quick limit is taken to have been spent whole. See save.go and restore.go.
//
// A key is forgotten once its spending can no longer matter, so memory follows the keys in use. What a
// forgotten key spent is not counted against a later rule that looks further back than its own did.
//
// Start at [Set], which has a [Limiter] for each [Limit]. A Limiter has a [Budget] for each key, and
// each Budget follows a [Rule]. A limit that overflows also judges publish times: see meter.go.
package budget
