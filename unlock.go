package leasehold

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/testhook"
	"github.com/leasehold/leasehold/internal/wire"
)

// Unlock releases the hold, as its lock's Unlock, RUnlock or Release does.
//
// It works after the hold's context has ended and after [Client.Close], and
// takes at most [WithTimeout]. It returns [ErrLost] if the lock was lost before,
// and [ErrUnavailable] if Redis could not be told. The release then goes on in the
// background for as long as the lease could last. Both errors are logged too, since
// defer drops errors.
func (h *Hold) Unlock() error {
	if h.empty() {
		return h.Err()
	}
	c := h.lock.client
	c.calls.Add(1)
	ops, err := h.release()
	if len(ops) > 0 {
		c.store.Do(context.Background(), nil, c.now().Add(c.timeout), ops)
	}
	c.calls.Add(-1)
	if errors.Is(err, ErrNotHeld) {
		return err
	}
	parts := h.parts
	for _, op := range ops {
		for parts[0].lease.ID != op.ID { // Some parts need no Op.
			parts = parts[1:]
		}
		l, last := parts[0].lease, op.Verb == wire.Release
		reply := op.Outcome()
		l.wroteDepth(&reply)
		if reply.Err == nil && reply.Code == wire.Gone && !errors.Is(err, ErrLost) && c.vanished(l, last, &reply) {
			err = l.error(errVanished)
			c.mu.Lock()
			h.lost = err
			c.mu.Unlock()
			h.reportLoss(err)
		}
		err = cmp.Or(err, h.lock.wrap(reply.Err))
	}
	if err != nil {
		c.log().ErrorContext(&h.ctx, "leasehold: unlock failed", "lock", h.lock.name(), "error", err)
	}
	if c.observers != nil {
		h.lock.emit(&h.ctx, Event{Type: EventReleased, Duration: c.now().Sub(h.since), Err: err})
	}
	return err
}

// vanished reports whether a release that has found no owner shows that the lock was lost.
func (c *Client) vanished(l *lease, last bool, reply *store.Reply) bool {
	if !last { // An inner release may simply have been overtaken by the last.
		return errors.Is(c.hear(l, 0, reply), ErrLost)
	}
	// The lease was still good when Unlock was called. If it has run out since, that
	// explains why the owner is gone, and the work was protected to its end.
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now() < l.promised()
}

// unlock is Unlock for a hold that must be of this lock, and of this side of it.
func (l lock) unlock(h *Hold) error {
	var err error
	switch {
	case h.empty():
		return l.wrap(errNilHold)
	case h.lock.client != l.client || h.lock.kind != l.kind || !slices.Equal(h.lock.targets, l.targets):
		err = fmt.Errorf("%w: the hold is of %s %.256q, or of another Client", ErrNotHeld, h.lock.kind, h.lock.name())
	case h.lock.shared() != l.shared():
		err = fmt.Errorf("%w: release a read hold with RUnlock, and a write hold with Unlock", ErrNotHeld)
	default:
		return h.Unlock()
	}
	err = l.wrap(err)
	l.client.log().Error("leasehold: unlock failed", "lock", l.name(), "error", err)
	return err
}

// release ends the hold in this process, and returns the Ops that end it in Redis.
// Contexts end here, before anyone else can be let in. The error is that of the
// hold just before.
func (h *Hold) release() (ops []*store.Op, err error) {
	c := h.lock.client
	var over losses
	c.mu.Lock()
	if h.released {
		c.mu.Unlock()
		return nil, h.lock.wrap(errReleased)
	}
	now := c.now()
	err = h.state(now, &over)
	h.released = true
	for i := range h.parts {
		if op := h.parts[i].release(now); op != nil {
			ops = store.Append(ops, op)
		}
	}
	var one [1]*Hold
	finished := h.finish(one[:0])
	c.mu.Unlock()
	if err != nil {
		h.cancel(err) // Whoever found the loss may not have told yet.
	}

	over.tell()
	for _, h := range finished {
		h.cancel(nil)
	}
	return ops, err
}

// release takes the part out of its lease, and returns the Op that tells Redis, if
// one is needed. Client.mu is held.
func (p *part) release(now clock.Instant) *store.Op {
	l := p.lease
	if l == nil {
		return nil
	}
	if p.counted {
		l.depth--
		if !p.hold.lock.shared() {
			l.exclusive--
		}
		p.pin(false)
		delete(l.inner, p.hold)
	}
	switch {
	case l.depth == 0:
		l.state = released
		p.hold.lock.client.watchdog.remove(l)
		return l.releaseOp(now)
	case l.state == lost:
		return nil
	}
	l.downgrade(now)
	return l.reentryOp(0)
}

// reportLoss tells the log and the Observers, without waiting for either.
func (h *Hold) reportLoss(err error) {
	c := h.lock.client
	c.mu.Lock()
	since, unreleased := h.since, !h.released
	c.mu.Unlock()
	if since == 0 {
		return
	}
	held := c.now().Sub(since)
	c.reporter.post(true, func() {
		// Work that ignores its context may be running on, and its Unlock may never come.
		if unreleased && errors.Is(err, errExpired) {
			c.log().WarnContext(&h.ctx, "leasehold: a lease ran out before Unlock", "lock", h.lock.name(), "error", err)
		}
		h.lock.emit(&h.ctx, Event{Type: EventLost, Duration: held, Err: err})
	})
}

func init() {
	testhook.DropMinHold = func(hold any) {
		h := hold.(*Hold)
		h.lock.client.mu.Lock()
		defer h.lock.client.mu.Unlock()
		for i := range h.parts {
			h.parts[i].lease.keepUntil = 0
		}
	}
}
