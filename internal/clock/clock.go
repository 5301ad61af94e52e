// Package clock has the monotonic time that every layer counts in.
package clock

import (
	"math"
	"time"
)

// An Instant is a reading of a Clock.
type Instant int64

const (
	// Never is after every other Instant.
	Never Instant = math.MaxInt64
	// Longest stands in for any longer duration, so that sums cannot overflow.
	Longest = 100 * 365 * 24 * time.Hour
	// Grid is what background work is rounded to, so that requests which fall due
	// at about one time share a batch.
	Grid = 100 * time.Millisecond
)

// A Clock reads the monotonic time since it was made.
type Clock struct{ start time.Time }

// New returns a Clock that starts now. Its readings are above zero, so that a
// zero Instant can mean "not set".
func New() Clock { return Clock{time.Now().Add(-time.Nanosecond)} }

// Now reads the clock.
func (c Clock) Now() Instant { return Instant(time.Since(c.start)) }

// Time converts a reading to a time.
func (c Clock) Time(i Instant) time.Time { return c.start.Add(time.Duration(i)) }

// Add returns the instant d later.
func (i Instant) Add(d time.Duration) Instant { return i + Instant(min(d, Longest)) }

// Sub returns the time since j.
func (i Instant) Sub(j Instant) time.Duration { return time.Duration(i - j) }

// Floor rounds down to a multiple of grid.
func (i Instant) Floor(grid time.Duration) Instant { return i - i%Instant(grid) }

// Millis converts milliseconds, as Redis counts them, to a duration.
func Millis(n int64) time.Duration {
	return time.Duration(min(n, Longest.Milliseconds())) * time.Millisecond
}

// SafeUntil returns how long a lease can be relied on. It counts from sending,
// since Redis started the lease no earlier. The margin allows 1% for the clocks
// to drift apart, and a little for timers to fire late.
func SafeUntil(sent Instant, lease time.Duration) Instant {
	return sent.Add(lease - lease/100 - min(lease/20, 50*time.Millisecond) - time.Millisecond)
}
