package conformance

import (
	"context"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/syncbuf"
	"github.com/leasehold/leasehold/internal/testredis"
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m, "8")) }

// defaultLease is that of a Client without WithLease.
const defaultLease = 30 * time.Second

// oneSlot as a prefix puts every lock on the shard that has this key.
const oneSlot = "{one}:"

var inOneSlot = leasehold.WithPrefix(oneSlot)

// defaultTimeout undoes the rig's longer one, which would hide a call that times out in a grace.
var defaultTimeout = leasehold.WithTimeout(2 * time.Second)

// recordStem follows the prefix in the keys that say which server is the primary.
const recordStem = "leasehold-primary:"

var replicated = map[rig.Topology]func(*testing.T) rig.Replicated{
	rig.Plain:    func(t *testing.T) rig.Replicated { return rig.NewPair(t) },
	rig.Sentinel: func(t *testing.T) rig.Replicated { return rig.NewWatched(t) },
	rig.Cluster:  func(t *testing.T) rig.Replicated { return rig.NewSharded(t) },
}

// onEachReplicated runs test through a plain, a failover and a cluster client.
func onEachReplicated(t *testing.T, test func(*testing.T, rig.Replicated)) {
	t.Parallel()
	for topology, start := range replicated {
		t.Run(string(topology), func(t *testing.T) {
			t.Parallel()
			test(t, start(t))
		})
	}
}

// onOneAndOnAQuorum runs test on servers with no replica, with the kinds of lock that they offer.
func onOneAndOnAQuorum(t *testing.T, test func(*testing.T, []*testredis.Server, []kind)) {
	t.Parallel()
	t.Run("one server", func(t *testing.T) {
		t.Parallel()
		test(t, rig.Independent(t, 1), kinds)
	})
	t.Run("quorum", func(t *testing.T) {
		t.Parallel()
		test(t, rig.Independent(t, 3), quorumKinds)
	})
}

// A locker takes one kind of lock, with AutoRenew.
type locker func(ctx context.Context, c *leasehold.Client, name string, wait time.Duration) (context.Context, *leasehold.Hold, error)

func mutex(ctx context.Context, c *leasehold.Client, name string, wait time.Duration) (context.Context, *leasehold.Hold, error) {
	return c.Mutex(name).TryLock(ctx, wait, leasehold.AutoRenew)
}

func fenced(ctx context.Context, c *leasehold.Client, name string, wait time.Duration) (context.Context, *leasehold.Hold, error) {
	return c.Mutex(name, leasehold.Fenced()).TryLock(ctx, wait, leasehold.AutoRenew)
}

func multi(ctx context.Context, c *leasehold.Client, name string, wait time.Duration) (context.Context, *leasehold.Hold, error) {
	return c.MultiMutex([]string{name, name + "+"}).TryLock(ctx, wait, leasehold.AutoRenew)
}

func writer(ctx context.Context, c *leasehold.Client, name string, wait time.Duration) (context.Context, *leasehold.Hold, error) {
	return c.RWMutex(name).TryLock(ctx, wait, leasehold.AutoRenew)
}

func reader(ctx context.Context, c *leasehold.Client, name string, wait time.Duration) (context.Context, *leasehold.Hold, error) {
	return c.RWMutex(name).TryRLock(ctx, wait, leasehold.AutoRenew)
}

func permits(ctx context.Context, c *leasehold.Client, name string, wait time.Duration) (context.Context, *leasehold.Hold, error) {
	return c.Semaphore(name, 3).TryAcquire(ctx, 2, wait, leasehold.AutoRenew)
}

// A kind is a way to hold a lock, and a way to ask for it that must then wait.
type kind struct {
	name        string
	hold, rival locker
	held, asked int // how much of the whole lock each of the two takes
}

const whole = 99

var (
	quorumKinds = []kind{{"mutex", mutex, mutex, whole, whole}, {"multi", multi, multi, whole, whole}}
	kinds       = append([]kind{
		{"fenced", fenced, fenced, whole, whole},
		{"writer", writer, reader, whole, 1},
		{"reader", reader, writer, 1, whole},
		{"permits", permits, permits, whole * 2 / 3, whole * 2 / 3},
	}, quorumKinds...)
)

// reach returns once c has been answered. Only then does it wait out an outage.
func reach(t *testing.T, c *leasehold.Client, name string) {
	t.Helper()
	rig.Await(t, "an answer", func() error {
		_, err := c.Inspect(t.Context(), name)
		return err
	})
}

// take returns a hold, after waiting for it if need be.
func take(t *testing.T, lock locker, c *leasehold.Client, name string) *leasehold.Hold {
	t.Helper()
	reach(t, c, name)
	_, h, err := lock(t.Context(), c, name, rig.Patience)
	require.NoError(t, err)
	return h
}

// try makes one attempt, and returns its error.
func try(t *testing.T, lock locker, c *leasehold.Client, name string) error {
	_, _, err := lock(t.Context(), c, name, 0)
	return err
}

// warm returns a Client that has used the deployment, and so met its replicas.
func warm(t *testing.T, a rig.Access, opts ...leasehold.Option) *leasehold.Client {
	t.Helper()
	c := a.Client(t, opts...)
	require.NoError(t, take(t, mutex, c, "warm").Unlock())
	return c
}

