package sender

import (
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

const (
	// maxInFlight leaves room for overdue renewals in go-redis's pipeline pool of 10.
	maxInFlight = 8
	// A batch of this size keeps Redis and the client working side by side.
	// Batches grow towards maxBatch only behind a backlog.
	usualBatch = 128
	maxBatch   = 1024

	// A server is near for nearFor after it has answered within nearTrip.
	nearTrip, nearFor = 500 * time.Microsecond, 10 * time.Second
	// A lane is busy after busyStreak answers that each came within busyGap of the last.
	busyStreak, busyGap = 64, 2 * time.Millisecond
	// With a near server, a busy lane has more than busyInFlight batches in flight only
	// if each has worthABatch operations.
	busyInFlight, worthABatch = 2, 48
)

// A flow decides how many batches a lane has in flight, and how large they are.
type flow struct {
	// asking is the most requests for locks that one batch may have.
	asking    int
	nearUntil clock.Instant
	last      clock.Instant // When the latest batch was answered.
	streak    int
	// behind is since when more requests have been waiting than one round of batches can
	// carry, or is 0. It starts again after a silence, so a server that has paused is not behind.
	behind clock.Instant
}

// learn takes in that a batch with so many operations has taken that long, and that
// so many requests for locks are waiting.
//
// Slow answers may be the doing of other clients, so only the time tells how much the
// server can take. A batch that runs out of time is all wasted, and is sent again.
func (f *flow) learn(ops, waiting int, took, timeout time.Duration, now clock.Instant) {
	if took > timeout/4 {
		f.asking = max(min(f.asking, ops/2), usualBatch)
	} else {
		f.asking = min(max(f.asking, 2*ops), maxBatch)
	}
	if waiting <= maxInFlight*f.asking {
		f.behind = 0
	} else if f.behind == 0 || now.Sub(f.last) > timeout/2 {
		f.behind = now
	}
	if took < nearTrip {
		f.nearUntil = now.Add(nearFor)
	}
	if f.streak++; now.Sub(f.last) > busyGap {
		f.streak = 0
	}
	f.last = now
}

// shedBefore returns the time that a new request's caller must still be waiting at, for
// it to be sent. Under overload, one that has used half its time would be granted too
// late, and Redis would do nothing but grant and undo.
func (f *flow) shedBefore(timeout time.Duration, now clock.Instant) clock.Instant {
	if f.behind == 0 || now.Sub(f.behind) < timeout/4 {
		return 0
	}
	return now.Add(timeout / 2)
}

// gathers reports whether so many operations should wait for a batch that is in
// flight. A call costs Redis as much as several operations do. Where a round trip is
// little more than that, few large batches are answered sooner than many small ones.
func (f *flow) gathers(waiting int, now clock.Instant) bool {
	return waiting < worthABatch && f.streak >= busyStreak && now < f.nearUntil && now.Sub(f.last) < busyGap
}

// size returns how many of so many waiting operations the next batch takes.
func size(waiting int) int { return min(max(usualBatch, waiting/maxInFlight), maxBatch) }
