package contract

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// A namedKind takes one kind of lock, without waiting, so that Inspect finds it under name.
type namedKind struct {
	name  string
	kind  leasehold.Kind
	share leasehold.OwnerInfo // Reader and Permits
	take  func(ctx context.Context, c *leasehold.Client, name string, lease time.Duration, opts ...leasehold.LockOption) (context.Context, *leasehold.Hold, error)
}

var namedKinds = []namedKind{
	{"mutex", leasehold.KindMutex, leasehold.OwnerInfo{},
		func(ctx context.Context, c *leasehold.Client, name string, lease time.Duration, opts ...leasehold.LockOption) (context.Context, *leasehold.Hold, error) {
			return c.Mutex(name, opts...).TryLock(ctx, 0, lease)
		}},
	{"multi", leasehold.KindMutex, leasehold.OwnerInfo{},
		func(ctx context.Context, c *leasehold.Client, name string, lease time.Duration, opts ...leasehold.LockOption) (context.Context, *leasehold.Hold, error) {
			return c.MultiMutex([]string{name, "~" + name}, opts...).TryLock(ctx, 0, lease)
		}},
	{"writer", leasehold.KindRWMutex, leasehold.OwnerInfo{},
		func(ctx context.Context, c *leasehold.Client, name string, lease time.Duration, opts ...leasehold.LockOption) (context.Context, *leasehold.Hold, error) {
			return c.RWMutex(name, opts...).TryLock(ctx, 0, lease)
		}},
	{"reader", leasehold.KindRWMutex, leasehold.OwnerInfo{Reader: true},
		func(ctx context.Context, c *leasehold.Client, name string, lease time.Duration, opts ...leasehold.LockOption) (context.Context, *leasehold.Hold, error) {
			return c.RWMutex(name, opts...).TryRLock(ctx, 0, lease)
		}},
	{"semaphore", leasehold.KindSemaphore, leasehold.OwnerInfo{Permits: 2},
		func(ctx context.Context, c *leasehold.Client, name string, lease time.Duration, opts ...leasehold.LockOption) (context.Context, *leasehold.Hold, error) {
			return c.Semaphore(name, 3, opts...).TryAcquire(ctx, 2, 0, lease)
		}},
}

func (k namedKind) hold(t *testing.T, c *leasehold.Client, name string, lease time.Duration, opts ...leasehold.LockOption) (context.Context, *leasehold.Hold) {
	t.Helper()
	ctx, h, err := k.take(t.Context(), c, name, lease, opts...)
	require.NoError(t, err)
	return ctx, h
}

// onEachNamedKind runs test for each kind of lock that each topology has.
func onEachNamedKind(t *testing.T, topologies []topology, test func(t *testing.T, e *env, k namedKind)) {
	t.Parallel()
	for _, tp := range topologies {
		for _, k := range namedKinds {
			if tp.quorum && k.kind != leasehold.KindMutex || tp.redisson && k.kind == leasehold.KindSemaphore {
				continue
			}
			t.Run(tp.name+"/"+k.name, func(t *testing.T) {
				t.Parallel()
				test(t, newEnv(t, tp), k)
			})
		}
	}
}

func inspected(t *testing.T, c *leasehold.Client, name string) leasehold.LockInfo {
	t.Helper()
	info, err := c.Inspect(t.Context(), name)
	require.NoError(t, err)
	return info
}

func inspectedHolder(t *testing.T, c *leasehold.Client, name string) leasehold.OwnerInfo {
	t.Helper()
	holders := inspected(t, c, name).Holders
	require.Len(t, holders, 1)
	return holders[0]
}

func listedNames(t *testing.T, c *leasehold.Client, prefix string) (names []string) {
	t.Helper()
	for info, err := range c.List(t.Context(), prefix) {
		require.NoError(t, err)
		require.NotEmpty(t, info.Holders)
		names = append(names, info.Name)
	}
	return names
}

// listError returns the error that ends a List.
func listError(ctx context.Context, c *leasehold.Client) (last error) {
	for _, last = range c.List(ctx, "") { //nolint:revive // only the last value matters
	}
	return last
}

