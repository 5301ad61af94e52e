package leasehold

import (
	"context"
	"errors"
	"time"
)

// find returns the part through which the chain of holds from h has a name, or
// nil. Only the innermost hold of the name counts, released or not.
func (c *Client) find(h *Hold, name string) *part {
	for ; h != nil; h = h.outer {
		if h.claim.client == c && h.claim.kind != KindSemaphore {
			if i := h.index(name); i >= 0 {
				return &h.parts[i]
			}
		}
	}
	return nil
}

// holdCount is the depth of the owner through which ctx holds the lock, or 0.
func (l *lock) holdCount(ctx context.Context) int {
	c := l.client
	p := c.find(holdOf(ctx), l.targets[0].name)
	if p == nil || p.hold.claim.kind != l.kind || p.hold.Err() != nil {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return int(p.grant.depth)
}

// reenter takes the names that the caller's context already holds, and lists
// the others as missing.
func (a *acquisition) reenter() error {
	c, h := a.client, a.hold
	var parts []*part
	for i := range h.parts {
		p := &h.parts[i]
		if h.outer != nil && a.kind != KindSemaphore && a.resumes == nil {
			if err := a.enter(p, c.find(h.outer, p.target.name)); err != nil {
				return &lockError{a.kind, p.target.name, err}
			}
		}
		if p.parent == nil {
			a.missing = append(a.missing, p)
		} else {
			parts = append(parts, p)
		}
	}
	if parts == nil {
		return nil
	}

	// Renewal follows the outermost hold, so only a lease that the caller chose
	// adds to the time left.
	var lease time.Duration
	if a.explicit {
		lease = a.lease
	}
	calls := make([]*call, len(parts))
	c.mu.Lock()
	for i, p := range parts {
		calls[i] = p.grant.depthCall(max(lease, a.minHold))
	}
	c.mu.Unlock()
	return c.confirm(a.ctx, a.waiter.deadline(c.now(), a.until), parts, calls, lease)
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
		if c.now() >= a.until {
			return ErrBusy
		}
		a.waiter.began()
		timer := time.NewTimer(a.until.sub(c.now()))
		defer timer.Stop()
		select {
		case turn <- struct{}{}:
		case <-timer.C:
			return ErrBusy
		case <-a.ctx.Done():
			return ended(a.ctx)
		case <-c.closed:
			return ErrClosed
		}
	}
	if _, err = a.admit(p, parent, true); p.parent == nil {
		<-turn
	}
	return err
}

// admit joins p to its parent's grant, or returns the turn that it needs first.
func (a *acquisition) admit(p, parent *part, hasTurn bool) (chan struct{}, error) {
	c, g := a.client, parent.grant
	var lost losses
	defer lost.tell()
	c.mu.Lock()
	defer c.mu.Unlock()
	err := parent.hold.state(c.now(), &lost)
	held := g.root.claim
	switch {
	case parent.hold.released:
		return nil, nil
	case errors.Is(err, ErrLost):
		return nil, err
	case held.kind != a.kind:
		return nil, errShape(string(held.kind))
	case held.shared() && !a.shared():
		return nil, invalid("a read hold cannot be upgraded; release it, then take the write lock")
	case a.fenced && !a.shared() && g.token == 0:
		return nil, invalid("the hold being re-entered has no token; take the outermost one with Fenced too")
	case !held.shared() && !hasTurn:
		if parent.turn == nil {
			parent.turn = make(chan struct{}, 1)
		}
		return parent.turn, nil
	}
	if g.inner == nil {
		g.inner = map[*Hold]struct{}{}
	}
	g.inner[p.hold] = struct{}{}
	g.depth++
	parent.hold.children++
	p.grant, p.parent, p.counted = g, parent, true
	return nil, nil
}

// depthCall writes the depth to Redis, and the record if there is none. Client.mu is held.
func (g *grant) depthCall(ttl time.Duration) *call {
	k := g.call(verbDepth, ttl)
	g.seq++
	k.seq, k.depth, k.label = g.seq, g.depth, g.root.claim.label
	return k
}

// finish appends the holds that are now over: released, as are their inner
// holds. Client.mu is held.
func (h *Hold) finish(over []*Hold) []*Hold {
	if !h.released || h.children > 0 {
		return over
	}
	over = append(over, h)
	for i := range h.parts {
		if parent := h.parts[i].parent; parent != nil {
			if parent.turn != nil {
				<-parent.turn // never blocks: this part filled it
			}
			parent.hold.children--
			over = parent.hold.finish(over)
		}
	}
	return over
}
