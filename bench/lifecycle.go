package main

import (
	"cmp"
	"context"
	"time"

	"github.com/leasehold/leasehold"
)

func lifecycle() []workload {
	return []workload{{
		name: "lifecycle", about: "UntilUnlock, Wanted, Semaphore.Do, Rule.Limit and a downgrade beside the bare Mutex, 512 goroutines, a new name each time.",
		metrics: rateAndCPU,
		entrants: busyServer.entrants(kindMutex,
			usage("Mutex, UntilUnlock", mutex(leasehold.UntilUnlock())),
			usage("Mutex, Wanted", wanted),
			usage("Semaphore.Do, 1 of 8", semaphoreDo),
			usage("Wrap, Limit of 8", wrap(permits)),
			usage("RWMutex, downgrade", downgrade)),
	}}
}

// wanted has each holder listen for waiters.
func wanted(c *leasehold.Client, wait, lease time.Duration) locker {
	return func(ctx context.Context, name string, work func(context.Context) error) error {
		ctx, hold, err := c.Mutex(name).TryLock(ctx, wait, lease)
		if err != nil {
			return refusal(err)
		}
		hold.Wanted()
		return cmp.Or(work(ctx), hold.Unlock())
	}
}

func semaphoreDo(c *leasehold.Client, wait, lease time.Duration) locker {
	return func(ctx context.Context, name string, work func(context.Context) error) error {
		return refusal(c.Semaphore(name, permits).Do(ctx, 1, wait, lease, work))
	}
}

// downgrade takes the write lock, turns it into a read lock, and works under that.
func downgrade(c *leasehold.Client, wait, lease time.Duration) locker {
	return func(ctx context.Context, name string, work func(context.Context) error) error {
		rw := c.RWMutex(name)
		ctx, write, err := rw.TryLock(ctx, wait, lease)
		if err != nil {
			return refusal(err)
		}
		ctx, read, err := rw.TryRLock(ctx, wait, lease)
		if err = cmp.Or(err, rw.Unlock(write)); err == nil {
			err = work(ctx)
		}
		return cmp.Or(err, rw.RUnlock(read))
	}
}
