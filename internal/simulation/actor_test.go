package simulation

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/leasehold/leasehold"
)

// A simActor is a program that uses the lock, one acquisition after another,
// through the public API of a Client of its own.
type simActor struct {
	world *simWorld
	link  *simLink
	dice  *rand.Rand

	// What it relies on, guarded by simWorld.mu.
	ctx   context.Context
	hold  *leasehold.Hold
	seat  *simSeat
	owner string
	depth int // 0 while Redis may rightly show another
}

// A simTicket is a hold that has been handed over.
type simTicket struct {
	text, owner string
	seat        *simSeat
	tries, uses int
}

// A simLock takes one lock in one mode.
type simLock func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error)

// Leases on both sides of the 3 s from which a waiter may start on an offer.
var simLeases = []time.Duration{leasehold.AutoRenew, leasehold.AutoRenew, 150 * time.Millisecond, 700 * time.Millisecond, 2900 * time.Millisecond, 3 * time.Second, 6 * time.Second}

// believes reports whether the context or the Hold says that the lock is held,
// and until when. simWorld.mu is held.
func (a *simActor) believes() (time.Time, bool) {
	if a.hold == nil {
		return time.Time{}, false
	}
	live := a.ctx.Err() == nil // first, since asking the Hold ends an overdue context
	if until := a.hold.Until(); !until.IsZero() {
		return until, true
	}
	return time.Now(), live
}

func (a *simActor) chance(p float64) bool { return a.dice.Float64() < p }

func (a *simActor) pause(most time.Duration) { time.Sleep(simUpTo(a.dice, most)) }

// did records the outcome of a call, and reports whether it succeeded.
func (a *simActor) did(what string, err error, expected ...error) bool {
	outcome := "ok"
	if err != nil {
		expected = append(expected, leasehold.ErrUnavailable)
		if i := slices.IndexFunc(expected, func(target error) bool { return errors.Is(err, target) }); i >= 0 {
			outcome = expected[i].Error()
		} else {
			outcome = err.Error()
			a.world.violate(ruleErrors, "%s: %v", what, err)
		}
	}
	a.world.note("actor %d: %s: %s", a.link.index, what, outcome)
	a.world.count(what + ": " + outcome)
	return err == nil
}

func (a *simActor) live() {
	for a.pause(time.Second); a.world.elapsed() < simLength; a.pause(time.Second) {
		ctx, cancel := context.WithCancel(context.Background())
		if a.chance(0.25) {
			time.AfterFunc(simUpTo(a.dice, 3*time.Second), cancel)
		}
		if ticket := a.findTicket(); ticket != nil {
			a.resume(ctx, ticket)
		} else {
			a.acquire(ctx)
		}
		cancel()
	}
}

func (a *simActor) lock(weight int, opts ...leasehold.LockOption) simLock {
	c, w := a.link.client, a.world
	switch {
	case w.kind == leasehold.KindMutex:
		return c.Mutex(simName, opts...).TryLock
	case w.kind == leasehold.KindSemaphore:
		return func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error) {
			return c.Semaphore(simName, w.size, opts...).TryAcquire(ctx, weight, wait, lease)
		}
	case weight == w.size:
		return c.RWMutex(simName, opts...).TryLock
	}
	return c.RWMutex(simName, opts...).TryRLock
}

func (a *simActor) acquire(ctx context.Context) {
	w := a.world
	seat := &simSeat{weight: simPick(a.dice, 1, w.size)}
	if w.kind == leasehold.KindSemaphore {
		seat.weight = 1 + a.dice.IntN(w.size)
	}
	minHold := simPick(a.dice, 0, 0, 0, 0, 1500*time.Millisecond)
	opts := []leasehold.LockOption{leasehold.MinHold(minHold)}
	fenced := w.kind != leasehold.KindSemaphore && seat.weight == w.size && a.chance(0.6)
	if fenced {
		opts = append(opts, leasehold.Fenced())
	}
	if a.chance(0.4) {
		opts = append(opts, leasehold.Renewed())
	}
	wait := simPick(a.dice, 0, simUpTo(a.dice, 3*time.Second), 7*time.Second, 7*time.Second)
	ctx, h, err := a.lock(seat.weight, opts...)(ctx, wait, simPick(a.dice, simLeases...))
	if !a.did("acquire", err, leasehold.ErrBusy, context.Canceled) {
		return
	}

	w.mu.Lock()
	if seat.token = h.Token(); fenced {
		if seat.token <= w.lastToken {
			w.violate(ruleTokens, "%d follows %d", seat.token, w.lastToken)
		}
		w.lastToken = seat.token
		w.count("tokens")
	}
	ranAt := a.rely(ctx, h, seat)
	if minHold > 0 {
		seat.keptUntil = ranAt.Truncate(time.Millisecond) + minHold
		w.count("seats kept")
	}
	w.mu.Unlock()
	a.work(ctx, h)
}

