package leasehold

import (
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
	until  clock.Instant
	last   error // The outcome of the latest attempt.
	waited bool
}

func (s *spec) newWaiter(ctx context.Context, until clock.Instant) waiter {
	return waiter{Waiter: s.client.hub.NewWaiter(), spec: s, ctx: ctx, until: until}
}

// await is the one loop that waits. It returns the last attempt's outcome.
func (w *waiter) await(attempt func() error) error {
	c := w.spec.client
	defer w.Leave()
	for {
		if err := c.usable(w.ctx); err != nil {
			return err
		}
		began := c.now()
		err := attempt()
		if err == nil {
			return nil
		}

		now, outage := c.now(), fault.Passing(err)
		switch {
		case outage && w.last != nil && now >= w.until && w.until.Sub(began) < c.timeout/4:
			return w.last // This attempt had too little time to show an outage.
		case now >= w.until:
			return err
		case outage && c.store.Reached():
			w.RetryAt(now.Add(outagePause))
		case !errors.Is(err, ErrBusy):
			return err // Waiting cannot mend it.
		}
		w.last = err
		if w.report(); !w.Sleep(w.ctx, c.closed, w.until) {
			return w.last
		}
	}
}

// deadline is when a request that is sent now must have been answered. The first
// attempt gets the whole timeout, and later ones end with the wait.
func (w *waiter) deadline() clock.Instant {
	deadline := w.spec.client.now().Add(w.spec.client.timeout)
	if w.last != nil {
		return min(deadline, w.until)
	}
	return deadline
}

// report tells the Observer, once, that the call has to wait.
func (w *waiter) report() {
	if !w.waited {
		w.waited = true
		w.spec.emit(w.ctx, EventWaited, 0, nil)
	}
}
