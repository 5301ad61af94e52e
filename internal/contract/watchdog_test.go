package contract

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// The exact times, and that a holder is told before a rival enters, are tested in
// virtual time, in watchdog_test.go of the root package.

// renews checks that a lock taken at began gets its full lease back a third of the way through it.
func (l subject) renews(lease time.Duration, began time.Time) {
	t := l.e.t
	t.Helper()
	// The watchdog is early by up to a tenth of the interval, to batch renewals.
	earliest := lease/3 - lease/30
	granted := time.Now()
	time.Sleep(time.Until(began.Add(earliest - earliest/10)))
	if ttl := l.ttl() - l.surplus(); time.Since(began) < earliest {
		require.LessOrEqual(t, ttl, lease-(earliest-earliest/10-granted.Sub(began))+2*time.Millisecond, "renewed early")
	}
	eventually(t, "the lease is renewed", func() bool {
		asked := time.Since(granted)
		return l.ttl()-l.surplus() > lease-asked+earliest/2
	})
	require.Less(t, time.Since(granted), lease/3+leeway)
	l.hasLease(lease, began.Add(earliest))
}

func TestTheDefaultLeaseIs30Seconds(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, began := s.lock(s.client()), time.Now()
		_, h, err := a.Lock(t.Context())
		require.NoError(t, err)
		a.hasLease(30*time.Second, began)
		assert.WithinRange(t, h.Until(), began.Add(29*time.Second), time.Now().Add(30*time.Second-100*time.Millisecond))
	})
}

func TestAutoRenewKeepsTheLock(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, began := s.lock(s.client(withShortLease)), time.Now()
		ctx, h := a.hold(leasehold.AutoRenew)
		a.renews(shortLease, began)
		outlasts(t, ctx, h, shortLease)
		s.rival().isBusy()
		a.release(h)
		s.drains()
	})
}

// outlasts checks that a hold is still good after d.
func outlasts(t *testing.T, ctx context.Context, h *leasehold.Hold, d time.Duration) {
	t.Helper()
	time.Sleep(d)
	require.NoError(t, h.Err())
	require.NoError(t, context.Cause(ctx))
}

func TestRenewedRenewsAnExplicitLease(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		a, began := s.lock(s.client(), leasehold.Renewed()), time.Now()
		ctx, h := a.hold(shortLease)
		a.renews(shortLease, began)
		outlasts(t, ctx, h, shortLease)
		a.release(h)
	})
}

func TestAnExplicitLeaseIsFixedAndItsHolderIsTold(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b, began := s.lock(s.client(withShortLease)), s.rival(), time.Now()
		ctx, h := a.hold(shortLease)
		until := h.Until()
		a.hasLease(shortLease, began)

		next := b.enter()
		requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
		assert.True(t, next.ended.After(until))
		assert.WithinRange(t, next.ended, began.Add(shortLease-time.Millisecond), until.Add(leeway))
		requireOnly(t, h.Err(), leasehold.ErrLost)
		assert.Zero(t, h.Until())

		err := a.Unlock(h)
		requireOnly(t, err, leasehold.ErrLost)
		assert.ErrorContains(t, err, lockName)
		assert.Regexp(t, "unlock failed.*"+lockName+".*lost", s.logs.String())
	})
}

func TestCancellingStopsRenewalAndReleasesNothing(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b, began := s.lock(s.client(withShortLease)), s.rival(), time.Now()
		request, cancel := context.WithCancel(t.Context())
		ctx, h := a.holdIn(request, leasehold.AutoRenew)
		cancel()

		assert.GreaterOrEqual(t, b.enter().ended.Sub(began), shortLease-time.Millisecond)
		requireOnly(t, context.Cause(ctx), context.Canceled)
		requireOnly(t, h.Err(), leasehold.ErrLost)
	})
}

func TestDoRenewsUntilTheFunctionReturns(t *testing.T) {
	contract(t, doerKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client(withShortLease)), s.rival()
		request, cancel := context.WithCancel(t.Context())
		require.NoError(t, a.do(request, leasehold.AutoRenew, func(ctx context.Context) error {
			cancel()
			require.ErrorIs(t, ctx.Err(), context.Canceled)
			time.Sleep(shortLease * 4 / 3)
			b.isBusy()
			return nil
		}))
		b.isFree()
	})
}

func TestWaitingDoesNotUseUpTheLease(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		_, h := b.hold(longLease)
		waiter := a.queueIn(t.Context(), shortLease)
		time.Sleep(2 * time.Second)
		released := time.Now()
		b.release(h)

		until := waiter.granted().hold.Until()
		// The request that wins may have been sent a little before the release.
		assert.WithinRange(t, until, released.Add(shortLease/2), waiter.ended.Add(shortLease))
		assert.GreaterOrEqual(t, a.ttl(), shortLease-time.Since(released)-2*time.Millisecond)
	})
}

