package contract

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

// onOwnServer runs test for each kind, on a real server that it may disturb.
func onOwnServer(t *testing.T, kinds []lockKind, test func(t *testing.T, s scene, server *testredis.Server)) {
	t.Parallel()
	for _, k := range kinds {
		t.Run(string(k), func(t *testing.T) {
			t.Parallel()
			e, server := privateEnv(t)
			test(t, scene{e, k}, server)
		})
	}
}

func (e *env) command(args ...any) {
	e.t.Helper()
	require.NoError(e.t, e.rdb.Do(e.t.Context(), args...).Err())
}

func TestARestartLosesTheHoldAndLetsTheWaiterIn(t *testing.T) {
	onOwnServer(t, allKinds, func(t *testing.T, s scene, server *testredis.Server) {
		a := s.lock(s.client())
		ctx, h := a.hold(longLease)
		waiter := s.rival().queue()
		server.Kill()
		time.Sleep(time.Second)
		waiter.stillWaits()
		require.NoError(t, server.Restart())

		waiter.granted()
		requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
		requireOnly(t, a.Unlock(h), leasehold.ErrLost)
		waiter.release()
	})
}

func TestScriptFlushGoesUnnoticed(t *testing.T) {
	onOwnServer(t, allKinds, func(t *testing.T, s scene, _ *testredis.Server) {
		ctx, h := s.lock(s.client(withShortLease)).hold(leasehold.AutoRenew)
		waiter := s.rival().queue()
		s.command("script", "flush")
		outlasts(t, ctx, h, shortLease)
		s.command("script", "flush")
		inTurn(t, h, waiter)
		assert.Empty(t, s.logs.String())
	})
}

func TestHoldersRenewAndReleaseWhenMemoryIsFull(t *testing.T) {
	onOwnServer(t, allKinds, func(t *testing.T, s scene, _ *testredis.Server) {
		a := s.lock(s.client(withShortLease))
		ctx, h := a.hold(leasehold.AutoRenew)
		held := s.storedKeys()
		s.command("config", "set", "maxmemory", "1")

		err := s.named(s.client(), "another").fails(t.Context(), 0, longLease, leasehold.ErrUnavailable)
		assert.ErrorContains(t, err, "OOM")
		assert.ElementsMatch(t, held, s.storedKeys())
		outlasts(t, ctx, h, shortLease)
		a.release(h)
		assert.Empty(t, s.storedKeys())
	})
}

func TestAUserWithoutChannelsPolls(t *testing.T) {
	onOwnServer(t, allKinds, func(t *testing.T, s scene, _ *testredis.Server) {
		s.command("acl", "setuser", "app", "on", ">secret", "~"+s.prefix+"*", "resetchannels", "+@all")
		user := redis.UniversalOptions{Addrs: s.addrs, Username: "app", Password: "secret"}
		a, b := s.lock(s.clientWith(user)), s.exclusive().lock(s.clientWith(user, signalWaits))
		atBest(t, 200*time.Millisecond, func() time.Duration {
			_, h := a.hold(longLease)
			waiter := b.queue()
			time.Sleep(200 * time.Millisecond)
			released := time.Now()
			inTurn(t, h, waiter)
			return waiter.ended.Sub(released)
		})
		assert.NotContains(t, s.logs.String(), "unlock failed")
		s.drains()
	})
}

func TestWhatWaitingCannotMendEndsTheCall(t *testing.T) {
	onOwnServer(t, layoutKinds, func(t *testing.T, s scene, _ *testredis.Server) {
		const password = "hunter2-hunter2"
		s.command("acl", "setuser", "app", "on", ">secret", "~other:*", "+@all")
		nowhere := testredis.New(t) // its port stays its own
		nowhere.Kill()
		for cause, o := range map[string]redis.UniversalOptions{
			"refused":   {Addrs: []string{nowhere.Addr()}, Password: password},
			"WRONGPASS": {Addrs: s.addrs, Username: "app", Password: password},
			"NOPERM":    {Addrs: s.addrs, Username: "app", Password: "secret"},
		} {
			call := s.lock(s.clientWith(o)).start(t.Context(), leasehold.Forever, longLease).failed(leasehold.ErrUnavailable)
			assert.ErrorContains(t, call.err, cause)
			assert.ErrorContains(t, call.err, lockName)
			assert.NotContains(t, call.err.Error()+s.logs.String(), password)
		}
	})
}

