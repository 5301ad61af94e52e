package leasehold

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A Hold is one acquisition of a lock: the thing to release. It is safe for
// concurrent use.
type Hold struct {
	claim  claim
	ctx    holdContext
	cancel context.CancelCauseFunc
	outer  *Hold  // the nearest hold up the context chain, of any lock
	parts  []part // by target
	one    [1]part
	list   [1]*part // room for the acquisition's list of missing parts

	// Guarded by Client.mu.
	since    instant // when it was granted; 0 until then
	lost     error
	children int32 // inner holds that are not over
	pinned   bool
	released bool
}

// A part is a hold's share in one name. Its grant is its own, or with a parent
// the one that it re-enters.
type part struct {
	hold    *Hold
	target  *target
	grant   *grant
	parent  *part
	counted bool          // in the grant's depth
	turn    chan struct{} // full while an exclusive part has a child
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

func newHold(ctx context.Context, cl claim) *Hold {
	h := &Hold{claim: cl, outer: holdOf(ctx)}
	h.ctx.hold = h
	h.ctx.Context, h.cancel = context.WithCancelCause(ctx)
	h.parts = h.one[:]
	if len(cl.targets) > 1 {
		h.parts = make([]part, len(cl.targets))
	}
	for i := range h.parts {
		h.parts[i] = part{hold: h, target: &cl.targets[i]}
	}
	return h
}

// index returns the place of a name among the parts, or -1.
func (h *Hold) index(name string) int {
	i, found := slices.BinarySearchFunc(h.claim.targets, name, func(t target, name string) int { return strings.Compare(t.name, name) })
	if !found {
		return -1
	}
	return i
}

var errNilHold = fmt.Errorf("%w: the hold is nil", ErrNotHeld)

// Err returns nil while the lock is held, by this process's clock. After that it
// returns [ErrLost], or [ErrNotHeld] if the hold was released in time. It does
// no I/O, and goes on telling after the hold's context has ended.
func (h *Hold) Err() error {
	if h == nil {
		return fmt.Errorf("leasehold: %w", errNilHold)
	}
	c := h.claim.client
	var lost losses
	defer lost.tell()
	c.mu.Lock()
	defer c.mu.Unlock()
	return h.state(c.now(), &lost)
}

// state is Err with Client.mu held. It does not wait for the watchdog to see
// that a deadline has passed.
func (h *Hold) state(now instant, lost *losses) error {
	if h.released {
		return cmp.Or(h.lost, h.claim.wrap(errReleased))
	}
	for i := range h.parts {
		if p := &h.parts[i]; p.counted {
			if err := p.grant.failure(now); err != nil {
				lost.add(p.grant, err)
			}
		}
	}
	return h.lost
}

// Until returns the time up to which the lock is held if it is never renewed
// again. It is the zero time once the hold is released or lost.
//
// For a few milliseconds after a hand-off, a lease of 3 seconds or more rests on
// a reservation, and Until is 2 to 3 seconds away. [Hold.Extend] settles that at once.
func (h *Hold) Until() time.Time {
	if h.Err() != nil {
		return time.Time{}
	}
	c, until := h.claim.client, never
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range h.parts {
		until = min(until, h.parts[i].grant.deadline)
	}
	return c.start.Add(time.Duration(until))
}

// Token returns the fencing token of an exclusive hold on a [Fenced] lock, or 0.
// It is above that of every earlier owner, and the same on re-entry. Send it with
// each write, and have the store refuse one below the highest that it has seen.
func (h *Hold) Token() int64 {
	if h == nil || len(h.parts) > 1 {
		return 0
	}
	return h.parts[0].grant.token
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
	lease, err := h.claim.check(lease)
	if err == nil {
		err = h.extend(ctx, h.allParts(), lease, 0)
	}
	return h.claim.wrap(err)
}

func (h *Hold) allParts() []*part {
	parts := make([]*part, len(h.parts))
	for i := range parts {
		parts[i] = &h.parts[i]
	}
	return parts
}

// extend gives the parts at least lease, and keeps others out for at least keep.
func (h *Hold) extend(ctx context.Context, parts []*part, lease, keep time.Duration) error {
	calls := make([]*call, len(parts))
	for i, p := range parts {
		calls[i] = p.grant.call(verbRenew, max(lease, keep))
	}
	c := h.claim.client
	return c.confirm(ctx, c.now().add(c.timeout), parts, calls, lease)
}

// confirm makes one call for each part, and takes in the answers.
func (c *Client) confirm(ctx context.Context, deadline instant, parts []*part, calls []*call, lease time.Duration) error {
	err := c.usable(ctx)
	if err != nil {
		return err
	}
	c.ask(ctx, c.closed, deadline, calls...)
	for i, k := range calls {
		r := k.outcome()
		if r.err == nil {
			r.err = c.hear(parts[i].grant, lease, r)
		}
		if err == nil || errors.Is(r.err, ErrLost) {
			err = r.err
		}
	}
	return err
}

// Unlock releases the hold, as its lock's Unlock, RUnlock or Release does.
//
// It works after the hold's context has ended and after [Client.Close], and
// takes at most [WithTimeout]. It returns [ErrLost] if the lock was lost before,
// and [ErrUnavailable] if Redis could not be told; the lock then lapses with its
// lease. Both are logged too, since defer drops errors.
func (h *Hold) Unlock() error {
	if h == nil {
		return h.Err()
	}
	c := h.claim.client
	var one [1]*call
	calls, err := h.release(one[:0])
	if errors.Is(err, ErrNotHeld) {
		return err
	}
	if len(calls) > 0 {
		c.courtesy.releasing(c, calls)
		c.ask(context.Background(), nil, c.now().add(c.timeout), calls...)
	}
	for _, k := range calls {
		g, v := k.grant, k.verb
		r := k.outcome()
		if v == verbRelease {
			c.courtesy.released(c, g, r.a)
		}
		if r.err == nil && r.code == codeGone && !errors.Is(err, ErrLost) && (v == verbRelease || c.vanished(g)) {
			err = g.error(errVanished)
			c.mu.Lock()
			h.lost = err
			c.mu.Unlock()
			h.reportLoss(err)
		}
		err = cmp.Or(err, h.claim.wrap(r.err))
	}
	if err != nil {
		c.log().ErrorContext(&h.ctx, "leasehold: unlock failed", "lock", h.claim.name(), "error", err)
	}
	if c.observer != nil {
		h.claim.emit(&h.ctx, EventReleased, c.now().sub(h.since), err)
	}
	return err
}

// vanished takes in that an inner release found no owner, and reports whether
// that is a loss: the last Unlock may simply have overtaken it.
func (c *Client) vanished(g *grant) bool {
	return errors.Is(c.hear(g, 0, reply{code: codeGone}), ErrLost)
}

// unlock is Unlock for a hold that must be of this claim's lock and mode.
func (cl claim) unlock(h *Hold) error {
	var err error
	switch {
	case h == nil:
		return cl.wrap(errNilHold)
	case h.claim.client != cl.client || h.claim.kind != cl.kind || !slices.Equal(h.claim.targets, cl.targets):
		err = fmt.Errorf("%w: the hold is of %s %.256q, or of another Client", ErrNotHeld, h.claim.kind, h.claim.name())
	case h.claim.shared() != cl.shared():
		err = fmt.Errorf("%w: release a read hold with RUnlock, and a write hold with Unlock", ErrNotHeld)
	default:
		return h.Unlock()
	}
	err = cl.wrap(err)
	cl.client.log().Error("leasehold: unlock failed", "lock", cl.name(), "error", err)
	return err
}

// release ends the hold in this process, and appends the calls that end it in
// Redis. Contexts end here, before anyone else can be let in. The error is that
// of the hold just before.
func (h *Hold) release(calls []*call) ([]*call, error) {
	c := h.claim.client
	var lost losses
	c.mu.Lock()
	if h.released {
		c.mu.Unlock()
		return nil, h.claim.wrap(errReleased)
	}
	now := c.now()
	err := h.state(now, &lost)
	h.released = true
	for i := range h.parts {
		if k := h.parts[i].release(now); k != nil {
			k.grant = h.parts[i].grant
			calls = append(calls, k)
		}
	}
	var one [1]*Hold
	over := h.finish(one[:0])
	c.mu.Unlock()
	if err != nil {
		h.cancel(err) // whoever found the loss may not have told yet
	}

	lost.tell()
	for _, h := range over {
		h.cancel(nil)
	}
	return calls, err
}

func (p *part) release(now instant) *call {
	g := p.grant
	if g == nil {
		return nil
	}
	if p.counted {
		g.depth--
		if p.hold.pinned {
			g.pins--
		}
		delete(g.inner, p.hold)
	}
	if g.depth > 0 {
		if g.lost != nil {
			return nil
		}
		return g.depthCall(0)
	}
	p.hold.claim.client.watchdog.remove(g)
	return g.releaseCall(now)
}

func (h *Hold) reportLoss(err error) {
	c := h.claim.client
	if c.observer == nil {
		return
	}
	c.mu.Lock()
	since := h.since
	c.mu.Unlock()
	if held := c.now().sub(since); since != 0 {
		c.reporter.post(true, func() { h.claim.emit(&h.ctx, EventLost, held, err) })
	}
}
