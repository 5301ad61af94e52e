package leasehold

import (
	"context"
	"time"

	"github.com/leasehold/leasehold/internal/wire"
)

// A Mutex is an exclusive lock with a name. It is only the name: each
// acquisition is a new owner, so a Mutex is safe to share, and cheap to make
// for each use.
type Mutex struct{ spec spec }

// Mutex returns the lock of that name. Any bytes make a name, up to 4 KiB.
func (c *Client) Mutex(name string, opts ...LockOption) *Mutex {
	m := &Mutex{}
	m.spec.init(c, KindMutex, 1, opts, name)
	return m
}

// Lock is TryLock(ctx, [Forever], [AutoRenew]).
func (m *Mutex) Lock(ctx context.Context) (context.Context, *Hold, error) {
	return m.TryLock(ctx, Forever, AutoRenew)
}

// TryLock takes the lock, queueing for up to wait; with zero or less it makes
// one attempt. If others have the lock all that time, the error is [ErrBusy].
//
// With [AutoRenew] the lease is renewed until Unlock, or until ctx ends. Any
// other lease is fixed, unless the Mutex is [Renewed]. Ending ctx never releases
// the lock, since the work may still be running. If ctx is only to bound the wait,
// make the Mutex with [UntilUnlock].
//
// Do the work under the returned context. It ends before the lock can be lost,
// with a [context.Cause] that matches [ErrLost], and a call that is given it
// re-enters the lock; give a goroutine that runs beside the holder [WithoutHolds].
// On an error nothing is held, ctx comes back, and the Hold
// is nil.
func (m *Mutex) TryLock(ctx context.Context, wait, lease time.Duration) (context.Context, *Hold, error) {
	return m.spec.whole().acquire(ctx, wait, lease)
}

// Unlock releases a hold of this lock: see [Hold.Unlock]. The key goes with the
// last of an owner's holds. It never touches a later owner's lock.
func (m *Mutex) Unlock(h *Hold) error { return m.spec.whole().unlock(h) }

// Do runs fn under the lock, and releases it when fn returns, panics or exits
// its goroutine. A renewed lease is renewed until then, even after ctx has ended.
//
// It returns TryLock's error without running fn, or else fn's, joined with
// [ErrLost] if the lock was lost meanwhile. A release that fails is only logged.
func (m *Mutex) Do(ctx context.Context, wait, lease time.Duration, fn func(context.Context) error) error {
	return m.spec.whole().do(ctx, wait, lease, fn)
}

// IsHeld reports whether ctx derives from a live hold of this lock. It does no I/O.
func (m *Mutex) IsHeld(ctx context.Context) bool { return m.HoldCount(ctx) > 0 }

// HoldCount returns how many unreleased holds the owner behind ctx has, or 0 if
// ctx does not hold the lock. It does no I/O.
func (m *Mutex) HoldCount(ctx context.Context) int { return m.spec.holdCount(ctx) }

// IsLocked asks Redis whether anyone has the lock.
func (m *Mutex) IsLocked(ctx context.Context) (bool, error) {
	r := m.spec.ask(ctx, wire.Peek, "")
	return r.Code == wire.OK, r.Err
}

// ForceUnlock frees the lock whoever has it, and reports whether anyone did. The
// next waiter enters at once, while the holder needs about a second to notice.
// The request is never sent twice, so after [ErrUnavailable] it may have run.
func (m *Mutex) ForceUnlock(ctx context.Context) (bool, error) {
	r := m.spec.ask(ctx, wire.Force, "")
	return r.Code == wire.OK, r.Err
}

// Key returns the Redis key of the lock's hash.
func (m *Mutex) Key() string { return m.spec.targets[0].key }