func TestInspectDescribesTheHolder(t *testing.T) {
	onEachNamedKind(t, allTopologies, func(t *testing.T, e *env, k namedKind) {
		const label = "job 7\n\x00\xff %s"
		c, onCall := e.client(leasehold.WithLease(time.Hour)), e.client()
		free := leasehold.LockInfo{Name: "a", Key: c.Mutex("a").Key()}
		assert.Equal(t, free, inspected(t, onCall, "a"))

		began := time.Now()
		ctx, h := k.hold(t, c, "a", time.Hour, leasehold.Label(label))
		eventually(t, "it has aged", func() bool { return inspectedHolder(t, onCall, "a").Age >= 20*time.Millisecond })
		info := inspected(t, onCall, "a")
		got, want := info.Holders[0], k.share
		assert.LessOrEqual(t, got.Age, time.Since(began)+2*time.Millisecond)
		assert.InDelta(t, time.Hour, got.Remaining, float64(time.Since(began)+2*time.Millisecond))
		want.Host, _ = os.Hostname()
		want.PID, want.Label, want.Depth = os.Getpid(), label, 1
		want.Owner, want.Age, want.Remaining = got.Owner, got.Age, got.Remaining
		whole := leasehold.LockInfo{Name: "a", Key: free.Key, Kind: k.kind, Holders: []leasehold.OwnerInfo{want}}
		if k.kind == leasehold.KindSemaphore {
			whole.Size = 3
		}
		assert.Equal(t, whole, info)
		assert.Equal(t, []string{"a"}, listedNames(t, onCall, "a"))

		if k.kind != leasehold.KindSemaphore {
			_, inner, err := k.take(ctx, c, "a", leasehold.AutoRenew)
			require.NoError(t, err)
			eventually(t, "the depth shows", func() bool { return inspectedHolder(t, onCall, "a").Depth == 2 })
			assert.Equal(t, label, inspectedHolder(t, onCall, "a").Label)
			require.NoError(t, inner.Unlock())
		}
		require.NoError(t, h.Unlock())
		assert.Equal(t, free, inspected(t, onCall, "a"))
	})
}

func TestInspectKeepsDetailsPastTheFirstLease(t *testing.T) {
	onEachNamedKind(t, []topology{onRedis, onRedisson}, func(t *testing.T, e *env, k namedKind) {
		c := e.client()
		_, h := k.hold(t, c, "a", 2*time.Second, leasehold.Label("job"))
		require.NoError(t, h.Extend(t.Context(), time.Hour))
		eventually(t, "the first lease is over", func() bool { return inspectedHolder(t, c, "a").Age > 2200*time.Millisecond })
		assert.Equal(t, "job", inspectedHolder(t, c, "a").Label)
	})
}

func TestInspectShowsAndBreaksMinHold(t *testing.T) {
	onEachNamedKind(t, []topology{onMiniredis, onRedis, onRedisson, onQuorum}, func(t *testing.T, e *env, k namedKind) {
		c := e.client()
		_, h := k.hold(t, c, "a", time.Minute, leasehold.MinHold(time.Hour), leasehold.Label("cron"))
		require.NoError(t, h.Unlock())
		eventually(t, "it is kept", func() bool { return inspectedHolder(t, c, "a").Kept })
		kept := inspectedHolder(t, c, "a")
		assert.Equal(t, "cron", kept.Label)
		assert.Greater(t, kept.Remaining, 50*time.Minute)
		broke, err := c.Break(t.Context(), "a", kept.Owner)
		require.NoError(t, err)
		assert.True(t, broke)
		assert.Empty(t, inspected(t, c, "a").Holders)
	})
}

