package leasehold

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/leasehold/leasehold/internal/sender"
)

const (
	// An offer is worth starting on while this much of it remains for the claim.
	offerMargin = 2 * time.Second
	// claimAfter spares the shortest holds their claim.
	claimAfter = 5 * time.Millisecond
	// tidyWait is how long a failed call lingers for what it gave back, so that
	// its caller's next attempt does not meet it.
	tidyWait = 100 * time.Millisecond
)

// An acquisition is one call's way to a hold. Every kind of lock takes it.
type acquisition struct {
	claim
	ctx      context.Context
	lease    time.Duration
	renewed  bool
	explicit bool // the caller chose the lease
	pinned   bool // the release is certain, so renewal outlasts ctx
	until    instant
	resumes  *ticket // if it takes over a hold

	waiter waiter
	hold   *Hold
	// Names are taken in order, and only the first that is missing is waited
	// for, so holders of several names cannot deadlock.
	missing []*part
	taken   []*part // granted in the latest round, and not watched yet
	early   []*part // granted in earlier rounds, and kept alive since
	blocked bool    // missing[0] is busy, so the rest can wait
	placed  bool    // it has a place in the queue
	slipped bool    // what was taken could not be kept; another go may succeed
	splits  backoff
	busy    *lockError // kept, so that a check-in makes no garbage for it
	tidying []*call    // the releases of the latest attempt
}

// acquire takes a claim for the caller of an exported method.
func (cl claim) acquire(ctx context.Context, wait, lease time.Duration) (context.Context, *Hold, error) {
	a := acquisition{claim: cl, ctx: ctx}
	return a.run(wait, lease)
}

// do runs fn under a claim, and releases it however fn ends.
func (cl claim) do(ctx context.Context, wait, lease time.Duration, fn func(context.Context) error) (err error) {
	if fn == nil {
		return cl.wrap(invalid("the function is nil"))
	}
	a := acquisition{claim: cl, ctx: ctx, pinned: true}
	ctx, h, err := a.run(wait, lease)
	if err != nil {
		return err
	}
	defer func() {
		// Any other failure has been logged, and takes nothing from finished work.
		if lost := h.Unlock(); errors.Is(lost, ErrLost) && !errors.Is(err, lost) {
			err = errors.Join(err, lost)
		}
	}()
	return fn(ctx)
}

func (a *acquisition) run(wait, lease time.Duration) (context.Context, *Hold, error) {
	c := a.client
	c.active.Add(1)
	began := c.now()
	a.until = began.add(max(wait, 0))
	a.explicit = lease != AutoRenew
	a.renewed = a.lockConfig.renewed || !a.explicit
	a.waiter = waiter{lock: a.lock, ctx: a.ctx}

	var err error
	if a.lease, err = a.check(lease); err == nil {
		err = a.gather()
		for a.slipped && c.now() < a.until {
			a.waiter.last = err
			err = a.gather()
		}
	}
	c.active.Add(-1)
	err = a.wrap(err)
	if c.observer != nil {
		a.emit(a.ctx, eventFor(err), c.now().sub(began), err)
	}
	if err != nil {
		return a.ctx, nil, err
	}
	return &a.hold.ctx, a.hold, nil
}

var errSlipped = &outage{cause: errors.New("one name was lost while the others were being taken")}

// gather gets every name, or gives back what it got.
func (a *acquisition) gather() error {
	a.hold = newHold(a.ctx, a.claim)
	a.missing, a.taken, a.early = a.hold.list[:0], nil, nil
	a.blocked, a.placed = false, false
	err := a.reenter()
	a.slipped = passing(err)
	if err == nil && len(a.missing) > 0 {
		ctx := a.ctx
		if len(a.targets) > 1 {
			ctx = &a.hold.ctx // losing a name already taken ends the wait
		}
		err = a.waiter.await(ctx, a.until, func(deadline instant) error { return a.try(ctx, deadline) })
	}
	several := len(a.early) > 0 && a.resumes == nil
	if err == nil {
		if err = a.open(); err == nil {
			return nil
		}
		a.slipped = passing(err)
	}
	if several && errors.Is(err, ErrLost) && a.ctx.Err() == nil {
		a.slipped, err = true, errSlipped
	}
	return a.undo(err)
}

