package sender

import (
	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/wire"
)

// A backlog is the operations that wait for a batch. What keeps a lock, or frees
// one, goes ahead of what asks for one, so that overload cannot prolong itself.
type backlog [3]queue

// The ranks of a backlog.
const (
	urgent = iota
	holding
	asking
)

func rank(m *Message) int {
	switch {
	case m.Patience > 0:
		return urgent
	case m.Verb.Admits:
		return asking
	}
	return holding
}

// isNew reports whether an operation is not yet in line for its lock, so that refusing
// it takes nothing away.
func isNew(op Op) bool {
	m := op.Outgoing()
	return m.Verb.Admits && m.Flags.Has(wire.First)
}

func (b *backlog) len() int { return b[urgent].len() + b[holding].len() + b[asking].len() }

// push adds operations that are to stay in one batch, as far as their ranks allow. If
// the backlog is full, the new requests among them go to refused.
func (b *backlog) push(ops []Op, refused *refuser) {
	var joined [len(b)]bool
	full := b[asking].len() >= mostAsking
	for _, op := range ops {
		if full && isNew(op) {
			refused.add(op)
			continue
		}
		r := rank(op.Outgoing())
		b[r].entries = append(b[r].entries, entry{op, joined[r]})
		joined[r] = true
	}
}

// take returns the next batch, in which requests for locks fill up to mostAsked places.
// It does not cut a group. If soon is set, the new requests whose callers will have given
// up by then go to shed.
func (b *backlog) take(batch []Op, mostAsked int, soon clock.Instant, shed *refuser) []Op {
	room := size(b.len())
	for i := range b {
		q, shedding := &b[i], false
		if i == asking {
			room = min(room, len(batch)+mostAsked)
		}
		for ; q.len() > 0; q.head++ {
			e := q.entries[q.head]
			if !e.joined {
				if len(batch) >= room {
					break
				}
				shedding = soon != 0 && !e.op.Wanted(soon)
			}
			if shedding && isNew(e.op) {
				shed.add(e.op)
			} else {
				batch = append(batch, e.op)
			}
		}
		q.compact()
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

// compact frees the room of what has been taken.
func (q *queue) compact() {
	if q.len() == 0 && cap(q.entries) > 4*maxBatch {
		*q = queue{}
	} else if q.head >= q.len() {
		n := copy(q.entries, q.entries[q.head:])
		clear(q.entries[n:])
		q.entries, q.head = q.entries[:n], 0
	}
}
