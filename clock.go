package leasehold

import (
	"math"
	"time"
)

// An instant is a reading of the monotonic clock, counted from the Client's start.
type instant int64

const never instant = math.MaxInt64

func (c *Client) now() instant           { return instant(time.Since(c.start)) }
func (c *Client) at(t time.Time) instant { return instant(t.Sub(c.start)) }

func (i instant) add(d time.Duration) instant { return i + instant(min(d, longest)) }
func (i instant) sub(j instant) time.Duration { return time.Duration(i - j) }

// floor rounds down to a grid, so that requests due at about one time share a batch.
func (i instant) floor(grid time.Duration) instant { return i - i%instant(grid) }

// stamp is the instant as it travels to Redis and comes back in an offer.
func (i instant) stamp() int64 { return time.Duration(i).Milliseconds() }

func fromStamp(stamp int64) instant { return instant(millis(stamp)) }

func millis(n int64) time.Duration {
	return time.Duration(min(n, longest.Milliseconds())) * time.Millisecond
}

// safeUntil returns how long a lease can be relied on. It counts from sending,
// since Redis started the lease no earlier. The margin allows 1% for the clocks
// to drift apart, and a little for timers to fire late.
func safeUntil(sent instant, lease time.Duration) instant {
	return sent.add(lease - lease/100 - min(lease/20, 50*time.Millisecond) - time.Millisecond)
}

// A bell wakes one goroutine. It may ring for no reason.
type bell struct {
	wake    chan struct{}
	alarm   *time.Timer
	alarmAt instant
}

func newBell() bell { return bell{wake: make(chan struct{}, 1)} }

func (b *bell) silence() {
	if b.alarm != nil {
		b.alarm.Stop()
	}
}

func (b *bell) set(at, now instant) {
	b.alarmAt = at
	if wake := b.wake; b.alarm == nil {
		b.alarm = time.AfterFunc(at.sub(now), func() { signal(wake) })
	} else {
		b.alarm.Reset(at.sub(now))
	}
}

func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
