// Package nonblock makes reads and writes of sockets and timers cheaper, on Linux.
//
// Go tells its scheduler of every system call, in case the call blocks. That wakes a thread which
// then looks every 20 µs for a call that is still running, as a write to a socket often is, and moves the
// other goroutines to another thread. It all takes a tenth of a busy worker's time, and a fifth of a paced
// worker's. Calls on Go's sockets never block, so this package makes them without telling the scheduler.
// Waiting, deadlines and closing are still Go's own.
//
// That thread also interrupts goroutines that run for long. After an idle spell it now sleeps on until the next
// timer, so one such goroutine could hold up a process that has one processor. There, sockets are left as they are.
package nonblock
