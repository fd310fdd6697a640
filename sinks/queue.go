package sinks

import (
	"sync"
)

// queue hands items to one goroutine, in order and many at a time. put never blocks, so only
// the sender's Traits.Concurrency bounds the queue's length.
type queue[T any] struct {
	// ready has a value when there may be items to take. It is closed to end the goroutine that takes them.
	ready chan struct{}

	mu    sync.Mutex
	items []T
	taken []T
}

func newQueue[T any]() *queue[T] { return &queue[T]{ready: make(chan struct{}, 1)} }

func (q *queue[T]) put(items ...T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.items = append(q.items, items...)
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

// take returns all that is waiting. The slice is valid until release.
func (q *queue[T]) take() []T {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.items, q.taken = q.taken[:0], q.items
	return q.taken
}

// release lets go of what was taken, so that an idle route holds no bodies.
func (q *queue[T]) release() { clear(q.taken) }

// each calls handle with every batch of waiting items, until the queue is closed.
func (q *queue[T]) each(handle func([]T)) {
	for range q.ready {
		if items := q.take(); len(items) > 0 {
			handle(items)
			q.release()
		}
	}
}

func (q *queue[T]) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	close(q.ready)
}
