package wake

import (
	"context"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/wire"
)

const (
	// A reservation lasts 3 s from the waiter's last check-in, and the waiter needs
	// 2 s of it to start work. So it checks in more often than once a second.
	checkInEvery = 900 * time.Millisecond
	// A waiter that can hear nothing polls instead, more slowly further back.
	pollEvery, pollPerPlace = 20 * time.Millisecond, 10 * time.Millisecond
)

// A Watch is what a refused attempt found to wait for.
type Watch struct {
	Key string
	// Owner is set for a place in a queue. Rank is how many are ahead of it, and
	// Arrival is its score there.
	Owner         string
	Rank, Arrival int64
	// Channel is otherwise where the lock's release is announced. OneWins is set if
	// only one waiter can profit from that, and Reader if this one wants to read.
	Channel         string
	OneWins, Reader bool
	// Due is the time until the lock may be free without anyone saying so. It is
	// negative if the lock has no expiry.
	Due time.Duration
}

// A Waiter is one call that may have to wait. Until it first sleeps, it is known
// to nobody and costs nothing. Only its own goroutine uses it.
type Waiter struct {
	hub      *Hub
	watch    Watch
	due      clock.Instant
	retryAt  clock.Instant
	missed   uint64 // What Hub.missed was before the latest attempt.
	listener *listener
}

// NewWaiter returns a Waiter, which must Leave in the end.
func (h *Hub) NewWaiter() Waiter { return Waiter{hub: h, retryAt: clock.Never} }

// Mark is called before each request. Whatever was heard until now, that request
// will see for itself.
func (w *Waiter) Mark() {
	w.missed, w.retryAt, w.watch = w.hub.missed.Load(), clock.Never, Watch{}
	w.Reservation()
}

// Reservation returns the reservation that has come since Mark, if any, and
// forgets what has been heard.
func (w *Waiter) Reservation() *wire.Reservation {
	l := w.listener
	if l == nil {
		return nil
	}
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	reservation := l.reservation
	l.lookAt, l.reservation = clock.Never, nil
	return reservation
}

// inLine calls f with the waiter's line, if it is in one.
func (w *Waiter) inLine(f func(*listener, *line)) {
	if l := w.listener; l != nil {
		w.hub.mu.Lock()
		defer w.hub.mu.Unlock()
		if l.line != nil {
			f(l, l.line)
		}
	}
}

// Vouches returns what the owner's check-in is to say for the back of its line: the
// arrival of the line's oldest waiter. It returns 0 if nobody rests there.
func (w *Waiter) Vouches(owner string) (oldest int64) {
	w.inLine(func(l *listener, n *line) {
		if l.owner == owner && len(n.back) > 0 {
			oldest = max(n.front[0].arrival, 1)
		}
	})
	return oldest
}

// ShareOutage tells the waiter's line that an attempt has met an outage.
func (w *Waiter) ShareOutage(err error) { w.inLine(func(_ *listener, n *line) { n.outage = err }) }

// Outage returns the one that the waiter's line is in, if any.
func (w *Waiter) Outage() (err error) {
	w.inLine(func(_ *listener, n *line) { err = n.outage })
	return err
}

// Watch says what the next Sleep listens for.
func (w *Waiter) Watch(watch Watch) {
	if w.watch, w.due = watch, clock.Never; watch.Owner != "" {
		w.watch.Channel, w.watch.OneWins = w.hub.cfg.Inbox, false
	}
	if watch.Due >= 0 {
		w.due = w.hub.cfg.Clock.Now().Add(watch.Due + time.Millisecond)
	}
}

// RetryAt ends the next Sleep by that time, whatever is heard.
func (w *Waiter) RetryAt(at clock.Instant) { w.retryAt = at }

// Sleep returns true when there is a reason to try again, or when ctx ends or stop
// is closed. It returns false if until comes first.
func (w *Waiter) Sleep(ctx context.Context, stop <-chan struct{}, until clock.Instant) bool {
	if w.listener == nil {
		w.listener = &listener{bell: clock.NewBell(), lookAt: clock.Never}
	}
	h, l := w.hub, w.listener
	for checkIn := w.subscribe(); ; {
		h.mu.Lock()
		next := min(w.retryAt, l.lookAt)
		if !l.resting() || w.watch.Channel == "" {
			next = min(next, checkIn)
		}
		h.mu.Unlock()
		now := h.cfg.Clock.Now()
		if now >= until || now >= next {
			return now < until
		}
		l.bell.RingBy(min(next, until), now)
		select {
		case <-l.bell.C:
		case <-ctx.Done():
			return true
		case <-stop:
			return true
		}
	}
}

// subscribe listens for what is watched, and returns when to look even if nothing is heard.
func (w *Waiter) subscribe() clock.Instant {
	now := w.hub.cfg.Clock.Now()
	next := now.Add(checkInEvery).Floor(clock.Grid)
	if w.watch.Channel == "" {
		return next
	}
	place := time.Duration(w.watch.Rank) * pollPerPlace
	if !w.hub.listen(w) {
		next = min(next, now.Add(pollEvery+place))
	}
	// Those behind the head look too, in case it has died, but less often.
	return min(next, max(w.due, now.Add(min(place, 4*clock.Grid))))
}

// Leave stops listening, until the next Sleep.
func (w *Waiter) Leave() {
	if l := w.listener; l != nil {
		w.hub.mu.Lock()
		w.hub.part(l)
		w.hub.mu.Unlock()
		l.bell.Silence()
	}
}
