// Package leasehold provides distributed locks on Redis: a re-entrant [Mutex],
// an [RWMutex], a [Semaphore], a [MultiMutex] and a [Latch].
//
//	ctx, hold, err := mu.TryLock(ctx, 2*time.Second, leasehold.AutoRenew)
//	if err != nil {
//		return err // errors.Is(err, leasehold.ErrBusy): someone else has it
//	}
//	defer mu.Unlock(hold)
//	return charge(ctx, order)
//
// Go has no thread identity, so ownership is split in three. A lock value is
// only a name, and is safe to share. The [Hold] is what you release. The returned
// context carries ownership down the call chain: it re-enters the lock, and it
// ends before the lock can be lost.
//
// Every lock is a lease, so that it outlives a dead holder only briefly. With
// [AutoRenew] a watchdog renews it; an explicit lease is fixed. Waiters are
// served in order of arrival, across processes. [Mutex.Do] and [Wrap] run a
// function under a lock.
//
// No lock can stop a process that is paused past its lease, or work that ignores
// its context, and none outlasts a server that loses its data. Where two holders
// must do no harm, use [Fenced] and have the store check the token.
package leasehold
