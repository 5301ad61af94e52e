package leasehold

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/store"
)

// A Hold is one acquisition of a lock: the thing to release. It is safe for
// concurrent use.
type Hold struct {
	lock   lock
	ctx    holdContext
	cancel context.CancelCauseFunc
	outer  *Hold  // The nearest hold up the context chain, of any lock.
	parts  []part // There is one for each target.
	one    [1]part
	list   [1]*part // Room for the acquisition's list of fresh parts.

	// The rest is guarded by Client.mu.
	since    clock.Instant // When it was granted, or 0 until then.
	lost     error
	wanted   chan struct{} // It is nil until Wanted is called.
	children int32         // How many inner holds are not over.
	released bool
}

// A part is a hold's share in one name. Its lease is its own or, if it has a
// parent, the one that it re-enters.
type part struct {
	hold    *Hold
	target  *target
	lease   *lease
	parent  *part
	counted bool          // It counts in the lease's depth.
	pinned  bool          // It counts in the lease's pins.
	hasTurn bool          // It has filled its parent's turn.
	turn    chan struct{} // It is full while an exclusive part has a child.
}

// A holdContext carries its hold down the call chain.
type holdContext struct {
	context.Context
	hold *Hold
}

type holdKey struct{}

func (c *holdContext) Value(key any) any {
	if key == (holdKey{}) {
		return c.hold
	}
	return c.Context.Value(key)
}

func holdOf(ctx context.Context) *Hold {
	h, _ := ctx.Value(holdKey{}).(*Hold)
	return h
}

// WithoutHolds returns a context that is ctx without its holds, so that it re-enters
// no lock. Give it to a goroutine that runs on beside the holder, or after it:
//
//	go work(leasehold.WithoutHolds(context.WithoutCancel(ctx)))
//
// Otherwise that goroutine would enter the lock while its parent is still inside.
func WithoutHolds(ctx context.Context) context.Context {
	return &holdContext{Context: ctx}
}

func newHold(ctx context.Context, l lock) *Hold {
	h := &Hold{lock: l, outer: holdOf(ctx)}
	h.ctx.hold = h
	if l.untilUnlock {
		ctx = context.WithoutCancel(ctx)
	}
	h.ctx.Context, h.cancel = context.WithCancelCause(ctx)
	h.parts = h.one[:]
	if len(l.targets) > 1 {
		h.parts = make([]part, len(l.targets))
	}
	for i := range h.parts {
		h.parts[i] = part{hold: h, target: &l.targets[i]}
	}
	return h
}

// start readies a part's own lease for the watchdog. Client.mu is held.
func (p *part) start(length time.Duration, u upkeep) {
	l := p.lease
	l.length, l.renewed, l.depth, p.counted = length, u != fixed, 1, true
	if !l.shared() {
		l.exclusive = 1
	}
	p.pin(u == untilReleased)
	if l.state == held {
		l.renewAt = l.renewalAfter(min(l.heard, l.expiry.Add(-length))) // One that was taken over may be part used.
	}
}

// pin says whether the part has its lease renewed past the end of its context.
// Client.mu is held.
func (p *part) pin(pinned bool) {
	switch {
	case pinned && !p.pinned:
		p.lease.pins++
	case !pinned && p.pinned:
		p.lease.pins--
	}
	p.pinned = pinned
}

// index returns the place of a name among the parts, or -1.
func (h *Hold) index(name string) int {
	i, found := slices.BinarySearchFunc(h.lock.targets, name, func(t target, name string) int { return strings.Compare(t.name, name) })
	if !found {
		return -1
	}
	return i
}

var errNilHold = fmt.Errorf("%w: the hold is nil", ErrNotHeld)

// empty reports whether h is nil or the zero Hold, neither of which holds anything.
func (h *Hold) empty() bool { return h == nil || h.parts == nil }

// Err returns nil while the lock is held, by this process's clock. After that it
// returns [ErrLost], or [ErrNotHeld] if the hold was released in time. It does
// no I/O, and goes on telling after the hold's context has ended.
func (h *Hold) Err() error {
	if h.empty() {
		return fmt.Errorf("leasehold: %w", errNilHold)
	}
	c := h.lock.client
	var over losses
	defer over.tell()
	c.mu.Lock()
	defer c.mu.Unlock()
	return h.state(c.now(), &over)
}

