package contract

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

// stepBack does to the env's keys what a server's clock does when it steps back by d.
func (e *env) stepBack(d time.Duration) {
	for _, key := range e.storedKeys() {
		for _, rdb := range e.rdbs {
			if ttl := rdb.PTTL(e.t.Context(), key).Val(); ttl > 0 {
				require.NoError(e.t, rdb.PExpire(e.t.Context(), key, ttl+d).Err())
			}
		}
	}
}

func TestADeadHolderKeepsNoLockForAStepOfTheServersClock(t *testing.T) {
	contract(t, allKinds, []topology{onMiniredis, onRedis, onQuorum}, func(t *testing.T, s scene) {
		c := s.client(withShortLease)
		ctx, h := s.lock(c).hold(leasehold.AutoRenew)
		s.stepBack(time.Hour)
		eventually(t, "the time left has come down", func() bool {
			info, err := c.Inspect(t.Context(), lockName)
			return err == nil && info.Holders[0].Remaining < time.Minute
		})
		outlasts(t, ctx, h, shortLease)
		require.NoError(t, c.Close())
		s.rival().enter().release()
	})
}

func TestALateTrimDoesNotUndoAnExtend(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		a, link := s.faulty(leasehold.WithLease(4*shortLease), withPatience)
		_, h := a.hold(leasehold.AutoRenew)
		trim := link.HoldRequest(faultlink.Contains(opText("depth"), " -e "))
		s.stepBack(time.Hour)
		receive(t, trim.Fired())
		require.NoError(t, h.Extend(t.Context(), longLease))
		arrive(t, trim)
		info, err := s.client().Inspect(t.Context(), lockName)
		require.NoError(t, err)
		assert.Greater(t, info.Holders[0].Remaining, longLease-patience)
	})
}

func TestAWorkerArrivesOnceHoweverOftenItTries(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		ctx, latch := t.Context(), e.client().Latch("job")
		c, link := e.linked(leasehold.WithTimeout(time.Second))
		_, err := latch.TrySet(ctx, 3, time.Hour)
		require.NoError(t, err)
		round, err := c.Latch("job").Round(ctx)
		require.NoError(t, err)

		link.Silence(faultlink.Replies)
		requireOnly(t, c.Latch("job").Arrive(ctx, round, "a"), leasehold.ErrUnavailable)
		link.Resume()
		for range 3 {
			require.NoError(t, latch.Arrive(ctx, round, "a"))
		}
		count, err := latch.Count(ctx)
		require.NoError(t, err)
		assert.Equal(t, 2, count)
		for _, key := range e.rdb.Keys(ctx, latch.Key()+":"+"????????????????????????????????").Val() {
			assert.Greater(t, e.rdb.PTTL(ctx, key).Val(), time.Hour-time.Minute, "the receipt lasts as long as the latch")
		}

		require.NoError(t, latch.Arrive(ctx, round, "b"))
		require.NoError(t, latch.Arrive(ctx, round, "c"))
		require.NoError(t, latch.Wait(ctx))
	})
}

func TestAWorkerOfAnOldRoundCountsNothing(t *testing.T) {
	onEach(t, queuedTopologies, func(t *testing.T, e *env) {
		ctx, latch := t.Context(), e.client().Latch("job")
		_, err := latch.Round(ctx)
		requireOnly(t, err, leasehold.ErrNotSet)
		for _, end := range []func(){
			func() { require.NoError(t, latch.CountDown(ctx)) },
			func() { require.NoError(t, e.rdb.Del(ctx, latch.Key()).Err()) },
		} {
			_, err := latch.TrySet(ctx, 1, time.Hour)
			require.NoError(t, err)
			old, err := latch.Round(ctx)
			require.NoError(t, err)
			end()
			set, err := latch.TrySet(ctx, 1, time.Hour)
			require.NoError(t, err)
			require.True(t, set)

			requireOnly(t, latch.Arrive(ctx, old, "slow"), leasehold.ErrNotSet)
			requireOnly(t, latch.Arrive(ctx, old, ""), leasehold.ErrInvalid)
			requireOnly(t, latch.Arrive(ctx, "1", "slow"), leasehold.ErrInvalid)
			count, err := latch.Count(ctx)
			require.NoError(t, err)
			assert.Equal(t, 1, count)
		}
	})
}

func TestSwappedArgumentsAreInvalid(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		err := s.lock(s.client()).fails(t.Context(), leasehold.AutoRenew, leasehold.Forever, leasehold.ErrInvalid)
		assert.ErrorContains(t, err, "the wait comes first")
		assert.Empty(t, s.storedKeys())
	})
}

func TestEveryObserverIsTold(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onMiniredis}, func(t *testing.T, s scene) {
		var first, second eventLog
		s.lock(s.client(leasehold.WithObserver(&first), leasehold.WithObserver(nil), leasehold.WithObserver(&second))).isFree()
		assert.Equal(t, "acquired released", first.story())
		assert.Equal(t, "acquired released", second.story())
	})
}

func TestAZeroHoldHoldsNothing(t *testing.T) {
	contract(t, allKinds, []topology{onMiniredis}, func(t *testing.T, s scene) {
		var h leasehold.Hold
		_, handedOver := h.HandOver(t.Context())
		for _, err := range []error{h.Err(), h.Unlock(), h.Extend(t.Context(), longLease), s.lock(s.client()).Unlock(&h), handedOver} {
			requireOnly(t, err, leasehold.ErrNotHeld)
		}
		assert.Zero(t, h.Token())
		assert.Zero(t, h.Until())
	})
}