func TestInspectShowsWaitersInOrder(t *testing.T) {
	onEach(t, queuedTopologies, func(t *testing.T, e *env) {
		c := e.client()
		ctx, cancel := context.WithCancel(t.Context())
		var wg sync.WaitGroup
		defer wg.Wait()
		defer cancel()
		for _, label := range []string{"old", "new"} {
			_, _, err := c.Semaphore("pool", 5, leasehold.Label(label)).Acquire(ctx, 2)
			require.NoError(t, err)
			eventually(t, "it has aged", func() bool { return inspected(t, c, "pool").Holders[0].Age > 5*time.Millisecond })
		}
		_, _, err := c.RWMutex("rw").Lock(ctx)
		require.NoError(t, err)
		for i, permits := range []int{4, 1, 3} {
			other, label := e.client(), leasehold.Label(fmt.Sprint("waiter ", i))
			wg.Go(func() { _, _, _ = other.Semaphore("pool", 5, label).Acquire(ctx, permits) })
			if i == 1 {
				wg.Go(func() { _, _, _ = other.RWMutex("rw").Lock(ctx) })
			} else {
				wg.Go(func() { _, _, _ = other.RWMutex("rw").RLock(ctx) })
			}
			eventually(t, "they wait", func() bool {
				return len(inspected(t, c, "pool").Waiters) == i+1 && len(inspected(t, c, "rw").Waiters) == i+1
			})
		}

		var got []string
		pool := inspected(t, c, "pool")
		for _, o := range append(pool.Holders, pool.Waiters...) {
			got = append(got, fmt.Sprintf("%s: %d permits, depth %d", o.Label, o.Permits, o.Depth))
			assert.Equal(t, os.Getpid(), o.PID)
		}
		assert.Equal(t, []string{"old: 2 permits, depth 1", "new: 2 permits, depth 1",
			"waiter 0: 4 permits, depth 0", "waiter 1: 1 permits, depth 0", "waiter 2: 3 permits, depth 0"}, got)
		rw := inspected(t, c, "rw").Waiters
		assert.Equal(t, []bool{true, false, true}, []bool{rw[0].Reader, rw[1].Reader, rw[2].Reader})

		eventually(t, "a waiter's age outlasts its check-ins", func() bool { return inspected(t, c, "pool").Waiters[0].Age > 1500*time.Millisecond })
		broke, err := c.Break(ctx, "pool", pool.Waiters[0].Owner)
		require.NoError(t, err)
		assert.False(t, broke, "a waiter holds nothing")
	})
}

func TestInspectLeavesOutADeadShare(t *testing.T) {
	onEach(t, []topology{onMiniredis, onRedis, onRedisson}, func(t *testing.T, e *env) {
		c := e.client()
		_, _, err := c.RWMutex("rw", leasehold.Label("living")).TryRLock(t.Context(), 0, time.Hour)
		require.NoError(t, err)
		_, _, err = c.RWMutex("rw", leasehold.Label("dead")).TryRLock(t.Context(), 0, 2*shortLease)
		require.NoError(t, err)
		eventually(t, "one reader is left", func() bool { return len(inspected(t, c, "rw").Holders) == 1 })
		assert.Equal(t, "living", inspectedHolder(t, c, "rw").Label)
	})
}

func TestInspectAndListWriteNothing(t *testing.T) {
	t.Parallel()
	e, _ := privateEnv(t)
	dead, c := e.client(), e.client()
	for _, k := range namedKinds {
		k.hold(t, dead, k.name, time.Hour, leasehold.Label("x"))
	}
	require.NoError(t, dead.Close())
	changes := func() string {
		return e.rdb.(*redis.Client).InfoMap(t.Context(), "persistence").Item("Persistence", "rdb_changes_since_last_save")
	}
	before := changes()
	require.NotEmpty(t, before)
	for _, k := range namedKinds {
		inspectedHolder(t, c, k.name)
	}
	assert.Len(t, listedNames(t, c, ""), len(namedKinds)+1)
	assert.Equal(t, before, changes())
}

func TestHolderDetailsAddNoRoundTrip(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, link := e.linked()
		eventually(t, "a lock and an unlock take a request each", func() bool {
			before := link.Stats().Requests
			_, h := namedKinds[0].hold(t, c, "a", time.Hour, leasehold.Label("job"))
			require.Equal(t, "job", inspectedHolder(t, e.client(), "a").Label)
			require.NoError(t, h.Unlock())
			return link.Stats().Requests-before == 2
		})
	})
}

// A large batch leaves the records for later. With so short a lease, a renewal
// is always due before the first look at the hold would be.
func TestInspectShowsTheDetailsOfABriefLeaseTakenUnderLoad(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c := e.client(leasehold.WithLease(200 * time.Millisecond))
		l, _ := asMany.of(c, "a", leasehold.Label("job"))
		// A busy machine may lose such a hold, and then gets another try.
		eventually(t, "the holder shows its label", func() bool {
			_, h, err := l.Lock(t.Context())
			if err != nil {
				return false
			}
			defer func() { _ = l.Unlock(h) }()
			bare := e.rdb.Exists(t.Context(), c.Mutex("a").Key()+":"+strings.Join(e.rdb.HKeys(t.Context(), c.Mutex("a").Key()).Val(), "")).Val() == 0
			holders := inspected(t, c, "a").Holders
			return bare && len(holders) == 1 && holders[0].Label == "job"
		})
	})
}

