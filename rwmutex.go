package leasehold

import (
	"context"
	"time"

	"github.com/leasehold/leasehold/internal/wire"
)

// An RWMutex admits any number of readers or one writer, in order of arrival,
// so that neither starves.
type RWMutex struct{ w Mutex }

// RWMutex returns the read-write lock of that name.
func (c *Client) RWMutex(name string, opts ...LockOption) *RWMutex {
	rw := &RWMutex{}
	rw.w.spec.init(c, KindRWMutex, wire.Writer, opts, name)
	return rw
}

// Lock is [Mutex.Lock] for the writer.
func (rw *RWMutex) Lock(ctx context.Context) (context.Context, *Hold, error) { return rw.w.Lock(ctx) }

// TryLock is [Mutex.TryLock] for the writer.
func (rw *RWMutex) TryLock(ctx context.Context, wait, lease time.Duration) (context.Context, *Hold, error) {
	return rw.w.TryLock(ctx, wait, lease)
}

// Unlock releases a hold from Lock or TryLock.
func (rw *RWMutex) Unlock(h *Hold) error { return rw.w.Unlock(h) }

// Do is [Mutex.Do] for the writer.
func (rw *RWMutex) Do(ctx context.Context, wait, lease time.Duration, fn func(context.Context) error) error {
	return rw.w.Do(ctx, wait, lease, fn)
}

// RLock is TryRLock(ctx, [Forever], [AutoRenew]).
func (rw *RWMutex) RLock(ctx context.Context) (context.Context, *Hold, error) {
	return rw.TryRLock(ctx, Forever, AutoRenew)
}

// TryRLock is [Mutex.TryLock] for a reader, which has a lease of its own.
//
// Inside a read or write hold it re-enters that hold, and never waits behind a
// queued writer. Asking for the write lock inside a read hold is [ErrInvalid].
// [WithoutHolds] makes a context that re-enters nothing.
//
// Releasing the write hold while a read hold inside it remains is a downgrade: other
// readers enter, no writer gets in between, and the owner can no longer write.
func (rw *RWMutex) TryRLock(ctx context.Context, wait, lease time.Duration) (context.Context, *Hold, error) {
	return lock{&rw.w.spec, 1}.acquire(ctx, wait, lease)
}

// RUnlock releases a hold from RLock or TryRLock.
func (rw *RWMutex) RUnlock(h *Hold) error { return lock{&rw.w.spec, 1}.unlock(h) }

// IsHeld is [Mutex.IsHeld], for a reader or the writer.
func (rw *RWMutex) IsHeld(ctx context.Context) bool { return rw.w.IsHeld(ctx) }

// HoldCount is [Mutex.HoldCount], for a reader or the writer.
func (rw *RWMutex) HoldCount(ctx context.Context) int { return rw.w.HoldCount(ctx) }

// IsLocked asks Redis whether there is a reader or a writer.
func (rw *RWMutex) IsLocked(ctx context.Context) (bool, error) { return rw.w.IsLocked(ctx) }

// ForceUnlock is [Mutex.ForceUnlock] for the writer or all the readers.
func (rw *RWMutex) ForceUnlock(ctx context.Context) (bool, error) { return rw.w.ForceUnlock(ctx) }

// Key returns the Redis key of the lock's hash.
func (rw *RWMutex) Key() string { return rw.w.Key() }
