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

// timer returns a running timer, which goes back through putTimer.
func (c *Client) timer(d time.Duration) *time.Timer {
	t, _ := c.timers.Get().(*time.Timer)
	if t == nil {
		return time.NewTimer(d)
	}
	t.Reset(d)
	return t
}

func (c *Client) putTimer(t *time.Timer) {
	t.Stop()
	c.timers.Put(t)
}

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
