package leasehold

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wake"
	"github.com/leasehold/leasehold/internal/wire"
)

const (
	// A waiter starts work on a reservation only if at least this much of it remains.
	reservationMargin = 2 * time.Second
	// A reservation is confirmed this long after work starts, so the shortest holds never need to.
	confirmAfter = 5 * time.Millisecond
	// A refused call lingers up to this long for what it gave back, so that its
	// caller's next attempt does not meet it.
	tidyWait = 100 * time.Millisecond
)

// An acquisition is one call's way to a hold, for every kind of lock: it asks, it
// waits if it is refused, and it confirms what it was given.
//
// A lost reply cannot make two holders, for three reasons.
//
//  1. The caller relies only on what it has heard, and counts each lease from when
//     it sent the request. So it stops believing before Redis does (lease.go).
//  2. A request that is sent again names the same owner. Redis then finds that
//     owner's grant or place, and makes no second one (take in lua/owner.lua).
//  3. An owner that gives up is released for good, and the next attempt takes a new
//     id. A late request of the old one can neither bring it back nor touch its
//     successor (internal/store/owner.go).
type acquisition struct {
	lock
	ctx    context.Context
	way    way
	outer  *Hold // The innermost hold that the call may re-enter.
	ttl    time.Duration
	upkeep upkeep
	waiter waiter

	hold *Hold
	// fresh are the names that are not re-entered. They are taken in order, and only
	// the first that is missing is waited for, so holders of several cannot deadlock.
	fresh []*part
	taken int // How many of the fresh names have been granted.
	kept  int // How many of those the watchdog keeps alive while the rest are waited for.
	width int // How many names one round trip asks for.

	backoff int         // It is passed from a tentative refusal to the next request.
	arrival int64       // The score of its latest place in a queue.
	busy    *LockError  // It is kept so that a check-in makes no garbage.
	tidying []*store.Op // The releases that the latest attempt has sent.
}

// A way is how an acquisition gets a name: by taking it, or by resuming a ticket (handover.go).
type way interface {
	// word rewrites a plain take of the name as the request that this way needs.
	word(op *store.Op, p *part)
	// granted adds to a lease what this way knows of it.
	granted(l *lease, reply store.Reply)
	// gone returns the error for an owner that Redis does not know, or nil to ask
	// again as a new one.
	gone() error
}

// byTaking is the usual way.
type byTaking struct{}

func (byTaking) word(*store.Op, *part)       {}
func (byTaking) granted(*lease, store.Reply) {}
func (byTaking) gone() error                 { return nil }

// acquire is TryLock for every kind of lock.
func (l lock) acquire(ctx context.Context, wait, lease time.Duration) (context.Context, *Hold, error) {
	a := acquisition{lock: l, ctx: ctx, way: byTaking{}, outer: holdOf(ctx), upkeep: whileContextLasts}
	return a.run(wait, lease)
}