// try makes one attempt at the missing names.
func (a *acquisition) try(ctx context.Context, deadline instant) error {
	c := a.client
	if a.placed && a.acceptOffer() {
		return nil
	}
	var (
		one   [1]*call
		votes recount
		weak  error // the refusal that this round recounts
	)
	for a.tidying = nil; len(a.missing) > 0; {
		a.keepTaken()
		round := a.missing
		if a.blocked {
			round = round[:1]
		}
		if c.redisson && c.now() < a.until {
			c.courtesy.yield(c, round[0].target.key, deadline)
		}
		calls := one[:0]
		for i, p := range round {
			calls = append(calls, a.takeCall(p, i == 0))
		}
		a.waiter.mark()
		c.ask(ctx, c.closed, deadline, calls...)

		var (
			err    error
			at     = -1 // the first name that was not granted
			unsure bool
		)
		for i, k := range calls {
			p, queues := round[i], k.flags&flagQueue != 0
			r := k.outcome()
			switch {
			case at >= 0:
				if !inDoubt(err) || !inDoubt(r.err) {
					a.giveBack(p, r.code != codeBusy)
				}
			case r.err == nil && r.code == codeOK && a.granted(p.grant, r):
				a.taken, a.missing, a.placed, a.blocked = round[:i+1], a.missing[1:], false, false
			default:
				at, unsure = i, a.unsure(r)
				err = a.refused(p, r, queues)
			}
		}
		if err != nil {
			a.keepTaken()
		}
		switch {
		// A name further on was only tried. Now it is the one to wait for.
		case err == nil, at > 0 && errors.Is(err, ErrBusy) && c.now() < a.until:
			weak = nil
		case unsure && votes.again(ctx, c, deadline):
			weak = err
		case weak != nil && at == 0 && passing(err):
			return weak // only the recount ran out of time
		default:
			return err
		}
	}
	return nil
}

// unsure reports whether a refusal is too weak to end an attempt. One who may be
// the holder is enough for a caller that waits, and so will ask again anyway.
func (a *acquisition) unsure(r reply) bool {
	if r.code != codeBusy {
		return false
	}
	own := func(release *call) bool { return release.id == r.holder() }
	return r.unheld || r.split && a.client.now() >= a.until || slices.ContainsFunc(a.tidying, own)
}

// takeCall asks for one name: an owner's first request, or a check-in.
func (a *acquisition) takeCall(p *part, head bool) *call {
	c := a.client
	if p.grant == nil {
		p.grant = newGrant(a.hold, p.target)
	}
	k := newCall(verbTake, a.claim, p.target.key, p.grant.id)
	k.ttl, k.label = max(a.lease, a.minHold), a.label
	if a.fenced && !a.shared() {
		k.flags |= flagFenced
	}
	if !a.placed {
		k.owner = &p.grant.owner
		k.flags |= flagFirst
	}
	waits := a.until > c.now()
	if a.placed || head && c.queued && waits {
		k.flags |= flagQueue
	}
	if waits {
		k.hurry = a.splits.span() // it grows, or a far server would never be heard
	}
	if a.resumes != nil {
		a.resumes.rewrite(k, p)
	}
	return k
}

// granted takes in a grant, and reports whether any of its lease is left.
func (a *acquisition) granted(g *grant, r reply) bool {
	lease := a.lease
	if g.token = r.a; a.resumes != nil {
		g.token = a.resumes.Token
		if !a.renewed {
			lease = millis(r.a)
		}
	}
	g.claimed, g.bare = true, r.bare
	g.confirm(r.sent, lease)
	return a.client.now() < g.deadline
}

// acceptOffer starts on a reservation, and leaves its claim to the watchdog.
// The reservation lasts placeLease from the request that the offer names.
func (a *acquisition) acceptOffer() bool {
	offer, ok := a.waiter.takeOffer()
	g, now := a.missing[0].grant, a.client.now()
	sent := fromStamp(offer.n)
	allowed := a.lease >= placeLease && a.minHold == 0 && len(a.targets) == 1 && !g.twinned
	if !ok || !allowed || offer.owner != g.id || sent > now || safeUntil(sent, placeLease).sub(now) < offerMargin {
		return false
	}
	g.token = offer.token
	g.confirm(sent, placeLease)
	g.renewAt = now.add(claimAfter)
	a.taken, a.missing = a.missing, nil
	return true
}

