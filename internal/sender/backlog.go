package sender

import "github.com/leasehold/leasehold/internal/wire"

// A backlog is the operations that wait for a batch. What keeps a lock, or frees
// one, goes ahead of what asks for one, so that overload cannot prolong itself.
type backlog [3]queue

func rank(m *Message) int {
	switch {
	case m.Patience > 0:
		return 0
	case !m.Flags.Has(wire.First):
		return 1
	}
	return 2
}

func (b *backlog) len() int { return b[0].len() + b[1].len() + b[2].len() }

// push adds operations that are to stay in one batch, as far as their ranks allow.
func (b *backlog) push(ops []Op) {
	var joined [len(b)]bool
	for _, op := range ops {
		r := rank(op.Outgoing())
		b[r].entries = append(b[r].entries, entry{op, joined[r]})
		joined[r] = true
	}
}

// take fills batch up to size, and on to the end of a group.
func (b *backlog) take(batch []Op, size int) []Op {
	for i := range b {
		batch = b[i].take(batch, size)
	}
	return batch
}

type queue struct {
	entries []entry
	head    int
}

type entry struct {
	op     Op
	joined bool // It belongs with the entry before it.
}

func (q *queue) len() int { return len(q.entries) - q.head }

func (q *queue) take(batch []Op, size int) []Op {
	for ; q.len() > 0 && (len(batch) < size || q.entries[q.head].joined); q.head++ {
		batch = append(batch, q.entries[q.head].op)
	}
	if q.len() == 0 && cap(q.entries) > 4*maxBatch {
		*q = queue{}
	} else if q.head >= q.len() {
		n := copy(q.entries, q.entries[q.head:])
		clear(q.entries[n:])
		q.entries, q.head = q.entries[:n], 0
	}
	return batch
}