// state is Err with Client.mu held. It does not wait for the watchdog to see
// that a deadline has passed.
func (h *Hold) state(now clock.Instant, over *losses) error {
	if h.released {
		return cmp.Or(h.lost, h.lock.wrap(errReleased))
	}
	for i := range h.parts {
		if p := &h.parts[i]; p.counted {
			if err := p.lease.failure(now); err != nil {
				over.add(p.lease, err)
			}
		}
	}
	return h.lost
}

// Until returns the time up to which the lock is held if it is never renewed
// again. It is the zero time once the hold is released or lost. A failover can end
// the hold sooner, and its context then ends in time.
//
// For a few milliseconds after a hand-off, a lease of 3 seconds or more rests on
// a reservation, and Until is 2 to 3 seconds away. [Hold.Extend] settles that at once.
func (h *Hold) Until() time.Time {
	if h.Err() != nil {
		return time.Time{}
	}
	c, until := h.lock.client, clock.Never
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range h.parts {
		until = min(until, h.parts[i].lease.promised())
	}
	return c.session.Clock.Time(until)
}

// Token returns the fencing token of an exclusive hold on a [Fenced] lock, or 0.
// It is above that of every earlier owner, and the same on re-entry. Send it with
// each write, and have the store refuse one below the highest that it has seen.
func (h *Hold) Token() int64 {
	if h.empty() || len(h.parts) > 1 {
		return 0
	}
	c, l := h.lock.client, h.parts[0].lease
	c.mu.Lock()
	defer c.mu.Unlock()
	if h.lock.shared() && l.shared() {
		return 0
	}
	return l.token
}

// TokenFrom returns the [Hold.Token] of the innermost fenced hold that ctx
// derives from, and whether there is one.
func TokenFrom(ctx context.Context) (int64, bool) {
	for h := holdOf(ctx); h != nil; h = h.outer {
		if token := h.Token(); token != 0 {
			return token, true
		}
	}
	return 0, false
}

// Extend makes the lock last at least lease from now; it never shortens it.
// [AutoRenew] stands for the lease of [WithLease], once. A fixed lease stays
// fixed, and a renewed one renewed.
func (h *Hold) Extend(ctx context.Context, lease time.Duration) error {
	if err := h.Err(); err != nil {
		return err
	}
	_, err := checkOptional("the lease", lease)
	if err == nil {
		err = h.extend(ctx, h.allParts(), h.lock.client.resolve(lease), 0)
	}
	return h.lock.wrap(err)
}

func (h *Hold) allParts() []*part {
	parts := make([]*part, len(h.parts))
	for i := range parts {
		parts[i] = &h.parts[i]
	}
	return parts
}

// extend gives the parts at least ttl, and keeps others out for at least keep. That
// must hold with no holder to tell, so the replicas are waited for.
func (h *Hold) extend(ctx context.Context, parts []*part, ttl, keep time.Duration) error {
	c, ops := h.lock.client, make([]*store.Op, len(parts))
	c.mu.Lock()
	for i, p := range parts {
		ops[i] = p.lease.extendOp(max(ttl, keep), c.now())
		ops[i].Awaited = keep > 0
	}
	c.mu.Unlock()
	return c.update(ctx, c.now().Add(c.timeout), parts, ops, ttl)
}

// update runs one Op for each part, which is to leave its lease at least ttl, and
// takes in the replies.
func (c *Client) update(ctx context.Context, deadline clock.Instant, parts []*part, ops []*store.Op, ttl time.Duration) error {
	err := c.usable(ctx)
	if err != nil {
		return err
	}
	c.store.Do(ctx, c.closed, deadline, ops)
	for i, op := range ops {
		reply := op.Outcome()
		if parts[i].lease.wroteDepth(&reply); reply.Err == nil {
			reply.Err = c.hear(parts[i].lease, ttl, &reply)
		}
		if err == nil || errors.Is(reply.Err, ErrLost) {
			err = reply.Err
		}
	}
	return err
}
