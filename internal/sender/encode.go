package sender

import (
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/wire"
)

// A private argument reaches Redis as it is, and prints as "?". Tracing and logging
// hooks print a command's arguments, and must not export users' names and labels.
type private string

// MarshalBinary is how go-redis writes it. go-redis only reads the bytes.
func (p *private) MarshalBinary() ([]byte, error) {
	return unsafe.Slice(unsafe.StringData(string(*p)), len(*p)), nil
}

func (*private) String() string { return "?" }

// hide returns text as an argument. It stays plain for a client that may route by it.
func (b *batch) hide(text string) any {
	if b.lane.client == nil {
		return text
	}
	if len(b.privates) == cap(b.privates) {
		b.privates = make([]private, 0, len(b.ops)+2)
	}
	b.privates = append(b.privates, private(text))
	return &b.privates[len(b.privates)-1]
}

// encode writes one script call as lua/dispatch.lua reads it.
func (b *batch) encode(ops []Op, mode wire.Mode) []any {
	s := b.lane.sender
	args := append(make([]any, 0, 4+wire.HeaderSize+3*len(ops)), "evalsha", s.digest)
	if len(b.calls) == 0 && !b.lane.loaded.Load() || b.reload {
		args[0], args[1] = "eval", b.hide(s.cfg.Script.Source)
	}
	undeclared := mode&wire.Undeclared != 0
	switch {
	case undeclared:
		args = append(args, 0)
	case b.scope != together && len(ops) == 1 && !ops[0].Outgoing().OneKey() && !b.lane.importing:
		// A second key that never exists makes a cluster refuse the call while the slot
		// migrates, when the lock's keys may be on two nodes.
		m := ops[0].Outgoing()
		args = append(args, 2, b.hide(m.Key), b.hide(m.Base.Of(m.Key)+":-"))
	default:
		args = b.appendKeys(append(args, len(ops)), ops)
	}
	brief := any("")
	if mode&wire.Guard != 0 {
		brief = b.guard.brief
	}
	args = append(args, mode.Arg(), b.clocks.stamp, s.prefix, s.process, brief, b.clocks.wall)
	for _, op := range ops {
		m := op.Outgoing()
		args = append(args, m.ID, b.termsOf(m))
	}
	if undeclared {
		args = b.appendKeys(args, ops)
	}
	return args
}

func (b *batch) appendKeys(args []any, ops []Op) []any {
	for _, op := range ops {
		args = append(args, b.hide(op.Outgoing().Key))
	}
	return args
}

// termsOf returns the text of the terms, which many operations of a batch share.
func (b *batch) termsOf(m *Message) any {
	w := b.worker
	if i := slices.IndexFunc(w.terms[:], func(k knownTerms) bool { return k.terms == m.Terms }); i >= 0 {
		return w.terms[i].text
	}
	text := any(m.Text())
	if m.Label != "" && b.lane.client != nil {
		hidden := private(m.Text())
		text = &hidden
	}
	w.next = (w.next + 1) % len(w.terms)
	w.terms[w.next] = knownTerms{m.Terms, text}
	return text
}

type knownTerms struct {
	terms wire.Terms
	text  any
}

// clocks are the monotonic clock and the time of day, as arguments. Both count in
// milliseconds, so the batches of one millisecond share them.
type clocks struct {
	at          clock.Instant
	stamp, wall any
}

func (s *Sender) clocksAt(now clock.Instant) *clocks {
	c, at := s.clocks.Load(), now.Floor(time.Millisecond)
	if c == nil || c.at != at {
		c = &clocks{at, wire.Stamp(at), time.Now().UnixMilli()}
		s.clocks.Store(c)
	}
	return c
}

// traffic tells when records are worth saving: in a batch of 16 operations, or
// after 256 that came at more than 5,000 a second.
type traffic struct{ busyUntil atomic.Int64 }

func (t *traffic) heavy(now clock.Instant, batch int) bool {
	const each, burst = 200 * time.Microsecond, 256
	// This is a leaky bucket. Races between workers only blur it.
	level := max(clock.Instant(t.busyUntil.Load()).Sub(now), 0) + time.Duration(batch)*each
	t.busyUntil.Store(int64(now.Add(min(level, 2*burst*each))))
	return level >= burst*each || batch >= 16
}
