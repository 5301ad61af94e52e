package conformance

import (
	"context"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// onEachOutage runs test on five servers, with a way to take some down.
func onEachOutage(t *testing.T, test func(t *testing.T, servers []*testredis.Server, down func(...*testredis.Server))) {
	t.Parallel()
	for name, stop := range map[string]func(*testing.T, *testredis.Server){
		"silent": func(t *testing.T, s *testredis.Server) { require.NoError(t, s.Freeze()) },
		"dead":   func(_ *testing.T, s *testredis.Server) { s.Kill() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, rig.Independent(t, 5), func(servers ...*testredis.Server) {
				for _, s := range servers {
					stop(t, s)
				}
			})
		})
	}
}

// awaitKey returns once every server has the key.
func awaitKey(t *testing.T, key string, servers ...*testredis.Server) {
	t.Helper()
	for _, s := range servers {
		rig.Await(t, key, func() error { return rig.Want(rig.Admin(s).Exists(t.Context(), key).Val() == 1, "none") })
	}
}

func TestQuorumHoldsAndWaitersOutliveAMinority(t *testing.T) {
	onEachOutage(t, func(t *testing.T, servers []*testredis.Server, down func(...*testredis.Server)) {
		const lease = 6 * time.Second
		a, b := rig.Direct(servers...).Client(t, leasehold.WithLease(lease)), warm(t, rig.Direct(servers...))
		var contests []contest
		for _, k := range quorumKinds {
			h := take(t, k.hold, a, k.name)
			// A hold rests on the servers that granted it, and a rival might beat it to the last two.
			awaitKey(t, a.Mutex(k.name).Key(), servers...)
			contests = append(contests, contest{k.name, h, wait(t, k.rival, b, k.name)})
		}
		down(servers[:2]...)
		for range 3 {
			awaitRenewal(t, lease, contests)
		}
		handOff(t, contests)
		awaitNoLocks(t, servers[2:]...)
	})
}

// Nothing ever times out here, so a call that waited for the minority would not end.
func TestQuorumDoesNotWaitForAMinority(t *testing.T) {
	onEachOutage(t, func(t *testing.T, servers []*testredis.Server, down func(...*testredis.Server)) {
		var rdbs []redis.UniversalClient
		for _, s := range servers {
			rdbs = append(rdbs, redis.NewClient(&redis.Options{Addr: s.Addr(), ReadTimeout: time.Hour}))
		}
		// Close would wait for the releases that the minority never answers.
		c, err := rig.Open(rdbs, leasehold.WithTimeout(time.Hour))
		require.NoError(t, err)
		t.Cleanup(func() {
			each(rdbs, func(rdb redis.UniversalClient) { _ = rdb.Close() })
			_ = c.Close()
		})
		down(servers[:2]...)

		done := make(chan struct{})
		go func() {
			defer close(done)
			for i := range 20 {
				k, name := quorumKinds[i%2], strconv.Itoa(i)
				ctx, h, err := k.hold(t.Context(), c, name, 0)
				if !assert.NoError(t, err) {
					return
				}
				_, inner, err := k.hold(ctx, c, name, 0)
				assert.NoError(t, err)
				assert.NoError(t, inner.Unlock())
				assert.NoError(t, h.Extend(ctx, time.Minute))
				assert.ErrorIs(t, try(t, k.rival, c, name), leasehold.ErrBusy)
				locked, err := c.Mutex(name).IsLocked(ctx)
				assert.NoError(t, err)
				assert.True(t, locked)
				assert.NoError(t, h.Unlock())
			}
		}()
		receive(t, "the calls to end", done)
	})
}

