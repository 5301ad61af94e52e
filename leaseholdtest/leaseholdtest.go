// Package leaseholdtest runs code that takes locks in a test, with no Redis
// installed.
//
//	locks := leaseholdtest.New(t)
//	leaseholdtest.Busy(t, locks.Mutex("order:42"))
//	err := pay(t.Context(), locks, "42") // matches leasehold.ErrBusy
//
// Inside a [testing/synctest] bubble, leases and waits run on the bubble's clock.
// Call [New] inside the bubble.
package leaseholdtest

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/embedded"
	"github.com/leasehold/leasehold/internal/testhook"
)

// A connection is how a Client of this package reaches its server.
type connection struct {
	server *embedded.Server
	link   *embedded.Link
	opts   []leasehold.Option
}

var connections sync.Map // *leasehold.Client → connection, until its test ends

// New returns a Client on an empty in-process server of its own. Both are closed
// when the test ends.
//
// One Client can stand for several replicas, since each acquisition is a new owner.
func New(tb testing.TB, opts ...leasehold.Option) *leasehold.Client {
	tb.Helper()
	server, err := embedded.StartInMemory()
	check(tb, "New", err)
	tb.Cleanup(server.Close)
	return connect(tb, "New", server, opts)
}

// Another returns a second Client on the server of c, as another process would
// have. It has the options of c, and then opts. It is closed when the test ends.
func Another(tb testing.TB, c *leasehold.Client, opts ...leasehold.Option) *leasehold.Client {
	tb.Helper()
	first := connectionOf(tb, "Another", c)
	return connect(tb, "Another", first.server, slices.Concat(first.opts, opts))
}

// Outage cuts c off from its server until end is called or the test ends. Its
// calls fail with [leasehold.ErrUnavailable], and its holds are lost if their
// leases run out meanwhile. Other Clients of the server carry on.
func Outage(tb testing.TB, c *leasehold.Client) (end func()) {
	tb.Helper()
	end = sync.OnceFunc(connectionOf(tb, "Outage", c).link.Cut())
	tb.Cleanup(end)
	return end
}

func connect(tb testing.TB, call string, server *embedded.Server, opts []leasehold.Option) *leasehold.Client {
	tb.Helper()
	link := server.Link()
	rdb := link.Client()
	tb.Cleanup(func() { _ = rdb.Close() })
	c, err := leasehold.New(rdb, opts...)
	check(tb, call, err)
	connections.Store(c, connection{server, link, slices.Clone(opts)})
	tb.Cleanup(func() {
		connections.Delete(c)
		_ = c.Close()
	})
	return c
}

func connectionOf(tb testing.TB, call string, c *leasehold.Client) connection {
	tb.Helper()
	found, ok := connections.Load(c)
	if !ok {
		tb.Fatalf("leaseholdtest.%s: the Client must come from New or Another, in a test that is still running", call)
	}
	return found.(connection)
}

// A Locker is a Mutex, an RWMutex or a MultiMutex.
type Locker interface {
	TryLock(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error)
}

// Busy has another owner hold the lock until release is called or the test ends.
// The lock is then free, whatever its [leasehold.MinHold]. Busy fails the test if
// the lock is not free to begin with.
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
	release = sync.OnceFunc(func() {
		testhook.DropMinHold(hold)
		hold.Unlock()
	})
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
