package leasehold

import (
	"context"
	"slices"
	"time"
)

const maxNames = 1000

// A MultiMutex holds the [Mutex] of each of several names, all or none. It takes
// them in sorted order, so callers that list them differently do not deadlock.
// Losing one name loses the hold.
type MultiMutex struct{ spec spec }

// MultiMutex returns the lock of up to 1,000 names. A repeated name counts once.
func (c *Client) MultiMutex(names []string, opts ...LockOption) *MultiMutex {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	m := &MultiMutex{}
	m.spec.init(c, KindMutex, 1, opts, names...)
	switch {
	case len(names) == 0 || len(names) > maxNames:
		m.spec.err = invalid("there are %d names; give from 1 to %d", len(names), maxNames)
	case m.spec.fenced:
		m.spec.err = invalid("several names have no one token; remove Fenced, or lock each name's Mutex")
	}
	return m
}

// Lock is TryLock(ctx, [Forever], [AutoRenew]).
func (m *MultiMutex) Lock(ctx context.Context) (context.Context, *Hold, error) {
	return m.TryLock(ctx, Forever, AutoRenew)
}

// TryLock is [Mutex.TryLock] for all the names. Those already taken are kept
// alive while it waits for the rest, and the lease starts with the last. Names
// that ctx holds are re-entered.
func (m *MultiMutex) TryLock(ctx context.Context, wait, lease time.Duration) (context.Context, *Hold, error) {
	return m.spec.whole().acquire(ctx, wait, lease)
}

// Unlock releases all the names: see [Hold.Unlock].
func (m *MultiMutex) Unlock(h *Hold) error { return m.spec.whole().unlock(h) }

// Do is [Mutex.Do] for all the names.
func (m *MultiMutex) Do(ctx context.Context, wait, lease time.Duration, fn func(context.Context) error) error {
	return m.spec.whole().do(ctx, wait, lease, fn)
}
