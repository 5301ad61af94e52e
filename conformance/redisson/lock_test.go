package redisson

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

func TestRedissonExcludes(t *testing.T) {
	eachOf(t, clashes, func(t *testing.T, s *stage, c clash) {
		names := []string{name(), "{tenant}" + name(), "a{tenant}" + name(), "заказ 100% " + name()}
		if !s.cluster {
			// On a cluster Redisson's own keys for these span slots.
			names = append(names, "a{b"+name(), "a}b"+name(), "a{}b"+name())
		}
		for _, n := range names {
			onlooker, rival := s.owner(c.side.other(), c.held, n), s.owner(c.side.other(), c.wanted, n)
			require.False(t, onlooker.isLocked(), n)

			holder := s.holder(c.side, c.held, long, n)
			require.True(t, s.exists(n), "the key is not the bare name %q", n)
			require.True(t, onlooker.isLocked(), n)
			require.False(t, try(rival, long), n)
			require.False(t, rival.start(20*time.Millisecond, long)(), n)

			holder.unlock()
			require.False(t, s.exists(n), n)
			require.False(t, onlooker.isLocked(), n)
			require.True(t, try(rival, long), n)
			rival.unlock()
		}
	})
}

func TestRedissonReentry(t *testing.T) {
	eachOf(t, clashes, func(t *testing.T, s *stage, c clash) {
		n := name()
		holder, rival := s.owner(c.side, c.held, n), s.owner(c.side.other(), c.wanted, n)
		for range 3 {
			require.True(t, try(holder, renewed))
		}
		for depth := 3; depth > 0; depth-- {
			require.Equal(t, depth, holder.depth())
			fields := s.fields(n)
			delete(fields, "mode")
			require.Equal(t, []string{fmt.Sprint(depth)}, slices.Collect(maps.Values(fields)))
			require.False(t, try(rival, long))
			holder.unlock()
		}
		require.True(t, try(rival, long))
	})
}

func TestRedissonWatchdogs(t *testing.T) {
	t.Parallel()
	eachOf(t, clashes, func(t *testing.T, s *stage, c clash) {
		n := name()
		holder := s.holder(c.side, c.held, renewed, n)
		require.False(t, s.owner(c.side.other(), c.wanted, n).start(2*lease, long)())
		require.Less(t, s.ttl(n), lease+time.Second)
		holder.unlock()
		s.holder(c.side.other(), c.wanted, long, n)
	})
}

func TestRedissonFixedLeaseRunsOut(t *testing.T) {
	t.Parallel()
	eachOf(t, clashes, func(t *testing.T, s *stage, c clash) {
		n, began := name(), time.Now()
		late := s.holder(c.side, c.held, lease, n)
		successor := s.owner(c.side.other(), c.wanted, n)
		require.True(t, successor.start(patience, long)())
		require.GreaterOrEqual(t, time.Since(began), lease-time.Millisecond)
		requireLost(t, late)
		successor.unlock()
	})
}

// requireLost has an owner find out that it has lost its lock, and unlock it.
func requireLost(t *testing.T, o owner) {
	t.Helper()
	await(t, "the holder to notice", func() bool { return o.depth() == 0 })
	switch o := o.(type) {
	case *goOwner:
		require.ErrorIs(t, o.holds[0].Unlock(), leasehold.ErrLost)
	case *javaOwner:
		_, err := o.send("unlock", "", "")(patience)
		require.ErrorContains(t, err, "IllegalMonitorStateException")
	}
}

func TestRedissonForceUnlock(t *testing.T) {
	eachOf(t, clashes, func(t *testing.T, s *stage, c clash) {
		n := name()
		breaker := s.owner(c.side.other(), c.held, n)
		require.False(t, breaker.forceUnlock())
		victim := s.holder(c.side, c.held, long, n)
		require.True(t, breaker.forceUnlock())
		require.False(t, s.exists(n))

		successor := s.holder(c.side.other(), c.wanted, long, n)
		requireLost(t, victim)
		successor.unlock()
	})
}

func TestRedissonMultiMutex(t *testing.T) {
	eachOf(t, []side{java, golang}, func(t *testing.T, s *stage, d side) {
		names := []string{name(), name(), name(), name()}
		slices.Sort(names)
		all := s.holder(d, multi, renewed, names...)
		require.False(t, try(s.owner(d.other(), multi, names...), renewed))
		for _, n := range names {
			require.False(t, try(s.owner(d.other(), mutex, n), long))
		}
		all.unlock()

		// One name in the other side's hands refuses the lot, and leaves none taken.
		one := s.holder(d.other(), mutex, long, names[2])
		require.False(t, try(all, renewed))
		await(t, "the other names to be free", func() bool {
			return !s.exists(names[0]) && !s.exists(names[1]) && !s.exists(names[3])
		})

		// Names already taken outlast their lease while the rest are waited for.
		got := all.start(patience, renewed)
		await(t, "the first names to be taken", func() bool { return s.exists(names[0]) && s.exists(names[1]) })
		require.False(t, s.owner(d.other(), mutex, names[0]).start(lease+time.Second, long)())
		one.unlock()
		require.True(t, got())
		all.unlock()
		s.holder(d.other(), multi, renewed, names...).unlock()
	})
}

