// Package gocronlock lets the gocron v2 schedulers of several processes share their
// jobs. A [Locker] gives each run to whichever scheduler asks first, and an [Elector]
// gives every run to one scheduler.
package gocronlock

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/go-co-op/gocron/v2"

	"github.com/leasehold/leasehold"
)

// A Locker is a [gocron.Locker]. A job's lock is the mutex named "gocron:" and then
// the job's name.
type Locker struct {
	client *leasehold.Client
	opts   []leasehold.LockOption
}

// NewLocker returns a Locker to pass to [gocron.WithDistributedLocker].
//
// Each run keeps its lock for at least minHold, or a fast job would be over before the
// other schedulers asked, and they would run the tick again. Choose more than the
// schedulers' timers differ by, and less than the job's interval less that difference.
func NewLocker(c *leasehold.Client, minHold time.Duration, opts ...leasehold.LockOption) (*Locker, error) {
	if c == nil {
		return nil, invalid("the Client is nil")
	}
	if minHold <= 0 {
		return nil, invalid("minHold must be positive")
	}
	// gocron ends a job's context at Shutdown, while the job may still be running.
	return &Locker{c, slices.Concat(opts, []leasehold.LockOption{leasehold.MinHold(minHold), leasehold.UntilUnlock()})}, nil
}

// Lock takes a job's lock without waiting, and renews it until it is unlocked. The
// error matches [leasehold.ErrBusy] if another run has it.
func (l *Locker) Lock(ctx context.Context, job string) (gocron.Lock, error) {
	_, hold, err := l.client.Mutex("gocron:"+job, l.opts...).TryLock(leasehold.WithoutHolds(ctx), 0, 0)
	if err != nil {
		return nil, err
	}
	return lock{hold}, nil
}

type lock struct{ hold *leasehold.Hold }

func (l lock) Unlock(context.Context) error { return l.hold.Unlock() }

func invalid(problem string) error {
	return fmt.Errorf("gocronlock: %w: %s", leasehold.ErrInvalid, problem)
}
