// Package leaseholdtest runs code that takes locks in a test, with no Redis
// installed.
//
//	locks := leaseholdtest.New(t)
//	leaseholdtest.Busy(t, locks.Mutex("order:42"))
//	err := pay(t.Context(), locks, "42") // matches leasehold.ErrBusy
package leaseholdtest

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/embedded"
)

// New returns a Client on an empty in-process server of its own, on which leases
// run in real time. Both are closed when the test ends.
//
// One Client can stand for several replicas, since each acquisition is a new owner.
func New(tb testing.TB, opts ...leasehold.Option) *leasehold.Client {
	tb.Helper()
	server, err := embedded.Start()
	check(tb, "New", err)
	tb.Cleanup(server.Close)
	rdb := redis.NewClient(&redis.Options{Addr: server.Addr()})
	tb.Cleanup(func() { _ = rdb.Close() })
	c, err := leasehold.New(rdb, opts...)
	check(tb, "New", err)
	tb.Cleanup(func() { _ = c.Close() })
	return c
}

// A Locker is a Mutex, an RWMutex or a MultiMutex.
type Locker interface {
	TryLock(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error)
}

// Busy has another owner hold the lock until release is called or the test ends.
// It fails the test if the lock is not free.
func Busy(tb testing.TB, lock Locker) (release func()) {
	tb.Helper()
	_, hold, err := lock.TryLock(context.Background(), 0, leasehold.AutoRenew)
	check(tb, "Busy", err)
	return keep(tb, hold)
}

// BusyPermits is [Busy] for n permits of a semaphore.
func BusyPermits(tb testing.TB, s *leasehold.Semaphore, n int) (release func()) {
	tb.Helper()
	_, hold, err := s.TryAcquire(context.Background(), n, 0, leasehold.AutoRenew)
	check(tb, "BusyPermits", err)
	return keep(tb, hold)
}

func keep(tb testing.TB, hold *leasehold.Hold) (release func()) {
	// Unlock fails only if the test has broken the lock, or its server, itself.
	release = sync.OnceFunc(func() { hold.Unlock() })
	tb.Cleanup(release)
	return release
}

// Lose takes the lock of that name, of any kind, from all who hold it, as an
// eviction would. From then on their Unlock returns [leasehold.ErrLost], and
// their contexts end within about a second. It fails the test if nobody holds it.
func Lose(tb testing.TB, c *leasehold.Client, name string) {
	tb.Helper()
	ctx := context.Background()
	info, err := c.Inspect(ctx, name)
	check(tb, "Lose", err)
	lost := false
	for _, holder := range info.Holders {
		broken, err := c.Break(ctx, name, holder.Owner)
		check(tb, "Lose", err)
		lost = lost || broken
	}
	if !lost {
		tb.Fatalf("leaseholdtest.Lose: nobody holds %q; call Lose once the code under test has the lock", name)
	}
}

func check(tb testing.TB, call string, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatalf("leaseholdtest.%s: %v", call, err)
	}
}
