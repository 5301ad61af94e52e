package leasehold

import (
	"cmp"
	"context"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wake"
	"github.com/leasehold/leasehold/internal/wire"
)

// A Latch is a count that processes take down, and that others wait to see at
// zero. Its names are apart from those of locks.
type Latch struct{ spec spec }

// Latch returns the latch of that name.
func (c *Client) Latch(name string) *Latch {
	l := &Latch{}
	l.spec.init(c, KindLatch, 1, nil, name)
	l.spec.targets[0].key = wire.LatchKey(l.spec.targets[0].key)
	return l
}

// TrySet sets the count unless one above zero is set, and reports whether it
// did. The latch expires after ttl, or 10 seconds after it opens if that is later.
func (l *Latch) TrySet(ctx context.Context, count int, ttl time.Duration) (bool, error) {
	ttl, err := checkDuration("the ttl", ttl)
	if count < 1 || int64(count) > maxSize {
		err = invalid("the count is %d; it must be from 1 to %d", count, maxSize)
	}
	if err = cmp.Or(l.spec.err, err); err != nil {
		return false, l.spec.wrap(err)
	}
	op := lock{&l.spec, int64(count)}.op(wire.LatchSet, l.Key(), l.spec.client.session.NewID())
	op.TTL = ttl
	r := l.spec.run(ctx, op)
	return r.Code == wire.OK, r.Err
}

// CountDown takes one from the count, once however often the request has to be
// sent. At zero it does nothing. Without a count it returns [ErrNotSet].
func (l *Latch) CountDown(ctx context.Context) error {
	return l.err(l.spec.ask(ctx, wire.LatchDown, l.spec.client.session.NewID()))
}

// Count returns the count, or [ErrNotSet].
func (l *Latch) Count(ctx context.Context) (int, error) {
	r := l.spec.ask(ctx, wire.LatchRead, "")
	if err := l.err(r); err != nil {
		return 0, err
	}
	return int(r.Latch.Count), nil
}

// Wait returns nil once the count is zero. A latch that expires first, or was
// never set, has not opened: the error is [ErrNotSet].
func (l *Latch) Wait(ctx context.Context) error {
	if l.spec.err != nil {
		return l.spec.wrap(l.spec.err)
	}
	w := l.spec.newWaiter(ctx, clock.Never)
	var first *wire.LatchState
	return l.spec.wrap(w.await(func() error {
		w.Mark()
		r := l.spec.ask(ctx, wire.LatchRead, "")
		if err := l.err(r); err != nil {
			return err
		}
		switch first = cmp.Or(first, r.Latch); {
		case r.Latch.Origin != first.Origin: // It expired, and was set anew.
			return ErrNotSet
		case r.Latch.Count == 0 || r.Latch.Round > first.Round: // Only an open latch gets a new round.
			return nil
		}
		w.Watch(wake.Watch{Key: l.Key(), Channel: l.Key(), Due: -1})
		return ErrBusy
	}))
}

// Key returns the Redis key of the latch's hash.
func (l *Latch) Key() string { return l.spec.targets[0].key }

func (l *Latch) err(r store.Reply) error {
	if r.Err == nil && r.Code == wire.Gone {
		return l.spec.wrap(ErrNotSet)
	}
	return l.spec.wrap(r.Err)
}