func TestRedissonInspectAndBreak(t *testing.T) {
	eachOf(t, []kind{mutex, write, read}, func(t *testing.T, s *stage, k kind) {
		n := name()
		holder := s.jvm.owner(t, k, n)
		require.True(t, try(holder, long))
		require.True(t, try(holder, long))
		want, wantKind := leasehold.OwnerInfo{Owner: holder.ask("owner"), Depth: 2, Reader: k == read}, leasehold.KindRWMutex
		switch k {
		case mutex:
			wantKind = leasehold.KindMutex
		case write:
			want.Owner += ":write"
		}

		info, err := s.client.Inspect(t.Context(), n)
		require.NoError(t, err)
		require.Len(t, info.Holders, 1)
		want.Remaining = info.Holders[0].Remaining
		assert.InDelta(t, s.ttl(n), info.Holders[0].Remaining, float64(patience))
		assert.Equal(t, leasehold.LockInfo{Name: n, Key: n, Kind: wantKind, Holders: []leasehold.OwnerInfo{want}}, info)

		var listed []string
		for info, err := range s.client.List(t.Context(), n) {
			require.NoError(t, err)
			listed = append(listed, info.Holders[0].Owner)
		}
		assert.Equal(t, []string{want.Owner}, listed)

		waiter := s.jvm.owner(t, map[kind]kind{mutex: mutex, write: read, read: write}[k], n)
		got := waiter.start(long, long)
		waiter.awaitParked()
		require.False(t, s.breakOwner(n, s.jvm.owner(t, k, n).ask("owner")))
		require.Equal(t, 2, holder.depth())
		require.True(t, s.breakOwner(n, want.Owner))
		require.True(t, got())
		require.False(t, s.breakOwner(n, want.Owner))
		requireLost(t, holder)
		waiter.unlock()
	})
}

func (s *stage) breakOwner(name, owner string) bool {
	s.t.Helper()
	broken, err := s.client.Break(s.t.Context(), name, owner)
	require.NoError(s.t, err)
	return broken
}

// Reactive code has no thread to name, and passes any number as the owner.
func TestRedissonOwnerWithNegativeID(t *testing.T) {
	everywhere(t, func(t *testing.T, s *stage) {
		n := name()
		require.Equal(t, "true", s.jvm.owner(t, mutex, n).begin("tryLockAs", "-42", "")())
		require.False(t, try(s.goOwner(mutex, n), long))
		info, err := s.client.Inspect(t.Context(), n)
		require.NoError(t, err)
		require.Len(t, info.Holders, 1)
		require.True(t, s.breakOwner(n, info.Holders[0].Owner))
		require.False(t, s.exists(n))
	})
}

func TestRedissonNameOfAnotherKind(t *testing.T) {
	everywhere(t, func(t *testing.T, s *stage) {
		for _, kinds := range [][2]kind{{mutex, read}, {mutex, write}, {read, mutex}, {write, mutex}} {
			n := name()
			holder := s.holder(java, kinds[0], long, n)
			_, _, err := taker(s.client, kinds[1], n)(t.Context(), 0, long)
			require.ErrorIs(t, err, leasehold.ErrInvalid, kinds)
			holder.unlock()
		}
	})
}

func TestRedissonLeavesJavaObjects(t *testing.T) {
	everywhere(t, func(t *testing.T, s *stage) {
		for _, object := range []string{"map", "bucket", "semaphore"} {
			n := name()
			s.jvm.owner(t, mutex, n).begin("store", object, n)()
			before, err := s.rdb.Dump(t.Context(), n).Result()
			require.NoError(t, err)
			for _, k := range []kind{mutex, multi, read, write} {
				o := s.goOwner(k, n)
				_, _, err := o.take(t.Context(), patience, long)
				require.ErrorIs(t, err, leasehold.ErrInvalid, "%s on a %s", k, object)
				_, err = o.lock.ForceUnlock(t.Context())
				require.ErrorIs(t, err, leasehold.ErrInvalid, "%s on a %s", k, object)
			}
			require.Equal(t, before, s.rdb.Dump(t.Context(), n).Val())
			require.EqualValues(t, -1, s.ttl(n))
		}
	})
}