func TestExtendOnlyLengthens(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		ctx, h := a.hold(shortLease)
		began := time.Now()
		require.NoError(t, h.Extend(t.Context(), leasehold.AutoRenew))
		a.hasLease(30*time.Second, began)

		began = time.Now()
		require.NoError(t, h.Extend(t.Context(), time.Minute))
		until := h.Until()
		require.NoError(t, h.Extend(t.Context(), 50*time.Millisecond))
		requireOnly(t, h.Extend(t.Context(), 10), leasehold.ErrInvalid)
		requireOnly(t, h.Extend(t.Context(), -time.Second), leasehold.ErrInvalid)
		a.hasLease(time.Minute, began)
		assert.False(t, h.Until().Before(until))

		outlasts(t, ctx, h, shortLease)
		a.release(h)
		requireOnly(t, h.Extend(t.Context(), time.Minute), leasehold.ErrNotHeld)
		s.drains()
	})
}

func TestARenewalNeverShortensAnExtendedLease(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		a := s.lock(s.client(withShortLease))
		ctx, h := a.hold(leasehold.AutoRenew)
		began := time.Now()
		require.NoError(t, h.Extend(t.Context(), time.Minute))
		outlasts(t, ctx, h, shortLease)
		a.hasLease(time.Minute, began.Add(-10*time.Millisecond))
	})
}

func TestAVanishedLockIsNeverRecreated(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		c := s.client(withShortLease)
		for name, notice := range map[string]func(context.Context, *leasehold.Hold) error{
			"renewal": func(ctx context.Context, _ *leasehold.Hold) error { return causeOf(t, ctx) },
			"extend":  func(_ context.Context, h *leasehold.Hold) error { return h.Extend(t.Context(), time.Minute) },
			"unlock":  func(_ context.Context, h *leasehold.Hold) error { return h.Unlock() },
		} {
			a := s.named(c, name)
			ctx, h := a.hold(leasehold.AutoRenew)
			a.vanish()
			requireOnly(t, notice(ctx, h), leasehold.ErrLost)
			requireOnly(t, h.Err(), leasehold.ErrLost)
			receive(t, ctx.Done())
			assert.Zero(t, a.ttl(), name)
		}
		assert.Regexp(t, "unlock failed.*unlock.*lost", s.logs.String())
	})
}

func TestAVanishedLockIsNoticedWithinASecond(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		atBest(t, 1200*time.Millisecond, func() time.Duration {
			ctx, h := a.hold(longLease)
			a.vanish()
			vanished := time.Now()
			requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
			took := time.Since(vanished)
			requireOnly(t, a.Unlock(h), leasehold.ErrLost)
			a.hasDepths()
			return took
		})
	})
}

func TestHoldErrTellsOfAVanishedLockAfterCancellation(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		request, cancel := context.WithCancel(t.Context())
		_, h := a.holdIn(request, longLease)
		cancel()
		a.vanish()
		eventually(t, "the hold knows", func() bool { return h.Err() != nil })
		requireOnly(t, h.Err(), leasehold.ErrLost)
	})
}

func TestMaxHoldStopsRenewal(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b, began := s.lock(s.client(withShortLease), leasehold.MaxHold(shortLease)), s.rival(), time.Now()
		ctx, _ := a.hold(leasehold.AutoRenew)
		granted := time.Now()

		next := b.enter()
		requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
		assert.WithinRange(t, next.ended, began.Add(shortLease*5/4), granted.Add(2*shortLease+leeway))
	})
}

func TestMinHoldOutlastsAnEarlyUnlock(t *testing.T) {
	contract(t, allKindsAndMany, allTopologies, func(t *testing.T, s scene) {
		a, b, began := s.lock(s.client(), leasehold.MinHold(shortLease)), s.rival(), time.Now()
		ctx, h := a.hold(leasehold.AutoRenew)
		a.release(h)
		released := time.Now()
		require.ErrorIs(t, ctx.Err(), context.Canceled)

		next := b.enter()
		assert.WithinRange(t, next.ended, began.Add(shortLease-time.Millisecond), released.Add(shortLease+leeway))
		next.release()
		s.drains()
	})
}

func TestMinHoldCountsFromTheGrant(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		a, b := s.lock(s.client(), leasehold.MinHold(shortLease/2)), s.rival()
		_, first := b.hold(longLease)
		waiter := a.queue()
		time.Sleep(shortLease / 2)
		released := time.Now()
		b.release(first)
		waiter.granted().release()
		next := b.enter()
		assert.GreaterOrEqual(t, next.ended.Sub(released), shortLease/2-time.Millisecond)
		next.release()

		ctx, h := a.hold(longLease)
		outlasts(t, ctx, h, shortLease/2)
		a.release(h)
		b.isFree()
	})
}
