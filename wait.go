package leasehold

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/wake"
)

// outagePause is the pause after an attempt that failed, on top of its own re-sends.
const outagePause = 100 * time.Millisecond

// A waiter is a call that repeats an attempt until it succeeds or its wait is over.
// The attempt tells the embedded Waiter what to listen for in between.
type waiter struct {
	wake.Waiter
	spec   *spec
	ctx    context.Context
	stop   <-chan struct{} // It ends the call with ErrClosed.
	began  clock.Instant   // When the latest attempt did.
	until  clock.Instant
	last   error // The outcome of the latest attempt.
	waited bool
	// deferred is since when the server has been putting the call off, and limit is how long it may.
	deferred clock.Instant
	limit    time.Duration
}

func (s *spec) newWaiter(ctx context.Context, now, until clock.Instant) waiter {
	return waiter{Waiter: s.client.hub.NewWaiter(), spec: s, ctx: ctx, stop: s.client.closed, began: now, until: until}
}

// await is the one loop that waits. It returns the last attempt's outcome.
func (w *waiter) await(attempt func() error) error {
	c := w.spec.client
	defer w.Leave()
	for ; ; w.began = c.now() {
		if err := fault.Stopped(w.ctx, w.stop); err != nil {
			return err
		}
		err := attempt()
		if err == nil {
			return nil
		}

		until, err := w.plan(err)
		if until == 0 {
			return err
		}
		w.last = err
		if w.report(); !w.Sleep(w.ctx, w.stop, until) {
			return w.outcome()
		}
	}
}

// outcome is that of a wait that has run out. A waiter that has rested may have made no
// attempt for a long time, so what its line has seen since comes first.
func (w *waiter) outcome() error { return cmp.Or(w.Outage(), w.last) }

// plan decides what follows an attempt that has failed. It returns how long to wait
// for another at most, or 0 and the error that ends the call.
func (w *waiter) plan(err error) (until clock.Instant, _ error) {
	c := w.spec.client
	now, outage := c.now(), fault.Passing(err)
	if !outage {
		w.deferred = 0
	} else if d := fault.Deferred(err); d != nil && w.puttingUpWith(d, now) {
		w.RetryAt(d.RetryAt)
		return clock.Never, err
	}
	switch {
	case outage && w.last != nil && now >= w.until && w.until.Sub(w.began) < c.timeout/4 && w.deferred == 0:
		return 0, w.outcome() // This attempt had too little time to show an outage.
	case now >= w.until:
		return 0, err
	case outage && c.store.Reached():
		w.ShareOutage(err)
		w.RetryAt(now.Add(outagePause))
	case !errors.Is(err, ErrBusy):
		return 0, err // Waiting cannot mend it.
	}
	return w.until, err
}

// puttingUpWith reports whether the call still waits for a server that cannot grant
// yet, as in a new primary's grace. Even a call with no wait does, up to a limit.
func (w *waiter) puttingUpWith(d *fault.Outage, now clock.Instant) bool {
	if w.deferred == 0 || d.Limit > w.limit {
		w.deferred, w.limit = now, d.Limit
	}
	return now.Sub(w.deferred) < w.limit
}

// deadline is when a request that is sent now must have been answered. The first
// attempt gets the whole timeout, as does one that was put off. Others end with the wait.
func (w *waiter) deadline() clock.Instant {
	deadline := w.spec.client.now().Add(w.spec.client.timeout)
	if w.last != nil && w.deferred == 0 {
		return min(deadline, w.until)
	}
	return deadline
}

// report tells the Observer, once, that the call has to wait.
func (w *waiter) report() {
	if !w.waited {
		w.waited = true
		w.spec.emit(w.ctx, Event{Type: EventWaited})
	}
}
