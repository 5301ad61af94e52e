package main

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/leasehold/leasehold"
)

const permits = 8

var (
	ours         = usage("leasehold", mutex())
	oursRedisson = usage("leasehold, WithRedisson", mutex(), leasehold.WithRedisson())
	oursPlain    = usage("leasehold, WithPlainKeys", mutex(), leasehold.WithPlainKeys(nil))

	kindMutex     = ours.called("Mutex")
	kindFenced    = usage("Mutex, Fenced", mutex(leasehold.Fenced()))
	kindWrite     = usage("RWMutex, write", readWrite(0))
	kindRead      = usage("RWMutex, read", readWrite(1))
	kindSemaphore = usage("Semaphore, 1 of 8", semaphore(1, permits))
	kindAllPermit = usage("Semaphore, 8 of 8", semaphore(permits, permits))
)

// use is one way to call a Client.
type use func(c *leasehold.Client, wait, lease time.Duration) locker

func usage(name string, u use, opts ...leasehold.Option) library {
	return library{name, func(t *turn, at target, terms terms) (locker, error) {
		c, err := t.client(at, opts...)
		if err != nil {
			return nil, err
		}
		wait := leasehold.Forever
		if terms.noWait {
			wait = 0
		}
		return u(c, wait, cmp.Or(terms.lease, leasehold.AutoRenew)), nil
	}}
}

// client returns a Client that lasts until the turn ends.
func (t *turn) client(at target, opts ...leasehold.Option) (c *leasehold.Client, err error) {
	if rdbs := t.connect(at); at.kind == quorum {
		c, err = leasehold.NewQuorum(rdbs, opts...)
	} else {
		c, err = leasehold.New(rdbs[0], opts...)
	}
	if err == nil {
		t.atEnd(func() { _ = c.Close() })
	}
	return c, err
}

func refusal(err error) error { return busyIf(errors.Is(err, leasehold.ErrBusy), err) }

func mutex(opts ...leasehold.LockOption) use {
	return func(c *leasehold.Client, wait, lease time.Duration) locker {
		return func(ctx context.Context, name string, work func(context.Context) error) error {
			mu := c.Mutex(name, opts...)
			ctx, hold, err := mu.TryLock(ctx, wait, lease)
			if err != nil {
				return refusal(err)
			}
			return cmp.Or(work(ctx), mu.Unlock(hold))
		}
	}
}

// readWrite reads with the probability reads, and otherwise writes.
func readWrite(reads float64) use {
	return func(c *leasehold.Client, wait, lease time.Duration) locker {
		return func(ctx context.Context, name string, work func(context.Context) error) error {
			mu := c.RWMutex(name)
			lock, unlock := mu.TryLock, mu.Unlock
			if rand.Float64() < reads {
				lock, unlock = mu.TryRLock, mu.RUnlock
			}
			ctx, hold, err := lock(ctx, wait, lease)
			if err != nil {
				return refusal(err)
			}
			return cmp.Or(work(ctx), unlock(hold))
		}
	}
}

func semaphore(n, size int) use {
	return func(c *leasehold.Client, wait, lease time.Duration) locker {
		return func(ctx context.Context, name string, work func(context.Context) error) error {
			s := c.Semaphore(name, size)
			ctx, hold, err := s.TryAcquire(ctx, n, wait, lease)
			if err != nil {
				return refusal(err)
			}
			return cmp.Or(work(ctx), s.Release(hold))
		}
	}
}

func multiMutex(n int) library {
	return usage("MultiMutex of "+strconv.Itoa(n), func(c *leasehold.Client, wait, lease time.Duration) locker {
		return func(ctx context.Context, name string, work func(context.Context) error) error {
			names := make([]string, n)
			for i := range names {
				names[i] = name + ":" + strconv.Itoa(i)
			}
			mu := c.MultiMutex(names)
			ctx, hold, err := mu.TryLock(ctx, wait, lease)
			if err != nil {
				return refusal(err)
			}
			return cmp.Or(work(ctx), mu.Unlock(hold))
		}
	})
}

// nested holds a Mutex depth times over.
func nested(depth int) library {
	return usage("depth "+strconv.Itoa(depth), func(c *leasehold.Client, wait, lease time.Duration) locker {
		once := mutex()(c, wait, lease)
		lock := once
		for range depth - 1 {
			inner := lock
			lock = func(ctx context.Context, name string, work func(context.Context) error) error {
				return once(ctx, name, func(ctx context.Context) error { return inner(ctx, name, work) })
			}
		}
		return lock
	})
}