// do runs fn under the lock, and releases it however fn ends.
func (l lock) do(ctx context.Context, wait, lease time.Duration, fn func(context.Context) error) (err error) {
	if fn == nil {
		return l.wrap(invalid("the function is nil"))
	}
	a := acquisition{lock: l, ctx: ctx, way: byTaking{}, outer: holdOf(ctx), upkeep: untilReleased}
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

// run makes attempts until one succeeds or the wait is over. After an error
// nothing is held, and nothing is left in Redis.
func (a *acquisition) run(wait, lease time.Duration) (context.Context, *Hold, error) {
	c := a.client
	c.calls.Add(1)
	began := c.now()
	if a.untilUnlock {
		a.upkeep = untilReleased
	}
	a.ttl, a.waiter = lease, a.newWaiter(a.ctx, began, began.Add(max(wait, 0)))

	err := a.check(lease)
	if err == nil {
		err = a.waiter.await(a.attempt)
	}
	if err != nil {
		a.undo()
		a.linger(err)
		err = a.wrap(err)
	}
	c.calls.Add(-1)
	if c.observers != nil {
		a.emit(a.ctx, Event{Type: eventFor(err), Duration: c.now().Sub(began), Waited: a.waiter.waited, Err: err})
	}
	if err != nil {
		return a.ctx, nil, err
	}
	return &a.hold.ctx, a.hold, nil
}

// length is the lease, with AutoRenew resolved.
func (a *acquisition) length() time.Duration { return a.client.resolve(a.ttl) }

// attempt tries once to get all that is missing, and to start the hold.
func (a *acquisition) attempt() error {
	a.tidying = nil
	if a.hold == nil {
		a.hold = newHold(a.ctx, a.lock)
		if err := a.reenter(); err != nil {
			a.undo()
			return err
		}
		a.taken, a.kept, a.width = 0, 0, len(a.fresh)
	}
	if len(a.fresh) > 0 {
		// Shutdown lets running work re-enter, and take nothing new.
		if a.waiter.stop = a.client.draining; isDone(a.waiter.stop) {
			return ErrClosed
		}
	}
	if a.kept > 0 && a.hold.Err() != nil {
		a.undo()
		return errSlipped
	}

	a.acceptReservation()
	for deadline := a.waiter.deadline(); a.taken < len(a.fresh); {
		if err := a.ask(deadline); err != nil {
			return err
		}
	}

	err := a.open()
	if err != nil {
		a.undo()
	}
	return err
}

var errSlipped = &fault.Outage{Cause: errors.New("one name was lost while the others were being taken")}

// ask requests missing names in one round trip. It returns nil if it has got them,
// or if there is a reason to ask again at once.
func (a *acquisition) ask(deadline clock.Instant) error {
	c, round := a.client, a.fresh[a.taken:min(a.taken+a.width, len(a.fresh))]
	var ops []*store.Op
	for i, p := range round {
		ops = store.Append(ops, a.request(p, i == 0))
	}
	a.waiter.Mark()
	c.store.Do(a.ctx, a.waiter.stop, deadline, ops)

	for i, op := range ops {
		reply := op.Outcome()
		if a.granted(round[i].lease, &reply) {
			a.taken, a.width = a.taken+1, len(a.fresh)
			continue
		}
		err := a.refused(round[i], &reply)
		// The names after this one are out of order, and must not be kept. Only if
		// Redis is out of reach do their owners stay, to find what they may have left.
		for j := i + 1; j < len(ops); j++ {
			if later := ops[j].Outcome(); !store.Findable(err) || !store.Findable(later.Err) {
				a.giveBack(round[j], &later)
			}
		}
		a.keepTaken()
		// Only the first name of a round joins a queue. This one is now the first.
		if i > 0 && errors.Is(err, ErrBusy) && c.now() < a.waiter.until {
			return nil
		}
		return err
	}
	if a.taken < len(a.fresh) {
		a.keepTaken()
	}
	return nil
}

// request returns the Op that asks for one name: an owner's first request, or the
// check-in of one that has a place in the queue.
func (a *acquisition) request(p *part, first bool) *store.Op {
	if p.lease == nil {
		p.lease = newLease(a.hold, p.target)
	}
	op := p.lease.op(wire.Take, max(a.length(), a.minHold))
	op.Label, op.Awaited = a.label, a.minHold > 0
	op.Until, op.Waited, op.Backoff = a.waiter.until, a.waiter.waited, a.backoff
	if a.fenced && !a.shared() {
		op.Flags |= wire.Fenced
	}
	if p.lease.state == asking {
		op.Flags |= wire.First
	} else if oldest := a.waiter.Vouches(op.ID); oldest != 0 {
		op.Other = strconv.FormatInt(oldest, 10)
	}
	if p.lease.state == queued || first && a.waiter.began < a.waiter.until {
		op.Flags |= wire.Queue
	}
	a.way.word(op, p)
	return op
}

// granted takes in a reply, and reports whether it is a grant with time left.
func (a *acquisition) granted(l *lease, reply *store.Reply) bool {
	if reply.Err != nil || reply.Code != wire.OK {
		return false
	}
	l.state, l.token, l.bare = held, reply.Token, reply.Bare
	l.confirm(reply.Sent, cmp.Or(reply.Left, a.length()))
	a.way.granted(l, *reply) // A pointer would escape to the heap.
	return a.client.now() < l.deadline()
}

// refused takes in any other reply, and tells the waiter what to wait for. It
// returns nil if the name is to be asked for again at once.
func (a *acquisition) refused(p *part, reply *store.Reply) error {
	l, key := p.lease, p.target.key
	l.twinned = l.twinned || reply.Twinned || reply.Err != nil
	// An owner that may have a place or a grant is kept, or it would wait behind itself.
	if reply.Queued {
		l.state, a.arrival = queued, cmp.Or(reply.Arrival, a.arrival)
	} else if !store.Findable(reply.Err) {
		a.giveBack(p, reply)
	}
	switch {
	case reply.Err != nil:
		return l.error(reply.Err)
	case reply.Code == wire.OK:
		return errLate(a.length())
	case reply.Code == wire.Gone:
		return a.way.gone()
	}

	watch := wake.Watch{Key: key, Due: reply.Due}
	if reply.Queued {
		watch.Owner, watch.Rank, watch.Arrival = l.ID, reply.Rank, a.arrival
	} else {
		watch.Channel = a.client.layout.Channel(key, string(a.kind))
		watch.OneWins, watch.Reader = a.kind == KindMutex, a.shared()
	}
	a.waiter.Watch(watch)
	if a.backoff = reply.Backoff; reply.RetryAt != 0 {
		a.waiter.RetryAt(reply.RetryAt)
	}
	a.width = 1 // While this name is busy, the rest can wait.
	why := ErrBusy
	if a.client.session.Owns(reply.Holder) {
		why = errOwnClient
	}
	if busy := (LockError{a.kind, p.target.name, why}); a.busy == nil || *a.busy != busy {
		a.busy = &LockError{busy.Kind, busy.Name, busy.Err}
	}
	return a.busy
}

// errLate is the outcome of a grant that is over before its reply arrives.
func errLate(lease time.Duration) error {
	return &fault.Outage{Cause: fmt.Errorf("the answer took longer than the lease of %v", lease)}
}

// acceptReservation takes the lock on a reservation alone, if one has come, and
// leaves it to the watchdog to confirm. That saves a hand-off one round trip.
// A reservation that cannot be used so is confirmed by the next check-in.
func (a *acquisition) acceptReservation() {
	r := a.waiter.Reservation()
	// Confirming a lease that is shorter than the reservation would cut the time that
	// the work relies on. MinHold must be in Redis before the work starts.
	if r == nil || len(a.targets) > 1 || a.length() < wire.Place || a.minHold > 0 {
		return
	}
	l, now := a.fresh[0].lease, a.client.now()
	if l == nil || l.twinned || r.Sent > now || clock.SafeUntil(r.Sent, wire.Place).Sub(now) < reservationMargin || !l.Accept(r, now) {
		return
	}
	l.state, l.token, l.renewAt = reserved, r.Token, now.Add(confirmAfter)
	l.confirm(r.Sent, wire.Place)
	a.taken++
}

// keepTaken has the watchdog keep names alive while the rest are waited for.
func (a *acquisition) keepTaken() {
	if a.kept == a.taken {
		return
	}
	a.waiter.Leave() // It may be in the line for one of them.
	c := a.client
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range a.fresh[a.kept:a.taken] {
		p.start(a.length(), untilReleased)
		c.watchdog.schedule(p.lease, c.now())
	}
	a.kept = a.taken
}

// open starts the hold, now that every name has been granted.
func (a *acquisition) open() error {
	c, h := a.client, a.hold
	if a.kept > 0 {
		// The lease starts with the last name.
		if err := h.extend(a.ctx, a.fresh[:a.kept], a.length(), a.minHold); errors.Is(err, ErrLost) && a.ctx.Err() == nil {
			return errSlipped
		} else if err != nil {
			return err
		}
	}
	upkeep := a.upkeep
	if a.ttl != AutoRenew && !a.renewed {
		upkeep = fixed
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	if isDone(a.waiter.stop) {
		return ErrClosed
	}
	now := c.now()
	for _, p := range a.fresh {
		if p.start(a.length(), upkeep); p.lease.failure(now) != nil {
			return errLate(a.length())
		}
		if a.maxHold > 0 {
			p.lease.renewUntil = min(p.lease.renewUntil, now.Add(a.maxHold))
		}
	}
	for i := range h.parts {
		if err := h.parts[i].lease.failure(now); err != nil {
			return err
		}
	}
	h.since = now
	for i := range h.parts {
		p := &h.parts[i]
		p.pin(a.upkeep == untilReleased)
		if a.minHold > 0 {
			p.lease.keepUntil = max(p.lease.keepUntil, now.Add(a.minHold))
		}
		c.watchdog.schedule(p.lease, now)
	}
	return nil
}

// giveBack ends a part's owner after that reply. Another attempt takes a new id.
func (a *acquisition) giveBack(p *part, reply *store.Reply) {
	if op := p.lease.releaseOp(a.client.now()); op != nil {
		op.Tidy = reply.Code == wire.Busy
		a.abandon(store.Append(nil, op))
	}
	p.lease = nil
}

// undo gives back all that the acquisition has. Another attempt starts afresh.
func (a *acquisition) undo() {
	if a.hold != nil {
		ops, _ := a.hold.release()
		a.abandon(ops)
		a.hold, a.fresh = nil, nil
	}
}

// abandon sends releases that nobody waits for. They go on trying through an
// outage, since a grant that they miss would keep everyone out for its lease.
func (a *acquisition) abandon(ops []*store.Op) {
	for _, op := range ops {
		op.Persist = max(a.length(), a.minHold)
	}
	a.client.store.Send(ops)
	a.tidying = append(a.tidying, ops...)
}

// linger waits briefly for what a refused call has given back, if Redis is answering.
func (a *acquisition) linger(err error) {
	if len(a.tidying) == 0 || !errors.Is(err, ErrBusy) && (!fault.Passing(err) || store.Findable(err)) {
		return
	}
	deadline := a.client.now().Add(min(tidyWait, a.client.timeout))
	for _, op := range a.tidying {
		if op.Wait(a.ctx, nil, deadline) != nil {
			return
		}
	}
}
