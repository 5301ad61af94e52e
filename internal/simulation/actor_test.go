package simulation

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/clock"
)

// A actor is a program that uses the lock, one acquisition after another,
// through the public API of a Client of its own.
type actor struct {
	world  *world
	index  int
	client *leasehold.Client
	clock  clock.Clock // It reads the same as the Client's.
	links  []*link     // There is one for each group.
	dice   *rand.Rand

	// The rest is guarded by world.mu.
	named map[string]string // It has the newest owner that the Client has named, by key.

	// These are what it relies on.
	ctx    context.Context
	hold   *leasehold.Hold
	seat   *seat
	owners map[string]string // They are kept by key.
	depth  int               // 0 while Redis may rightly show another
}

// A ticket is a hold that has been handed over.
type ticket struct {
	text        string
	owners      map[string]string
	seat        *seat
	tries, uses int
}

// A tryLock takes one lock in one mode.
type tryLock func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error)

// Leases on both sides of the 3 s from which a waiter may start on an offer.
var leases = []time.Duration{leasehold.AutoRenew, leasehold.AutoRenew, 150 * time.Millisecond, 700 * time.Millisecond, 2900 * time.Millisecond, 3 * time.Second, 6 * time.Second}

// believes reports whether the context or the Hold says that the lock is held,
// and until when. world.mu is held.
func (a *actor) believes() (time.Time, bool) {
	if a.hold == nil {
		return time.Time{}, false
	}
	live := a.ctx.Err() == nil // first, since asking the Hold ends an overdue context
	if until := a.hold.Until(); !until.IsZero() {
		return until, true
	}
	return time.Now(), live
}

func (a *actor) chance(p float64) bool { return a.dice.Float64() < p }

func (a *actor) pause(most time.Duration) { time.Sleep(upTo(a.dice, most)) }

// did records the outcome of a call, and reports whether it succeeded.
func (a *actor) did(what string, err error, expected ...error) bool {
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
	a.world.note("actor %d: %s: %s", a.index, what, outcome)
	a.world.count(what + ": " + outcome)
	return err == nil
}

// introduce has the Client reach its servers. A process that meets an empty server
// before any that knew its predecessor is not protected.
func (a *actor) introduce() {
	for slices.ContainsFunc(a.links, (*link).isStranger) {
		_, _ = a.client.Inspect(context.Background(), a.world.names[0]) // Only the contact counts.
		a.pause(100 * time.Millisecond)
	}
}

func (a *actor) live() {
	for a.pause(time.Second); a.world.elapsed() < a.world.length; a.pause(time.Second) {
		ctx, cancel := context.WithCancel(context.Background())
		if a.chance(0.25) {
			time.AfterFunc(upTo(a.dice, 3*time.Second), cancel)
		}
		if ticket := a.findTicket(); ticket != nil {
			a.resume(ctx, ticket)
		} else {
			a.acquire(ctx)
		}
		cancel()
	}
}

func (a *actor) lease() time.Duration {
	if a.world.failovers && a.chance(0.3) {
		return 20 * time.Second // It outlasts a grace.
	}
	return pick(a.dice, leases...)
}

func (a *actor) lock(names []string, weight int, opts ...leasehold.LockOption) tryLock {
	c, w := a.client, a.world
	switch {
	case len(names) > 1:
		return c.MultiMutex(names, opts...).TryLock
	case w.kind == leasehold.KindMutex:
		return c.Mutex(names[0], opts...).TryLock
	case w.kind == leasehold.KindSemaphore:
		return func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error) {
			return c.Semaphore(names[0], w.size, opts...).TryAcquire(ctx, weight, wait, lease)
		}
	case weight == w.size:
		return c.RWMutex(names[0], opts...).TryLock
	}
	return c.RWMutex(names[0], opts...).TryRLock
}

func (a *actor) acquire(ctx context.Context) {
	w := a.world
	seat := &seat{names: pick(a.dice, w.choices...), weight: pick(a.dice, 1, w.size)}
	if w.kind == leasehold.KindSemaphore {
		seat.weight = 1 + a.dice.IntN(w.size)
	}
	minHold := pick(a.dice, 0, 0, 0, 0, 1500*time.Millisecond)
	opts := []leasehold.LockOption{leasehold.MinHold(minHold)}
	fenced := !w.quorum && !w.several && w.kind != leasehold.KindSemaphore && seat.weight == w.size && a.chance(0.6)
	if fenced {
		opts = append(opts, leasehold.Fenced())
	}
	if a.chance(0.4) {
		opts = append(opts, leasehold.Renewed())
	}
	wait := pick(a.dice, 0, upTo(a.dice, 3*time.Second), 7*time.Second, 7*time.Second)
	began := w.now()
	ctx, h, err := a.lock(seat.names, seat.weight, opts...)(ctx, wait, a.lease())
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
	a.rely(ctx, h, seat)
	if minHold > 0 {
		if !w.quorum && !w.several {
			began = a.links[0].ranAt // The request that was answered last made the grant.
		}
		seat.keptUntil = began.Truncate(time.Millisecond) + minHold
		w.count("seats kept")
	}
	w.mu.Unlock()
	a.work(ctx, h)
}

