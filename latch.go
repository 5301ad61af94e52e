package leasehold

import (
	"cmp"
	"context"
	"time"
)

// A Latch is a count that processes take down, and that others wait to see at
// zero. Its names are apart from those of locks.
type Latch struct{ lock lock }

// Latch returns the latch of that name.
func (c *Client) Latch(name string) *Latch {
	l := &Latch{}
	l.lock.init(c, KindLatch, 1, nil, name)
	l.lock.targets[0].key += ":latch"
	return l
}

// TrySet sets the count unless one above zero is set, and reports whether it
// did. The latch expires after ttl, or 10 seconds after it opens if that is later.
func (l *Latch) TrySet(ctx context.Context, count int, ttl time.Duration) (bool, error) {
	ttl, err := checkDuration("the ttl", ttl)
	if count < 1 || int64(count) > maxSize {
		err = invalid("the count is %d; it must be from 1 to %d", count, maxSize)
	}
	if err = cmp.Or(l.lock.err, err); err != nil {
		return false, l.lock.wrap(err)
	}
	c := l.lock.client
	r := c.inquire(ctx, 1, func(int) *call {
		k := newCall(verbLatchSet, claim{&l.lock, int64(count)}, l.Key(), c.newID())
		k.ttl = ttl
		return k
	})[0]
	return r.code == codeOK, l.lock.wrap(r.err)
}

// CountDown takes one from the count, once however often the request has to be
// sent. At zero it does nothing. Without a count it returns [ErrNotSet].
func (l *Latch) CountDown(ctx context.Context) error {
	return l.err(l.lock.ask(ctx, verbLatchDown, l.lock.client.newID()))
}

// Count returns the count, or [ErrNotSet].
func (l *Latch) Count(ctx context.Context) (int, error) {
	r := l.lock.ask(ctx, verbLatchRead, "")
	return int(r.a), l.err(r)
}

// Wait returns nil once the count is zero. A latch that expires first, or was
// never set, has not opened: the error is [ErrNotSet].
func (l *Latch) Wait(ctx context.Context) error {
	if l.lock.err != nil {
		return l.lock.wrap(l.lock.err)
	}
	c, w := l.lock.client, waiter{lock: &l.lock, ctx: ctx}
	var first reply
	return l.lock.wrap(w.await(ctx, never, func(deadline instant) error {
		k := newCall(verbLatchRead, l.lock.whole(), l.Key(), "")
		w.mark()
		c.ask(ctx, c.closed, deadline, k)
		r := k.outcome()
		if err := l.err(r); err != nil {
			return err
		}
		if first.code == 0 {
			first = r
		}
		switch count, round, origin := r.a, r.b, r.texts[0]; {
		case origin != first.texts[0]: // it expired, and was set anew
			return ErrNotSet
		case count == 0 || round > first.b: // only an open latch gets a new round
			return nil
		}
		w.watch(l.Key(), l.Key(), -1)
		return ErrBusy
	}))
}

// Key returns the Redis key of the latch's hash.
func (l *Latch) Key() string { return l.lock.targets[0].key }

func (l *Latch) err(r reply) error {
	if r.err == nil && r.code == codeGone {
		return l.lock.wrap(ErrNotSet)
	}
	return l.lock.wrap(r.err)
}