// refused takes in any other answer. It returns nil if the name is to be asked
// for again at once.
func (a *acquisition) refused(p *part, r reply, queues bool) error {
	c := a.client
	p.grant.twinned = p.grant.twinned || r.twinned || r.err != nil
	switch {
	case r.err != nil:
		if !inDoubt(r.err) {
			a.giveBack(p, true)
		}
		return &lockError{a.kind, p.target.name, r.err}
	case r.code == codeOK:
		a.giveBack(p, true)
		return errLate(a.lease)
	case r.code == codeGone && a.resumes != nil:
		return errStaleTicket
	case r.code == codeGone: // its place has lapsed
		a.giveBack(p, true)
		return nil
	}

	a.blocked = true
	if queues {
		a.placed = true
		a.waiter.expect(p.grant.id, p.target.key, r.a, r.b)
	} else {
		a.giveBack(p, false)
		a.waiter.watch(c.channel(p.target.key, a.kind), p.target.key, r.a)
	}
	if r.split {
		a.waiter.lookAt(c.now().add(a.splits.pause()))
	} else {
		a.splits = 0
	}
	if a.busy == nil || a.busy.name != p.target.name {
		a.busy = &lockError{a.kind, p.target.name, ErrBusy}
	}
	return a.busy
}

// inDoubt reports whether an attempt may have left a place or a grant that the
// next one can find. The owner is then kept, or it would wait behind itself.
func inDoubt(err error) bool { return passing(err) && !errors.Is(err, sender.ErrUnacked) }

// giveBack ends the part's owner. Another attempt takes a new id.
func (a *acquisition) giveBack(p *part, announce bool) {
	if k := p.grant.releaseCall(a.client.now()); k != nil {
		if !announce && len(a.client.servers) > 1 {
			k.flags &^= flagAnnounce
		}
		a.abandon(k)
		a.tidying = append(a.tidying, k)
	}
	p.grant, a.placed = nil, a.placed && p != a.missing[0]
}

// abandon sends releases that nobody waits for. They go on trying through an
// outage, since a grant that they miss would keep everyone out for its lease.
func (a *acquisition) abandon(calls ...*call) {
	for _, k := range calls {
		if k.verb == verbRelease {
			k.persist = min(max(a.lease, a.minHold), time.Minute)
		}
	}
	a.client.send(calls...)
}

// keepTaken has the watchdog keep names alive while the rest are waited for.
func (a *acquisition) keepTaken() {
	if len(a.taken) == 0 {
		return
	}
	c := a.client
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range a.taken {
		p.grant.start(p, a.lease, true)
		p.grant.pins++
		c.watchdog.schedule(p.grant, c.now())
	}
	a.early, a.taken = append(a.early, a.taken...), nil
}

// open starts the hold.
func (a *acquisition) open() error {
	c, h := a.client, a.hold
	if len(a.early) > 0 {
		// The lease starts with the last name.
		if err := h.extend(a.ctx, a.early, a.lease, a.minHold); err != nil {
			return err
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isClosed() {
		return ErrClosed
	}
	now := c.now()
	for _, p := range a.early {
		p.grant.renewed = a.renewed
		p.grant.pins--
	}
	for _, p := range a.taken {
		p.grant.start(p, a.lease, a.renewed)
	}
	a.early, a.taken = nil, nil
	for i := range h.parts {
		p := &h.parts[i]
		if err := p.grant.failure(now); err != nil {
			if p.parent == nil {
				return errLate(a.lease)
			}
			return err
		}
	}
	h.pinned, h.since = a.pinned, now
	for i := range h.parts {
		p := &h.parts[i]
		g := p.grant
		if a.pinned {
			g.pins++
		}
		if a.minHold > 0 {
			g.keepUntil = max(g.keepUntil, now.add(a.minHold))
		}
		if a.maxHold > 0 && p.parent == nil {
			g.renewUntil = now.add(a.maxHold)
		}
		c.watchdog.schedule(g, now)
	}
	return nil
}

// undo gives back whatever a failed acquisition has, and returns its error.
func (a *acquisition) undo(err error) error {
	c := a.client
	calls, _ := a.hold.release(nil)
	a.abandon(calls...)
	calls = append(calls, a.tidying...)
	if len(calls) > 0 && (errors.Is(err, ErrBusy) || errors.Is(err, sender.ErrUnacked)) {
		deadline := c.now().add(min(tidyWait, c.timeout))
		for _, k := range calls {
			if k.wait(a.ctx, nil, deadline) != nil {
				break
			}
		}
	}
	return err
}
