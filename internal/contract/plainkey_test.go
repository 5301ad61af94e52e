package contract

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

var (
	plainKinds      = []lockKind{asMutex, asMulti}
	plainTopologies = []topology{onMiniredis, onRedis, onSentinel, onCluster, onQuorum}
)

// plainKey is in another cluster slot than the lock's hash.
func (s scene) plainKey(name string) string { return s.prefix + "plain:" + name }

func (s scene) withPlainKeys() leasehold.Option { return leasehold.WithPlainKeys(s.plainKey) }

// foreign does what the other libraries do, and reports whether a majority has granted it.
func (s scene) foreign() (unlock func(), locked bool) {
	ctx, key, votes := s.t.Context(), s.plainKey(lockName), 0
	for _, rdb := range s.rdbs {
		set, err := rdb.SetNX(ctx, key, "foreign", longLease).Result()
		require.NoError(s.t, err)
		if set {
			votes++
		}
	}
	unlock = func() {
		for _, rdb := range s.rdbs {
			if rdb.Get(ctx, key).Val() == "foreign" {
				require.NoError(s.t, rdb.Del(ctx, key).Err())
			}
		}
	}
	if locked = votes > len(s.rdbs)/2; !locked {
		unlock()
	}
	return unlock, locked
}

func (s scene) awaitForeign() (unlock func()) {
	eventually(s.t, "the other library has the lock", func() (locked bool) {
		unlock, locked = s.foreign()
		return locked
	})
	return unlock
}

func TestAPlainKeyIsHeldAndRenewedBesideTheHash(t *testing.T) {
	contract(t, plainKinds, plainTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client(s.withPlainKeys(), withShortLease))
		ctx, h := a.hold(leasehold.AutoRenew)
		_, inner := a.holdIn(ctx, leasehold.AutoRenew)
		a.release(inner)
		outlasts(t, ctx, h, shortLease*4/3)
		_, locked := s.foreign()
		assert.False(t, locked)
		s.rival().isBusy()
		s.rival(s.withPlainKeys()).isBusy()
		a.release(h)
		s.drains()
	})
}

func TestAPlainKeysClientWaitsForEitherHolder(t *testing.T) {
	contract(t, plainKinds, plainTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client(s.withPlainKeys()))
		unlock := s.awaitForeign()
		a.isBusy()
		first := a.queue()
		unlock()
		inTurn(t, first.granted().hold, a.queue())

		// While it waits for a Client without the option, it leaves the plain key alone.
		holder := s.rival().enter()
		waiter := a.queue()
		s.awaitForeign()()
		inTurn(t, holder.hold, waiter)
		s.drains()
	})
}

func TestLosingThePlainKeyLosesTheHold(t *testing.T) {
	contract(t, plainKinds, plainTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client(s.withPlainKeys()))
		ctx, h := a.hold(longLease)
		for _, rdb := range s.rdbs {
			require.NoError(t, rdb.Set(t.Context(), s.plainKey(lockName), "foreign", longLease).Err())
		}
		requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
		requireOnly(t, a.Unlock(h), leasehold.ErrLost)
		assert.Equal(t, "foreign", s.rdb.Get(t.Context(), s.plainKey(lockName)).Val())
	})
}

func TestMinHoldKeepsThePlainKey(t *testing.T) {
	contract(t, plainKinds, plainTopologies, func(t *testing.T, s scene) {
		began := time.Now()
		s.lock(s.client(s.withPlainKeys()), leasehold.MinHold(shortLease)).isFree()
		s.awaitForeign()
		assert.Greater(t, time.Since(began), shortLease-2*time.Millisecond)
	})
}

func TestAPlainKeysHolderIsSeenAndCanBeForced(t *testing.T) {
	contract(t, []lockKind{asMutex}, plainTopologies, func(t *testing.T, s scene) {
		ctx, c := t.Context(), s.client(s.withPlainKeys())
		s.awaitForeign()
		locked, err := c.Mutex(lockName).IsLocked(ctx)
		require.NoError(t, err)
		assert.True(t, locked)
		info, err := c.Inspect(ctx, lockName)
		require.NoError(t, err)
		require.Len(t, info.Holders, 1)
		assert.Empty(t, info.Holders[0].Owner)
		assert.Greater(t, info.Holders[0].Remaining, longLease/2)
		broke, err := c.Mutex(lockName).ForceUnlock(ctx)
		require.NoError(t, err)
		assert.True(t, broke)

		s.lock(c).enter()
		info, err = c.Inspect(ctx, lockName)
		require.NoError(t, err)
		broke, err = c.Break(ctx, lockName, info.Holders[0].Owner)
		require.NoError(t, err)
		assert.True(t, broke)
		s.awaitForeign()
	})
}

