// Package leasehold provides distributed locks on Redis: a re-entrant [Mutex],
// an [RWMutex], a [Semaphore], a [MultiMutex] and a [Latch].
//
//	mu := locks.Mutex("order:42", leasehold.UntilUnlock())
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
// ends before the lock can be lost. A goroutine that must wait its turn is started
// with [WithoutHolds]:
//
//	go work(leasehold.WithoutHolds(context.WithoutCancel(ctx)))
//
// Every lock is a lease, so that it outlives a dead holder only briefly. With
// [AutoRenew] a watchdog renews it; an explicit lease is fixed. Renewal stops when
// the caller's context ends, even if the work runs on. [UntilUnlock] renews either
// lease until Unlock instead. [Mutex.Do] and [Wrap] run a function under a lock, and
// go on renewing until it returns.
//
// Waiters are served in order of arrival, across processes. [Client.Shutdown] lets
// work finish before the process exits. Package election picks a leader.
//
// No lock can stop a process that is paused past its lease, or work that ignores
// its context, and none outlasts a server that loses its data. Where two holders
// must do no harm, use [Fenced] and have the store check the token.
package leasehold