// each runs f for all the items at once.
func each[T any](items []T, f func(T)) {
	var all sync.WaitGroup
	for _, item := range items {
		all.Go(func() { f(item) })
	}
	all.Wait()
}

// A waiter is a call for a lock, under way in a goroutine of its own.
type waiter struct {
	done chan struct{}
	hold *leasehold.Hold
	err  error
}

func wait(t *testing.T, lock locker, c *leasehold.Client, name string) *waiter {
	w := &waiter{done: make(chan struct{})}
	go func() {
		defer close(w.done)
		_, w.hold, w.err = lock(t.Context(), c, name, leasehold.Forever)
	}()
	t.Cleanup(func() { <-w.done })
	return w
}

func (w *waiter) waiting() bool {
	select {
	case <-w.done:
		return false
	default:
		return true
	}
}

// entered returns the hold that the wait must end with.
func (w *waiter) entered(t *testing.T) *leasehold.Hold {
	t.Helper()
	receive(t, "the waiter to enter", w.done)
	require.NoError(t, w.err)
	return w.hold
}

func receive[T any](t *testing.T, what string, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(rig.Patience):
		t.Fatalf("waited %v for %s", rig.Patience, what)
	}
	return value
}

func awaitQueue(t *testing.T, c *leasehold.Client, name string, waiters int) {
	t.Helper()
	rig.Await(t, "the queue of "+name, func() error {
		info, err := c.Inspect(t.Context(), name)
		return rig.Want(err == nil && len(info.Waiters) == waiters, []any{info, err})
	})
}

// A contest is one lock with a holder, and a waiter of another Client.
type contest struct {
	name   string
	hold   *leasehold.Hold
	waiter *waiter
}

// contend starts a contest of each kind, named by stem and the kind.
func contend(t *testing.T, kinds []kind, stem string, holder, rival *leasehold.Client) (contests []contest) {
	t.Helper()
	for _, k := range kinds {
		name := stem + k.name
		reach(t, rival, name)
		contests = append(contests, contest{name, take(t, k.hold, holder, name), wait(t, k.rival, rival, name)})
	}
	return contests
}

// contendInQueue is contend for every kind, and returns once all have queued.
func contendInQueue(t *testing.T, stem string, holder, rival *leasehold.Client) []contest {
	t.Helper()
	contests := contend(t, kinds, stem, holder, rival)
	for _, c := range contests {
		awaitQueue(t, holder, c.name, 1)
	}
	return contests
}

// awaitRenewal returns once each hold has had a renewal confirmed that was sent
// after this call. A hold that is lost instead fails the test.
func awaitRenewal(t *testing.T, lease time.Duration, contests []contest) {
	t.Helper()
	beyond := time.Now().Add(lease)
	for _, c := range contests {
		rig.Await(t, "a renewal of "+c.name, func() error {
			return rig.Want(c.hold.Until().After(beyond) || c.hold.Err() != nil, c.hold.Until())
		})
		assert.NoError(t, c.hold.Err())
	}
}

// awaitDurable returns once the holders have had time to learn that the replica
// has their grants. Until then, a primary that falls silent ends their holds.
func awaitDurable(t *testing.T, s rig.Shard) {
	t.Helper()
	require.NoError(t, s.Primary.AwaitReplica())
	time.Sleep(3 * time.Second)
}

// handOff checks that each waiter is still out, and enters once the holder unlocks.
func handOff(t *testing.T, contests []contest) {
	t.Helper()
	for _, c := range contests {
		if assert.NoError(t, c.hold.Err()) {
			assert.True(t, c.waiter.waiting(), "the waiter for %s has stopped waiting", c.name)
			assert.NoError(t, c.hold.Unlock())
		}
	}
	for _, c := range contests {
		next := c.waiter.entered(t)
		if c.hold.Token() != 0 {
			assert.Greater(t, next.Token(), c.hold.Token())
		}
		assert.NoError(t, next.Unlock())
	}
}

// awaitNoLocks waits until no server has a key, but for records, token counters and
// tombstones, which outlive a lock by design. It gives up well within
// defaultLease, so a grant that merely lapses does not pass.
func awaitNoLocks(t *testing.T, servers ...*testredis.Server) {
	t.Helper()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		for _, s := range servers {
			keys, err := rig.Admin(s).Keys(t.Context(), "*").Result()
			assert.NoError(c, err)
			assert.Empty(c, slices.DeleteFunc(keys, func(key string) bool {
				return strings.HasSuffix(key, ":token") || strings.Contains(key, recordStem) ||
					rig.Admin(s).Get(t.Context(), key).Val() == "x"
			}))
		}
	}, defaultLease/3, 20*time.Millisecond)
}

// calls returns how often s has run a command.
func calls(s *testredis.Server, command string) int {
	count, _, _ := strings.Cut(strings.TrimPrefix(rig.Info(s, "commandstats", "cmdstat_"+command), "calls="), ",")
	n, _ := strconv.Atoi(count) // 0 if it never has
	return n
}

// A journal keeps what a Client logs.
type journal struct{ syncbuf.Buffer }

func (j *journal) option() leasehold.Option {
	return leasehold.WithLogger(slog.New(slog.NewTextHandler(j, nil)))
}