func TestAPlainKeyThatIsNotALockIsLeftAlone(t *testing.T) {
	contract(t, []lockKind{asMutex}, oneServer, func(t *testing.T, s scene) {
		c, key := s.client(s.withPlainKeys()), s.plainKey(lockName)
		s.command("rpush", key, "data")
		_ = s.lock(c).fails(t.Context(), leasehold.Forever, longLease, leasehold.ErrInvalid)
		s.command("set", key, "data")
		_, err := c.Mutex(lockName).ForceUnlock(t.Context())
		requireOnly(t, err, leasehold.ErrInvalid)
		assert.Equal(t, "data", s.rdb.GetDel(t.Context(), key).Val())
		s.drains()
	})
}

func TestWhatAPlainKeyCannotShareIsInvalid(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onMiniredis}, func(t *testing.T, s scene) {
		c := s.client(leasehold.WithPlainKeys(nil))
		for _, l := range []subject{
			s.as(asWriter).lock(c), s.as(asReader).lock(c), s.as(asPermit).lock(c), s.lock(c, leasehold.Fenced()),
			s.lock(s.client(leasehold.WithPlainKeys(func(string) string { return "" }))),
		} {
			_ = l.fails(t.Context(), leasehold.Forever, longLease, leasehold.ErrInvalid)
		}
		_, err := leasehold.New(s.rdb, leasehold.WithPlainKeys(nil), leasehold.WithRedisson())
		requireOnly(t, err, leasehold.ErrInvalid)

		_, h := s.lock(c).hold(longLease)
		assert.EqualValues(t, 1, s.rdb.Exists(t.Context(), lockName).Val(), "nil means the name itself")
		_, err = h.HandOver(t.Context())
		requireOnly(t, err, leasehold.ErrInvalid)
		require.NoError(t, h.Unlock())
	})
}

func TestAPlainKeyAddsNoRoundTrip(t *testing.T) {
	contract(t, plainKinds, oneServer, func(t *testing.T, s scene) {
		c, link := s.linked(s.withPlainKeys())
		takesOneTripEachWay(t, s.lock(c), link)
	})
}

func TestALostOrLateRequestLeavesNoPlainKey(t *testing.T) {
	contract(t, plainKinds, oneServer, func(t *testing.T, s scene) {
		a, link := s.faulty(s.withPlainKeys())
		for _, drop := range drops {
			for _, op := range []string{"take", "release"} {
				rule := drop(link, sends(op))
				a.isFree()
				receive(t, rule.Fired())
			}
		}
		tombstones := func() int { return len(s.rdb.Keys(t.Context(), "{"+s.prefix+"plain:*").Val()) }
		before := tombstones()
		late, release := link.HoldRequest(sends("take")), link.HoldReply(sends("release"))
		_ = a.fails(t.Context(), 0, longLease, leasehold.ErrUnavailable)
		arrive(t, release)
		eventually(t, "the plain keys have the new owners' tombstones", func() bool { return tombstones() >= before+len(a.keys) })
		arrive(t, late)
		s.awaitForeign()
	})
}

func TestABusyPlainKeyIsLeftFreeForThoseWhoPoll(t *testing.T) {
	contract(t, []lockKind{asMutex}, plainTopologies, func(t *testing.T, s scene) {
		ctx, stop := context.WithCancel(t.Context())
		done := make(chan error)
		for range 3 {
			mu := s.client(s.withPlainKeys(), withPatience).Mutex(lockName)
			go func() {
				var err error
				for err == nil {
					err = mu.Do(ctx, leasehold.Forever, leasehold.AutoRenew, func(context.Context) error {
						time.Sleep(100 * time.Millisecond)
						return nil
					})
				}
				done <- err
			}()
		}
		for range 3 {
			time.Sleep(300 * time.Millisecond)
			s.awaitForeign()()
		}
		stop()
		for range 3 {
			require.ErrorIs(t, receive(t, done), context.Canceled)
		}
	})
}
