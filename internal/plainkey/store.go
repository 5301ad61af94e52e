// Package plainkey shares mutexes with the libraries whose lock is one string key.
//
// Each owner holds two keys: the lock's hash, which keeps leasehold's own clients out
// and in order, and the plain key, which keeps the other libraries out. Each Op on
// the hash gets a twin on the plain key, in the same round trip.
package plainkey

import (
	"context"
	"sync/atomic"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// A Store runs Ops on mutexes that also hold a plain key.
type Store struct {
	store.Store
	session *store.Session
	keyOf   func(hashKey string) string
	turns   turns
}

// NewStore wraps a Store. keyOf returns the plain key that goes with a lock's hash.
func NewStore(inner store.Store, session *store.Session, keyOf func(hashKey string) string) *Store {
	return &Store{Store: inner, session: session, keyOf: keyOf}
}

// Refuses implements store.Store.
func (s *Store) Refuses(verb *wire.Verb, kind string, fenced bool) error {
	const instead = "use a second Client without WithPlainKeys, for names that only leasehold uses"
	switch {
	case kind != wire.Mutex:
		return fault.Invalid("a %s cannot be shared through a plain key; %s", kind, instead)
	case fenced:
		return fault.Invalid("the other libraries' holders get no fencing token; %s", instead)
	case verb == wire.Resume:
		return fault.Invalid("a hold on a plain key cannot be handed over; %s", instead)
	}
	return s.Store.Refuses(verb, kind, fenced)
}

// Do implements store.Store. The Ops of one call are all takes, all looks, or all
// about what their owners have.
func (s *Store) Do(ctx context.Context, stop <-chan struct{}, deadline clock.Instant, ops []*store.Op) {
	c := call{s, ctx, stop, deadline}
	switch ops[0].Verb {
	case wire.Take:
		c.take(ops)
	case wire.Peek, wire.Inspect:
		c.look(ops)
	case wire.Force, wire.Break:
		c.force(ops[0])
	default:
		for i, twin := range c.both(ops, s.follow) {
			if twin != nil {
				merge(ops[i].Reply(), twin.Outcome())
			}
		}
	}
}

// Send implements store.Store.
func (s *Store) Send(ops []*store.Op) {
	all := make([]*store.Op, 0, 2*len(ops))
	for _, op := range ops {
		all = append(all, op)
		if twin := s.follow(op); twin != nil {
			all = append(all, twin)
			join(op, twin)
		}
	}
	s.Store.Send(all)
}

// A call is one use of Do.
type call struct {
	*Store
	ctx      context.Context
	stop     <-chan struct{}
	deadline clock.Instant
}

func (c call) do(ops ...*store.Op) { c.Store.Store.Do(c.ctx, c.stop, c.deadline, ops) }

// both runs the Ops and their twins in one round trip. It returns the twins, with nil
// for an Op that has none.
func (c call) both(ops []*store.Op, twinOf func(*store.Op) *store.Op) []*store.Op {
	room := make([]*store.Op, 3*len(ops))
	twins, all := room[:len(ops)], room[len(ops):len(ops)]
	for i, op := range ops {
		all = append(all, op)
		if twins[i] = twinOf(op); twins[i] != nil {
			all = append(all, twins[i])
		}
	}
	c.do(all...)
	return twins
}

// twin returns an Op on a plain key. The other libraries know no grace, so the
// replicas are waited for.
func (s *Store) twin(verb *wire.Verb, op *store.Op, key string, owner *store.Owner) *store.Op {
	twin := s.session.NewOp(wire.Terms{Verb: verb, Shape: wire.PlainKey, Weight: 1, TTL: op.TTL}, key, "")
	twin.Awaited, twin.Patience, twin.Deadline, twin.Persist = true, op.Patience, op.Deadline, op.Persist
	if twin.Owner = owner; owner != nil {
		twin.ID = owner.ID
	}
	return twin
}

// follow returns the twin of an Op that renews, checks or releases, or nil if its owner
// has no plain key.
func (s *Store) follow(op *store.Op) *store.Op {
	if op.Owner == nil || op.Owner.Companion == nil || op.Owner.Companion.Owner == nil {
		return nil
	}
	companion := op.Owner.Companion
	if op.Verb != wire.Release {
		return s.twin(wire.Renew, op, companion.Key, companion.Owner)
	}
	if companion.Since != 0 {
		s.turns.released(companion.Key, companion.Since, s.session.Clock.Now())
	}
	return s.twin(wire.Release, op, companion.Key, companion.Owner)
}

// merge makes the reply on the hash promise no more than that of its twin.
func merge(reply *store.Reply, twin store.Reply) {
	switch {
	case reply.Err == nil && reply.Code != wire.OK:
	case twin.Err != nil:
		reply.Err = twin.Err
	case twin.Code != wire.OK:
		reply.Code, reply.Err = twin.Code, nil
	default:
		reply.Sent = min(reply.Sent, twin.Sent)
	}
}

// join holds an Op's reply back from its Then until the twin has one too.
func join(op, twin *store.Op) {
	then := op.Then
	if then == nil {
		return
	}
	var replies atomic.Int32
	op.Then = func(*store.Op) {
		if replies.Add(1) == 2 {
			merge(op.Reply(), twin.Outcome())
			then(op)
		}
	}
	twin.Then = op.Then
}
