package schedule

import "iter"

// list is a ring of items, so that one pointer reaches both ends.
type list struct {
	first *Item
	len   int32
}

func (l *list) last() *Item {
	if l.first == nil {
		return nil
	}
	return l.first.prev
}

// after returns the item that follows it, or nil at the end.
func (l *list) after(it *Item) *Item {
	if it.next == l.first {
		return nil
	}
	return it.next
}

// all yields the items in order. The item that was just yielded may be removed.
func (l *list) all() iter.Seq[*Item] {
	return func(yield func(*Item) bool) {
		for it := l.first; it != nil; {
			next := l.after(it)
			if !yield(it) {
				return
			}
			it = next
		}
	}
}

// backward yields the items from the last to the first.
func (l *list) backward() iter.Seq[*Item] {
	return func(yield func(*Item) bool) {
		for it := l.last(); it != nil && yield(it) && it != l.first; {
			it = it.prev
		}
	}
}

// insert puts it ahead of before, or at the end if before is nil.
func (l *list) insert(it, before *Item) {
	l.len++
	it.list = l
	if l.first == nil {
		l.first, it.prev, it.next = it, it, it
		return
	}
	next := before
	if next == nil {
		next = l.first
	}
	it.prev, it.next = next.prev, next
	it.prev.next, next.prev = it, it
	if before == l.first {
		l.first = it
	}
}

func (l *list) remove(it *Item) {
	l.len--
	it.prev.next, it.next.prev = it.next, it.prev
	if l.len == 0 {
		l.first = nil
	} else if l.first == it {
		l.first = it.next
	}
	it.list, it.prev, it.next, it.returned, it.outOfTurn = nil, nil, nil, false, false
}

// moveTo moves every item to the end of another list.
func (l *list) moveTo(other *list) {
	for it := range l.all() {
		l.remove(it)
		other.insert(it, nil)
	}
}