func TestQuorumWithoutAMajority(t *testing.T) {
	onEachOutage(t, func(t *testing.T, servers []*testredis.Server, down func(...*testredis.Server)) {
		a, b := rig.Direct(servers...).Client(t, leasehold.WithLease(3*time.Second)), warm(t, rig.Direct(servers...))
		ctx, h, err := mutex(t.Context(), a, "held", rig.Patience)
		require.NoError(t, err)
		down(servers[:3]...)

		each(quorumKinds, func(k kind) {
			err := try(t, k.hold, b, k.name)
			assert.ErrorIs(t, err, leasehold.ErrUnavailable)
			assert.NotErrorIs(t, err, leasehold.ErrBusy)
		})
		receive(t, "the hold to end", ctx.Done())
		assert.ErrorIs(t, context.Cause(ctx), leasehold.ErrLost)
		assert.ErrorIs(t, h.Unlock(), leasehold.ErrLost)
		awaitNoLocks(t, servers[3:]...)

		w := wait(t, mutex, b, "held")
		require.NoError(t, servers[0].Restart())
		w.entered(t)
	})
}

func TestQuorumHoldEndsWithItsMajority(t *testing.T) {
	t.Parallel()
	servers := rig.Independent(t, 5)
	mu := rig.Direct(servers...).Client(t, leasehold.WithLease(time.Hour)).Mutex("a")
	ctx, h, err := mu.Lock(t.Context())
	require.NoError(t, err)
	awaitKey(t, mu.Key(), servers...)

	rig.Do(t, servers[0], "flushall")
	rig.Do(t, servers[1], "flushall")
	require.NoError(t, h.Extend(ctx, time.Hour))
	assert.Zero(t, rig.Admin(servers[0]).Exists(ctx, mu.Key()).Val(), "a renewal recreates no key")
	rig.Do(t, servers[2], "flushall")
	receive(t, "the hold to end", ctx.Done())
	assert.ErrorIs(t, context.Cause(ctx), leasehold.ErrLost)
}

func TestQuorumRefusalLeavesNothingOnTheRest(t *testing.T) {
	t.Parallel()
	servers := rig.Independent(t, 5)
	take(t, mutex, rig.Direct(servers[:3]...).Client(t), "a")
	b := rig.Direct(servers...).Client(t)
	awaitKey(t, b.Mutex("a").Key(), servers[:3]...)
	assert.ErrorIs(t, try(t, mutex, b, "a"), leasehold.ErrBusy)
	awaitNoLocks(t, servers[3:]...)
}

func TestQuorumLateGrantIsGivenBack(t *testing.T) {
	t.Parallel()
	servers := rig.Independent(t, 3)
	access, links := rig.Direct(servers...).Linked(t, servers...)
	c := warm(t, access, leasehold.WithTimeout(rig.Patience))
	awaitNoLocks(t, servers...)
	late := links[servers[0]].HoldRequest(faultlink.Contains("\r\ntake ", "{late}"))
	h := take(t, mutex, c, "late")
	receive(t, "the request", late.Fired())
	require.NoError(t, h.Unlock())
	late.Release()
	receive(t, "the grant", late.Answered())
	awaitNoLocks(t, servers...)
}