// rely starts to believe in a new hold. It returns when the server ran the
// request last answered. simWorld.mu is held.
func (a *simActor) rely(ctx context.Context, h *leasehold.Hold, seat *simSeat) time.Duration {
	a.link.mu.Lock()
	owner, ranAt := a.link.owner, a.link.ranAt
	if !a.link.heardAt.Equal(time.Now()) {
		a.world.count("starts on an offer")
	}
	a.link.mu.Unlock()
	a.ctx, a.hold, a.seat, a.owner, a.depth = ctx, h, seat, owner, 1
	a.world.enter(seat)
	return ranAt
}

func (a *simActor) findTicket() *simTicket {
	w := a.world
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, ticket := range w.tickets {
		if ticket.tries == 0 || ticket.tries < 3 && a.chance(0.3) {
			ticket.tries++
			return ticket
		}
	}
	return nil
}

func (a *simActor) resume(ctx context.Context, ticket *simTicket) {
	w := a.world
	ctx, h, err := a.link.client.Resume(ctx, ticket.text)
	if !a.did("resume", err, leasehold.ErrLost, context.Canceled) {
		return
	}
	w.mu.Lock()
	if ticket.uses++; ticket.uses > 1 {
		w.violate(ruleTicket, "the ticket of %s has resumed again", ticket.owner)
	}
	if token := h.Token(); token != ticket.seat.token || token != 0 && token < w.lastToken {
		w.violate(ruleTokens, "%d was handed over, and resumes as %d after %d", ticket.seat.token, token, w.lastToken)
	}
	w.ended[ticket.owner] = true
	a.rely(ctx, h, ticket.seat)
	w.mu.Unlock()
	a.work(ctx, h)
}

// work uses a hold, heedless of whether it is lost, and ends it.
func (a *simActor) work(ctx context.Context, h *leasehold.Hold) {
	w := a.world
	for a.pause(400 * time.Millisecond); a.chance(0.5); a.pause(1500 * time.Millisecond) {
		if w.kind == leasehold.KindSemaphore || a.chance(0.4) {
			a.did("extend", h.Extend(context.Background(), simPick(a.dice, simLeases...)), leasehold.ErrLost)
		} else {
			ctx, h = a.reenter(ctx, h)
		}
	}
	if a.chance(0.2) {
		// A hold that is left from re-entry cannot be handed over.
		text, err := h.HandOver(context.Background())
		if a.did("hand over", err, leasehold.ErrLost, leasehold.ErrInvalid) {
			w.mu.Lock()
			w.tickets = append(w.tickets, &simTicket{text: text, owner: a.owner, seat: a.seat})
			w.mu.Unlock()
			return
		}
		a.pause(time.Millisecond)
	}
	a.did("unlock", h.Unlock(), leasehold.ErrLost)
}

// reenter takes the lock again, releases either hold, and returns the other.
func (a *simActor) reenter(ctx context.Context, h *leasehold.Hold) (context.Context, *leasehold.Hold) {
	a.expectDepth(0, true)
	innerCtx, inner, err := a.lock(1)(ctx, 0, simPick(a.dice, simLeases...))
	if !a.did("re-enter", err, leasehold.ErrLost, context.Canceled) {
		return ctx, h
	}
	if inner.Token() != h.Token() {
		a.world.violate(ruleTokens, "%d is re-entered as %d", h.Token(), inner.Token())
	}
	a.expectDepth(2, true)
	a.pause(400 * time.Millisecond)
	if a.chance(0.3) {
		ctx, h, inner = innerCtx, inner, h
	}
	a.world.mu.Lock()
	a.ctx, a.hold, a.depth = ctx, h, 0
	a.world.mu.Unlock()
	a.expectDepth(1, a.did("unlock one of two", inner.Unlock(), leasehold.ErrLost))
	return ctx, h
}

func (a *simActor) expectDepth(depth int, confirmed bool) {
	a.world.mu.Lock()
	defer a.world.mu.Unlock()
	if confirmed {
		a.depth = depth
		a.world.checkBeliefs()
	}
}
