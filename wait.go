package leasehold

import (
	"container/list"
	"context"
	"errors"
	"time"
)

const (
	// checkInEvery leaves an offer that answers the last check-in its offerMargin.
	checkInEvery = 900 * time.Millisecond
	// A waiter that can hear nothing polls instead, more slowly further back.
	pollEvery, pollPerPlace = 20 * time.Millisecond, 10 * time.Millisecond
	// outagePause comes on top of an attempt's own re-sends.
	outagePause = 100 * time.Millisecond
	grid        = 100 * time.Millisecond
)

// A waiter is one call that may have to wait. Until it first sleeps, it is
// known to nobody and costs nothing.
type waiter struct {
	lock *lock
	ctx  context.Context // the caller's

	// What the latest attempt found.
	last                error
	owner, channel, key string
	due                 instant // when the lock may be free without anyone saying so
	rank                int64
	retry               instant // when to try again in any case; 0 if not set
	missed              uint64  // hub.missed before that attempt
	waited              bool

	ear *ear
}

// An ear is the part of a waiter that the hub writes to, under its lock.
type ear struct {
	wake    chan struct{}
	timer   *time.Timer // the waiter's own
	owner   string
	topic   *topic
	element *list.Element
	look    instant
	offer   notice
}

// mark is called before each request. Whatever was heard until now, that
// request will see for itself.
func (w *waiter) mark() {
	h := &w.lock.client.hub
	w.missed, w.retry = h.missed.Load(), 0
	if w.ear != nil {
		h.forget(w.ear)
	}
}

// expect records a place in a queue; watch records a lock that has none.
// due is in milliseconds, and negative if the lock has no expiry.
func (w *waiter) expect(owner, key string, due, rank int64) {
	w.watch(w.lock.client.hub.inbox, key, due)
	w.owner, w.rank = owner, rank
}

func (w *waiter) watch(channel, key string, due int64) {
	w.owner, w.channel, w.key, w.rank, w.due = "", channel, key, 0, never
	if due >= 0 {
		w.due = w.lock.client.now().add(millis(due + 1))
	}
}

func (w *waiter) lookAt(at instant) { w.retry = at }

func (w *waiter) takeOffer() (notice, bool) {
	if w.ear == nil {
		return notice{}, false
	}
	n := w.lock.client.hub.forget(w.ear)
	return n, n.offer
}

// deadline gives the first attempt the whole timeout; later ones end with the wait.
func (w *waiter) deadline(now, until instant) instant {
	if deadline := now.add(w.lock.client.timeout); w.last == nil || deadline < until {
		return deadline
	}
	return until
}

// await repeats try until it succeeds, fails for good, or the wait runs out.
func (w *waiter) await(ctx context.Context, until instant, try func(deadline instant) error) error {
	c := w.lock.client
	defer w.leave()
	for {
		if err := c.usable(ctx); err != nil {
			return err
		}
		began := c.now()
		err := try(w.deadline(began, until))
		if err == nil {
			return nil
		}
		now, busy := c.now(), errors.Is(err, ErrBusy)
		switch {
		case w.last != nil && now >= until && passing(err) && until.sub(began) < c.timeout/4:
			return w.last // too little time to call it an outage
		case now >= until, !busy && (!passing(err) || !c.reached()):
			return err
		case !busy:
			w.lookAt(now.add(outagePause))
		}
		w.last = err
		if !w.sleep(ctx, until, busy) {
			return w.last
		}
	}
}

// began reports, once, that the call has to wait.
func (w *waiter) began() {
	if !w.waited {
		w.waited = true
		w.lock.emit(w.ctx, EventWaited, 0, nil)
	}
}

// sleep returns when there is a reason to try again, or false if the wait has
// run out first.
func (w *waiter) sleep(ctx context.Context, until instant, listen bool) bool {
	c := w.lock.client
	w.began()
	if w.ear == nil {
		w.ear = &ear{wake: make(chan struct{}, 1), timer: time.NewTimer(longest), look: never}
	}
	now := c.now()
	next := now.add(checkInEvery).floor(grid)
	if w.retry != 0 {
		next = min(next, w.retry)
	}
	if listen {
		place := time.Duration(w.rank) * pollPerPlace
		if !c.hub.listen(w) {
			next = min(next, now.add(pollEvery+place))
		}
		// Those behind the head look too, in case it has died, but less often.
		next = min(next, max(w.due, now.add(min(place, 4*grid))))
	}

	for ; ; now = c.now() {
		next = min(next, c.hub.lookOf(w.ear))
		if now >= until || now >= next {
			return now < until
		}
		w.ear.timer.Reset(min(next, until).sub(now))
		select {
		case <-w.ear.wake:
		case <-w.ear.timer.C:
		case <-ctx.Done():
			return true
		case <-c.closed:
			return true
		}
	}
}

func (w *waiter) leave() {
	if w.ear != nil {
		w.lock.client.hub.leave(w.ear)
		w.ear.timer.Stop()
	}
}