// rely starts to believe in a new hold. world.mu is held.
func (a *actor) rely(ctx context.Context, h *leasehold.Hold, s *seat) {
	if !a.world.quorum && !a.links[0].heardAt.Equal(time.Now()) {
		a.world.count("starts on an offer")
	}
	a.ctx, a.hold, a.seat, a.owners, a.depth = ctx, h, s, map[string]string{}, 1
	for _, name := range s.names {
		a.owners[keyOf(name)] = a.named[keyOf(name)]
	}
	if len(s.names) > 1 {
		a.world.count("holds of several names")
	}
	a.world.enter(s)
}

func (a *actor) findTicket() *ticket {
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

func (a *actor) resume(ctx context.Context, ticket *ticket) {
	w := a.world
	ctx, h, err := a.client.Resume(ctx, ticket.text)
	if !a.did("resume", err, leasehold.ErrLost, context.Canceled) {
		return
	}
	w.mu.Lock()
	if ticket.uses++; ticket.uses > 1 && !w.failovers {
		w.violate(ruleTicket, "the ticket of %v has resumed again", ticket.owners)
	}
	if token := h.Token(); token != ticket.seat.token || token != 0 && token < w.lastToken {
		w.violate(ruleTokens, "%d was handed over, and resumes as %d after %d", ticket.seat.token, token, w.lastToken)
	}
	if !w.quorum && !w.failovers { // Elsewhere some server may not have heard of it.
		for _, owner := range ticket.owners {
			w.groups[0].primary.ended[owner] = true
		}
	}
	a.rely(ctx, h, ticket.seat)
	w.mu.Unlock()
	a.work(ctx, h)
}

// work uses a hold, heedless of whether it is lost, and ends it.
func (a *actor) work(ctx context.Context, h *leasehold.Hold) {
	w := a.world
	for a.pause(400 * time.Millisecond); a.chance(0.5); a.pause(1500 * time.Millisecond) {
		if w.kind == leasehold.KindSemaphore || a.chance(0.4) {
			a.did("extend", h.Extend(context.Background(), a.lease()), leasehold.ErrLost)
		} else {
			ctx, h = a.reenter(ctx, h)
		}
	}
	if a.chance(0.2) {
		// A hold that is left from re-entry cannot be handed over.
		text, err := h.HandOver(context.Background())
		if a.did("hand over", err, leasehold.ErrLost, leasehold.ErrInvalid) {
			w.mu.Lock()
			w.tickets = append(w.tickets, &ticket{text: text, owners: a.owners, seat: a.seat})
			w.mu.Unlock()
			return
		}
		a.pause(time.Millisecond)
	}
	if a.did("unlock", h.Unlock(), leasehold.ErrLost) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, owner := range a.owners {
			w.released[owner] = release{a, time.Now()}
		}
	}
}

// reenter takes the lock again, releases either hold, and returns the other.
func (a *actor) reenter(ctx context.Context, h *leasehold.Hold) (context.Context, *leasehold.Hold) {
	a.expectDepth(0, true)
	innerCtx, inner, err := a.lock(a.seat.names, 1)(ctx, 0, a.lease())
	if !a.did("re-enter", err, leasehold.ErrLost, context.Canceled) {
		return ctx, h
	}
	if inner.Token() != h.Token() {
		a.world.violate(ruleTokens, "%d is re-entered as %d", h.Token(), inner.Token())
	}
	a.expectDepth(2, true)
	a.pause(400 * time.Millisecond)
	a.world.mu.Lock()
	if a.chance(0.3) {
		ctx, h, inner = innerCtx, inner, h
		a.seat.weight = 1 // A writer that keeps only its read hold is downgraded.
	}
	a.ctx, a.hold, a.depth = ctx, h, 0
	a.world.mu.Unlock()
	a.expectDepth(1, a.did("unlock one of two", inner.Unlock(), leasehold.ErrLost))
	return ctx, h
}

func (a *actor) expectDepth(depth int, confirmed bool) {
	a.world.mu.Lock()
	defer a.world.mu.Unlock()
	if confirmed {
		a.depth = depth
		a.world.checkBeliefs()
	}
}
