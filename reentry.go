package leasehold

import (
	"context"
	"errors"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// find returns the part through which the chain of holds from h has a name, or
// nil. Only the innermost hold of the name counts, released or not.
func (c *Client) find(h *Hold, name string) *part {
	for ; h != nil; h = h.outer {
		if h.lock.client == c && h.lock.kind != KindSemaphore {
			if i := h.index(name); i >= 0 {
				return &h.parts[i]
			}
		}
	}
	return nil
}

// holdCount is the depth of the owner through which ctx holds the lock, or 0.
func (s *spec) holdCount(ctx context.Context) int {
	c := s.client
	p := c.find(holdOf(ctx), s.targets[0].name)
	if p == nil || p.hold.lock.kind != s.kind || p.hold.Err() != nil {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return int(p.lease.depth)
}

// reenter takes the names that the caller's context already holds, and lists
// the others as fresh.
func (a *acquisition) reenter() error {
	c, h := a.client, a.hold
	a.fresh = h.list[:0]
	var entered []*part
	for i := range h.parts {
		p := &h.parts[i]
		if a.outer != nil && a.kind != KindSemaphore {
			if err := a.enter(p, c.find(a.outer, p.target.name)); err != nil {
				return &LockError{a.kind, p.target.name, err}
			}
		}
		if p.parent == nil {
			a.fresh = append(a.fresh, p)
		} else {
			entered = append(entered, p)
		}
	}
	if entered == nil {
		return nil
	}

	// Renewal follows the outermost hold, so only a lease that the caller chose adds
	// to the time left. AutoRenew is zero.
	ttl := min(a.ttl, clock.Longest)
	var ops []*store.Op
	c.mu.Lock()
	for _, p := range entered {
		p.lease.ask(max(ttl, a.minHold), c.now())
		op := p.lease.reentryOp(max(ttl, a.minHold))
		op.Awaited = a.minHold > 0
		ops = store.Append(ops, op)
	}
	c.mu.Unlock()
	return c.update(a.ctx, a.waiter.deadline(), entered, ops, ttl)
}

// enter makes p a child of parent, unless parent is nil or released.
func (a *acquisition) enter(p, parent *part) error {
	if parent == nil {
		return nil
	}
	c := a.client
	turn, err := a.admit(p, parent, false)
	if turn == nil {
		return err
	}
	// Goroutines that share a held context still exclude each other.
	select {
	case turn <- struct{}{}:
	default:
		if err := c.usable(a.ctx); err != nil {
			return err
		}
		if c.now() >= a.waiter.until {
			return errSibling
		}
		a.waiter.report()
		timer := time.NewTimer(a.waiter.until.Sub(c.now()))
		defer timer.Stop()
		select {
		case turn <- struct{}{}:
		case <-timer.C:
			return errSibling
		case <-a.ctx.Done():
			return fault.Ended(a.ctx)
		case <-c.closed:
			return ErrClosed
		}
	}
	if _, err = a.admit(p, parent, true); p.parent == nil {
		<-turn
	}
	return err
}

// admit joins p to its parent's lease, or returns the turn that it needs first.
func (a *acquisition) admit(p, parent *part, hasTurn bool) (chan struct{}, error) {
	c, l := a.client, parent.lease
	var over losses
	defer over.tell()
	c.mu.Lock()
	defer c.mu.Unlock()
	err := parent.hold.state(c.now(), &over)
	outer := l.root.lock
	switch {
	case parent.hold.released:
		return nil, nil
	case errors.Is(err, ErrLost):
		return nil, err
	case outer.kind != a.kind:
		return nil, wire.ErrShape(outer.shape())
	case l.shared() && !a.shared():
		return nil, invalid("a read hold cannot be upgraded; release it, then take the write lock")
	case a.fenced && !a.shared() && l.token == 0:
		return nil, invalid("the hold being re-entered has no token; take the outermost one with Fenced too")
	case !l.shared() && !hasTurn:
		if parent.turn == nil {
			parent.turn = make(chan struct{}, 1)
		}
		return parent.turn, nil
	}
	if l.inner == nil {
		l.inner = map[*Hold]struct{}{}
	}
	l.inner[p.hold] = struct{}{}
	l.depth++
	if !a.shared() {
		l.exclusive++
	}
	parent.hold.children++
	p.lease, p.parent, p.counted, p.hasTurn = l, parent, true, hasTurn
	return nil, nil
}

// finish appends the holds that are now over: released, as are their inner
// holds. Client.mu is held.
func (h *Hold) finish(done []*Hold) []*Hold {
	if !h.released || h.children > 0 {
		return done
	}
	done = append(done, h)
	for i := range h.parts {
		if parent := h.parts[i].parent; parent != nil {
			if h.parts[i].hasTurn {
				<-parent.turn
			}
			parent.hold.children--
			done = parent.hold.finish(done)
		}
	}
	return done
}
