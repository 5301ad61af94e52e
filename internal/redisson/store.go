package redisson

import (
	"context"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// A Store runs Ops on locks that Redisson shares.
type Store struct {
	store.Store
	courtesy courtesy
}

// NewStore wraps the Store of one server. listens reports whether this Client is
// one of a channel's subscribers.
func NewStore(inner store.Store, c clock.Clock, listens func(channel string) bool) *Store {
	return &Store{Store: inner, courtesy: courtesy{clock: c, listens: listens}}
}

// translate puts Ops in Redisson's terms. Java knows no queue, so waiters are woken
// by an announcement, and race. It knows no grace either, so the replicas are waited for.
func translate(ops []*store.Op) {
	for _, op := range ops {
		op.Base, op.Channel, op.Awaited = base(op.Key), channelPattern(op.Key, op.Kind), true
		op.Flags = op.Flags&^wire.Queue | wire.Announce
	}
}

// Send implements store.Store.
func (s *Store) Send(ops []*store.Op) {
	translate(ops)
	s.Store.Send(ops)
}

// Do implements store.Store.
func (s *Store) Do(ctx context.Context, stop <-chan struct{}, deadline clock.Instant, ops []*store.Op) {
	translate(ops)
	if first := ops[0]; first.Until > 0 && s.courtesy.clock.Now() < first.Until {
		s.courtesy.yield(ctx, stop, first.Key, deadline)
	}
	for _, op := range ops {
		if op.Verb == wire.Release {
			s.courtesy.releasing(op.Key)
		}
	}
	s.Store.Do(ctx, stop, deadline, ops)
	for _, op := range ops {
		if op.Verb == wire.Release {
			s.courtesy.released(op.Key, op.Kind, op.Reply().Listeners)
		}
	}
}

// Refuses implements store.Store.
func (s *Store) Refuses(_ *wire.Verb, kind string, fenced bool) error {
	switch {
	case kind == wire.Semaphore || kind == wire.Latch:
		return fault.Invalid("a %s is not shared with Redisson's; use a second Client without WithRedisson, from Go only", kind)
	case fenced:
		return fault.Invalid("fencing tokens are not shared with Redisson; use a second Client without WithRedisson, from Go only")
	}
	return nil
}
