package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

var (
	listTime     = metric{"time, ms", lower}
	listTimeEach = metric{"a lock, µs", lower}
	listHeap     = metric{"heap near the end, KiB", neither}
)

// hushLimit is well within the time that a silent waiter keeps its place.
const hushLimit = 500 * time.Millisecond

// beside returns the script time of a cycle of probe on a lock that fill has
// crowded. The crowd's link is silent meanwhile, so that its renewals and
// check-ins are not billed to the probe.
func beside(t *turn, fill func(target, *leasehold.Client) error, probe func(*leasehold.Client) error) (sample, error) {
	at, err := t.reachByLink(0)
	if err != nil {
		return nil, err
	}
	crowd, err := t.client(at)
	if err != nil {
		return nil, err
	}
	c, err := t.client(at.direct())
	if err != nil {
		return nil, err
	}
	if err := fill(at, crowd); err != nil {
		return nil, err
	}
	at.link.Silence(faultlink.Requests)
	defer at.link.Resume()
	if err := probe(c); err != nil { // connects, and outlasts what the crowd had already sent
		return nil, err
	}
	from, err := at.spent(t.ctx)
	if err != nil {
		return nil, err
	}
	cycles := 0
	for start := time.Now(); cycles == 0 || time.Since(start) < min(t.duration/4, hushLimit); cycles++ {
		if err := probe(c); err != nil {
			return nil, err
		}
	}
	to, err := at.spent(t.ctx)
	return sample{scriptPerCall: float64((to.scripts - from.scripts).Microseconds()) / float64(cycles)}, err
}

func cycleOf(t *turn, u use) func(*leasehold.Client) error {
	return func(c *leasehold.Client) error { return u(c, 0, leasehold.AutoRenew)(t.ctx, orderName(0), noWork) }
}

func besideReaders(t *turn, n int) (sample, error) {
	return beside(t, func(_ target, c *leasehold.Client) error {
		return each(n, func(int) error {
			_, _, err := c.RWMutex(orderName(0)).TryRLock(t.ctx, 0, longLease)
			return err
		})
	}, cycleOf(t, readWrite(1)))
}

func besidePermits(t *turn, n int) (sample, error) {
	return beside(t, func(_ target, c *leasehold.Client) error {
		return each(n, func(int) error {
			_, _, err := c.Semaphore(orderName(0), n+1).TryAcquire(t.ctx, 1, 0, longLease)
			return err
		})
	}, cycleOf(t, semaphore(1, n+1)))
}

func besideWaiters(t *turn, n int) (sample, error) {
	return beside(t, func(at target, c *leasehold.Client) error {
		if _, err := holdMany(t, c, 1, longLease); err != nil {
			return err
		}
		_, err := park(t, at, []*leasehold.Client{c}, n, 1)
		return err
	}, func(c *leasehold.Client) error {
		err := mutex()(c, 2*time.Millisecond, leasehold.AutoRenew)(t.ctx, orderName(0), func(context.Context) error { return errOverlap })
		if errors.Is(err, errBusy) {
			return nil
		}
		return err
	})
}

// listLocks lists n locks twice: for the time, then for what the iterator keeps.
func listLocks(t *turn, n int) (sample, error) {
	at, err := t.reach(single)
	if err != nil {
		return nil, err
	}
	// A turn of its own, so that the holder is closed and its memory freed.
	if _, err := (&turn{config: t.config, ctx: t.ctx}).take(entrant{run: func(t *turn) (sample, error) {
		holder, err := t.client(at)
		if err == nil {
			_, err = holdMany(t, holder, n, longLease)
		}
		return nil, err
	}}); err != nil {
		return nil, err
	}
	c, err := t.client(at)
	if err != nil {
		return nil, err
	}
	list := func(nearEnd func()) error {
		seen := 0
		for _, err := range c.List(t.ctx, "order:") {
			if err != nil {
				return err
			}
			if seen++; seen == n*9/10 {
				nearEnd()
			}
		}
		if seen < n {
			return fmt.Errorf("listed %d of %d locks", seen, n)
		}
		return nil
	}
	runtime.GC()
	start := time.Now()
	if err := list(func() {}); err != nil {
		return nil, err
	}
	took, heap := time.Since(start).Seconds(), liveHeap()
	err = list(func() { heap = liveHeap() - heap })
	return sample{listTime: took * 1e3, listTimeEach: took * 1e6 / float64(n), listHeap: heap / 1024}, err
}