// Many holds taken at once travel in large batches, and fill several pages of SCAN.
func TestListManyWithDetails(t *testing.T) {
	onEach(t, []topology{onRedis, onCluster, onQuorum}, func(t *testing.T, e *env) {
		c := e.client(withPatience)
		want := map[string]int{}
		var wg sync.WaitGroup
		for i := range 700 {
			name := fmt.Sprint("order:", i)
			want[name] = os.Getpid()
			wg.Go(func() {
				_, _, err := c.Mutex(name).TryLock(t.Context(), 0, time.Hour)
				assert.NoError(t, err)
			})
		}
		wg.Wait()
		got := map[string]int{}
		eventually(t, "every holder shows its pid", func() bool {
			for info, err := range c.List(t.Context(), "order:") {
				require.NoError(t, err)
				got[info.Name] = info.Holders[0].PID
			}
			require.Len(t, got, len(want))
			return assert.ObjectsAreEqual(want, got)
		})
		for _, err := range c.List(t.Context(), "") {
			require.NoError(t, err)
			break // the runtime panics if List goes on
		}
	})
}

func TestListTakesPrefixesLiterally(t *testing.T) {
	names := []string{"a", "ab", "a*", "a*b", "a?", "a[b]", "a[", "a]", `a\`, `a\*`, "a^", "a{b}", "a{", "a}", "a}:queue", "a%", "a%7B", "a%25",
		"a\x00b", "a\xff\xfe", "a\n", "a b", "é", "*", "{}", "A"}
	// The SCAN of miniredis takes only patterns that are UTF-8.
	onEach(t, []topology{onRedis, onCluster, onRedisson, onQuorum}, func(t *testing.T, e *env) {
		c := e.client(leasehold.WithPrefix(e.prefix + `[x]*\:`))
		namedKinds[0].hold(t, e.client(leasehold.WithPrefix(e.prefix+`xy:`)), "a", time.Hour)
		prefixes := map[string]bool{"zz": true, "?": true, "[a]": true}
		for _, name := range names {
			namedKinds[0].hold(t, c, name, time.Hour)
			for i := range len(name) + 1 {
				prefixes[name[:i]] = true
			}
		}
		for prefix := range prefixes {
			var want []string
			for _, name := range names {
				if strings.HasPrefix(name, prefix) {
					want = append(want, name)
				}
			}
			// SCAN may repeat a key while other tests resize the table.
			got := map[string]bool{}
			for _, name := range listedNames(t, c, prefix) {
				got[name] = true
				assert.Contains(t, want, name, "prefix %q", prefix)
			}
			assert.Len(t, got, len(want), "prefix %q", prefix)
		}
	})
}

func TestListPassesOverOtherKeys(t *testing.T) {
	onEach(t, allTopologies, func(t *testing.T, e *env) {
		c, ctx := e.client(), t.Context()
		key := func(name string) string { return c.Mutex(name).Key() }
		for _, rdb := range e.connect() {
			require.NoError(t, rdb.Set(ctx, key("string"), "x", 0).Err())
			require.NoError(t, rdb.HSet(ctx, key("user"), "name", "Ada").Err())
			require.NoError(t, rdb.HSet(ctx, key("counts"), "visits", 1).Err())
			require.NoError(t, rdb.HSet(ctx, key("settings"), "mode", "read").Err())
			require.NoError(t, rdb.HSet(ctx, key("lock")+":cache", "a", "b").Err())
		}
		namedKinds[0].hold(t, c, "lock", time.Hour)
		if e.queued() {
			_, err := c.Latch("latch").TrySet(ctx, 1, time.Hour)
			require.NoError(t, err)
		}
		assert.Equal(t, []string{"lock"}, listedNames(t, c, ""))
		owner := inspectedHolder(t, c, "lock").Owner
		for _, name := range []string{"string", "user", "counts"} {
			_, err := c.Inspect(ctx, name)
			assert.ErrorIs(t, err, leasehold.ErrInvalid, name)
			_, err = c.Break(ctx, name, owner)
			assert.ErrorIs(t, err, leasehold.ErrInvalid, name)
			assert.Equal(t, int64(1), e.rdb.Exists(ctx, key(name)).Val())
		}
	})
}

func TestListOnAQuorumNeedsAMajority(t *testing.T) {
	t.Parallel()
	servers := []*testredis.Server{testredis.New(t), testredis.New(t), testredis.New(t)}
	e := newEnv(t, topology{quorum: true, start: func(*testing.T) []string {
		return []string{servers[0].Addr(), servers[1].Addr(), servers[2].Addr()}
	}})
	c := e.client()
	for _, name := range []string{"everywhere", "majority", "minority"} {
		namedKinds[0].hold(t, c, name, time.Hour)
		for _, s := range servers {
			eventually(t, "every server has it", func() bool { return s.Client().Exists(t.Context(), c.Mutex(name).Key()).Val() == 1 })
		}
	}
	require.NoError(t, servers[0].Client().Del(t.Context(), c.Mutex("majority").Key(), c.Mutex("minority").Key()).Err())
	require.NoError(t, servers[1].Client().Del(t.Context(), c.Mutex("minority").Key()).Err())
	assert.ElementsMatch(t, []string{"everywhere", "majority"}, listedNames(t, c, ""))

	// With a server down, a lock on one of the other two could not be told from a held one.
	require.NoError(t, servers[2].Client().Del(t.Context(), c.Mutex("minority").Key()).Err())
	servers[0].Kill()
	assert.ElementsMatch(t, []string{"everywhere", "majority"}, listedNames(t, c, ""))
	servers[1].Kill()
	assert.ErrorIs(t, listError(t.Context(), c), leasehold.ErrUnavailable)
}

func TestInspectionFailsOnTime(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, link := e.linked(leasehold.WithTimeout(200 * time.Millisecond))
		_, err := c.Inspect(t.Context(), "")
		assert.ErrorIs(t, err, leasehold.ErrInvalid)

		link.Silence(faultlink.Both)
		_, err = c.Inspect(t.Context(), "a")
		assert.ErrorIs(t, err, leasehold.ErrUnavailable)
		assert.ErrorIs(t, listError(t.Context(), c), leasehold.ErrUnavailable)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		assert.ErrorIs(t, listError(ctx, c), context.Canceled)
		require.NoError(t, c.Close())
		assert.ErrorIs(t, listError(t.Context(), c), leasehold.ErrClosed)
	})
}

func TestBreakOnlyTheGivenOwner(t *testing.T) {
	onEachNamedKind(t, allTopologies, func(t *testing.T, e *env, k namedKind) {
		c, onCall := e.client(), e.client()
		breaks := func(owner string) bool {
			broke, err := onCall.Break(t.Context(), "a", owner)
			require.NoError(t, err)
			return broke
		}
		_, h := k.hold(t, c, "a", time.Hour)
		earlier := inspectedHolder(t, onCall, "a").Owner
		require.NoError(t, h.Unlock())
		ctx, h := k.hold(t, c, "a", time.Hour)
		assert.False(t, breaks(earlier))
		for _, bad := range []string{"", "*", "mode"} {
			_, err := onCall.Break(t.Context(), "a", bad)
			assert.ErrorIs(t, err, leasehold.ErrInvalid)
		}

		owner := inspectedHolder(t, onCall, "a").Owner
		assert.True(t, breaks(owner))
		assert.Empty(t, inspected(t, onCall, "a").Holders)
		assert.ErrorIs(t, causeOf(t, ctx), leasehold.ErrLost)
		assert.False(t, breaks(owner))
		assert.ErrorIs(t, h.Unlock(), leasehold.ErrLost)
	})
}

func TestBreakLeavesOtherReadersAndLetsTheWaiterIn(t *testing.T) {
	onEach(t, []topology{onMiniredis, onRedis, onCluster, onRedisson}, func(t *testing.T, e *env) {
		c := e.client()
		for range 2 {
			_, _, err := c.RWMutex("rw").TryRLock(t.Context(), 0, time.Hour)
			require.NoError(t, err)
		}
		entered := make(chan error, 1)
		go func() {
			_, _, err := c.RWMutex("rw").Lock(t.Context())
			entered <- err
		}()
		readers := inspected(t, c, "rw").Holders
		require.Len(t, readers, 2)
		for i, reader := range readers {
			if i == 1 {
				assert.Equal(t, reader.Owner, inspectedHolder(t, c, "rw").Owner)
			}
			broke, err := c.Break(t.Context(), "rw", reader.Owner)
			require.NoError(t, err)
			require.True(t, broke)
		}
		assert.NoError(t, receive(t, entered))
	})
}
