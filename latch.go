package leasehold

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"strconv"
	"strings"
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
//
// After any other error it may have counted, so a second call may count again. A
// worker that repeats its call uses [Latch.Arrive].
func (l *Latch) CountDown(ctx context.Context) error {
	return l.err(l.spec.ask(ctx, wire.LatchDown, l.spec.client.session.NewID()))
}

// Round names the count that is set now, for [Latch.Arrive]. Each [Latch.TrySet] that
// succeeds starts a new round. Without a count the error is [ErrNotSet].
func (l *Latch) Round(ctx context.Context) (string, error) {
	r := l.spec.ask(ctx, wire.LatchRead, "")
	if err := l.err(r); err != nil {
		return "", err
	}
	return r.Latch.Origin + "/" + strconv.FormatInt(r.Latch.Round, 10), nil
}

// Arrive is CountDown for one worker in one round. It counts once for each worker,
// in any process, however often it is called, so it is safe to repeat after an
// error. If the latch has expired, or has been set again since that [Latch.Round],
// it counts nothing and returns [ErrNotSet].
func (l *Latch) Arrive(ctx context.Context, round, worker string) error {
	origin, number, _ := strings.Cut(round, "/")
	_, err := strconv.ParseUint(number, 10, 63)
	switch {
	case l.spec.err != nil:
		return l.spec.wrap(l.spec.err)
	case err != nil || !wire.IsOwner(origin):
		return l.spec.wrap(invalid("%.100q is not a round; pass the string that Round returned", round))
	case worker == "":
		return l.spec.wrap(invalid("the worker is empty; pass a name that tells it from the others, such as its job's id"))
	}
	receipt := sha256.Sum256([]byte(round + " " + worker))
	op := l.spec.whole().op(wire.LatchDown, l.Key(), hex.EncodeToString(receipt[:16]))
	op.Other = round
	return l.err(l.spec.run(ctx, op))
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
	w := l.spec.newWaiter(ctx, l.spec.client.now(), clock.Never)
	w.stop = l.spec.client.draining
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