func TestQuorumCountsAServerOnce(t *testing.T) {
	t.Parallel()
	for name, again := range map[string]func(*testing.T, *testredis.Server, *redis.Client) *redis.Client{
		"the same client":  func(_ *testing.T, _ *testredis.Server, first *redis.Client) *redis.Client { return first },
		"the same address": func(_ *testing.T, s *testredis.Server, _ *redis.Client) *redis.Client { return s.Client() },
		"another DB": func(_ *testing.T, s *testredis.Server, _ *redis.Client) *redis.Client {
			return redis.NewClient(&redis.Options{Addr: s.Addr(), DB: 1})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			servers := rig.Independent(t, 2)
			first := servers[0].Client()
			second := again(t, servers[0], first)
			defer second.Close()
			_, err := leasehold.NewQuorum([]redis.UniversalClient{first, servers[1].Client(), second})
			assert.ErrorIs(t, err, leasehold.ErrInvalid)
			assert.ErrorContains(t, err, "same server twice")
		})
	}

	// Only replies can give these away. The third server is down, so a grant
	// would rest on one server alone.
	for name, c := range map[string]struct {
		db   int
		deny []any
	}{
		"another address":                   {0, nil},
		"another address and DB":            {1, nil},
		"another address, with INFO denied": {0, []any{"-info"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			servers := rig.Independent(t, 2)
			servers[1].Kill()
			rig.Do(t, servers[0], append([]any{"acl", "setuser", "default"}, c.deny...)...)
			locks := rig.Own(t, []redis.UniversalClient{
				redis.NewClient(&redis.Options{Addr: servers[0].Addr()}),
				redis.NewClient(&redis.Options{Addr: faultlink.New(t, servers[0].Addr()).Addr(), DB: c.db}),
				redis.NewClient(&redis.Options{Addr: servers[1].Addr()}),
			})
			each([]string{"a", "b", "c", "d", "e", "f"}, func(name string) {
				err := try(t, mutex, locks, name)
				assert.Error(t, err, "one server of three has granted it")
				assert.NotErrorIs(t, err, leasehold.ErrBusy)
			})
			require.NoError(t, servers[1].Restart())
			rig.Await(t, "two servers to grant it", func() error { return try(t, mutex, locks, "g") })
		})
	}
}

func TestQuorumLogsAServerGivenTwice(t *testing.T) {
	t.Parallel()
	servers := rig.Independent(t, 2)
	access := rig.Direct(servers...)
	access.Addrs = append(access.Addrs, faultlink.New(t, servers[0].Addr()).Addr())
	var log journal
	c := access.Client(t, log.option())
	cycle := func() error {
		require.NoError(t, take(t, mutex, c, "a").Unlock())
		return rig.Want(log.String() != "", "none")
	}
	rig.Await(t, "a warning", cycle)
	for range 20 {
		require.NoError(t, cycle())
	}
	require.NoError(t, c.Close())
	assert.Equal(t, 1, strings.Count(log.String(), "same server twice"), log.String())
}

// The re-send finds the owner in place, as it would after its own first copy.
func TestQuorumCountsAServerOnceAfterALostReply(t *testing.T) {
	t.Parallel()
	servers := rig.Independent(t, 2)
	servers[1].Kill()
	rig.Do(t, servers[0], "acl", "setuser", "default", "-info")
	alias := faultlink.New(t, servers[0].Addr())
	access := rig.Direct(servers...)
	access.Addrs = append(access.Addrs, alias.Addr())
	c := access.Client(t)
	dropped := alias.DropRequest(faultlink.Contains("{a}"))
	assert.Error(t, try(t, mutex, c, "a"), "one server of three has granted it")
	receive(t, "the request", dropped.Fired())
}

func TestQuorumRefuses(t *testing.T) {
	t.Parallel()
	servers := rig.Independent(t, 3)
	rdbs := []redis.UniversalClient{servers[0].Client(), servers[1].Client(), servers[2].Client()}
	for n := range 3 {
		_, err := leasehold.NewQuorum(rdbs[:n])
		assert.ErrorIs(t, err, leasehold.ErrInvalid, "%d servers", n)
	}
	_, err := leasehold.NewQuorum(rdbs, leasehold.WithRedisson())
	assert.ErrorIs(t, err, leasehold.ErrInvalid)
	_, err = leasehold.NewQuorum([]redis.UniversalClient{rdbs[0], nil, rdbs[2]})
	assert.ErrorIs(t, err, leasehold.ErrInvalid)

	c := rig.Direct(servers...).Client(t)
	_, latchErr := c.Latch("a").TrySet(t.Context(), 1, time.Minute)
	for _, err := range []error{try(t, fenced, c, "a"), try(t, reader, c, "a"), try(t, writer, c, "a"), try(t, permits, c, "a"), latchErr} {
		assert.ErrorIs(t, err, leasehold.ErrInvalid)
		assert.ErrorContains(t, err, "use New")
	}
	for _, s := range servers {
		assert.Zero(t, calls(s, "eval")+calls(s, "evalsha"))
	}
}