func TestEveryKeyStartsWithThePrefixAndExpires(t *testing.T) {
	onOwnServer(t, allKinds, func(t *testing.T, s scene, _ *testredis.Server) {
		s.command("set", lockName, "cached")
		plain, err := leasehold.New(s.rdb, signalWaits)
		require.NoError(t, err)
		defer plain.Close()
		assert.Equal(t, "lock:{"+lockName+"}", plain.Mutex(lockName).Key())

		s.lock(plain).hold(longLease)
		s.exclusive().lock(plain).queue()
		_, kept := s.named(plain, "kept", leasehold.MinHold(time.Minute)).hold(longLease)
		require.NoError(t, kept.Unlock())
		s.as(asMutex).named(plain, "fenced", leasehold.Fenced()).isFree()
		_, err = plain.Latch(lockName).TrySet(t.Context(), 1, time.Minute)
		require.NoError(t, err)
		require.NoError(t, plain.Latch(lockName).CountDown(t.Context()))

		assert.Equal(t, "cached", s.rdb.GetDel(t.Context(), lockName).Val())
		keys := s.rdb.Keys(t.Context(), "*").Val()
		assert.Greater(t, len(keys), 5)
		for _, key := range keys {
			assert.True(t, strings.HasPrefix(key, "lock:"), key)
			assert.Positive(t, s.rdb.PTTL(t.Context(), key).Val(), key)
		}
	})
}

func TestWithReplicasUndoesAGrantThatNoReplicaHas(t *testing.T) {
	t.Parallel()
	pair := testredis.NewPair(t)
	relay, err := pair.Relay()
	require.NoError(t, err)
	e := newEnv(t, topology{start: func(*testing.T) []string { return []string{pair.Primary.Addr()} }})
	c := e.client(leasehold.WithReplicas(1))
	scene{e, asMutex}.lock(c).isFree()

	relay.Silence(faultlink.Both)
	for _, k := range allKinds {
		_ = scene{e, k}.named(c, string(k)).fails(t.Context(), 0, longLease, leasehold.ErrUnavailable)
	}
	eventually(t, "no lock is left", func() bool { return len(e.rdb.Keys(t.Context(), e.prefix+"{*}").Val()) == 0 })
	scene{e, asMutex}.lock(e.client(leasehold.WithReplicas(0))).isFree()

	require.NoError(t, pair.Promote())
	scene{e, asMutex}.named(e.clientWith(redis.UniversalOptions{Addrs: []string{pair.Replica.Addr()}}), string(asMutex)).isFree()
}

func TestHoldsAndWaitersRideOutAFailover(t *testing.T) {
	t.Parallel()
	group := testredis.NewSentinel(t)
	e := newEnv(t, topology{sentinel: true, start: func(*testing.T) []string { return group.Addrs() }})
	type pending struct {
		ctx    context.Context
		hold   *leasehold.Hold
		waiter *attempt
	}
	var all []pending
	for _, k := range allKinds {
		s := scene{e, k}
		ctx, h := s.named(s.client(), string(k)).hold(longLease)
		all = append(all, pending{ctx, h, s.exclusive().named(s.client(), string(k)).queue()})
	}

	group.Primary.Kill()
	require.NoError(t, group.AwaitPrimary(group.Replica))
	for _, p := range all {
		eventually(t, "the holder reaches the new primary", func() bool { return p.hold.Extend(t.Context(), longLease) == nil })
		require.NoError(t, p.ctx.Err())
		inTurn(t, p.hold, p.waiter)
	}
}
