package contract

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

func TestReentryIsByContextAndName(t *testing.T) {
	contract(t, reentrantKinds, allTopologies, func(t *testing.T, s scene) {
		c := s.client()
		a := s.lock(c)
		ctx, outer := a.hold(leasehold.AutoRenew)
		_ = s.rival().fails(ctx, 0, longLease, leasehold.ErrBusy)
		waiter := s.rival().queue()

		ctx, between := s.named(c, "another").holdIn(ctx, longLease)
		derived, cancel := context.WithTimeout(ctx, time.Hour)
		defer cancel()
		_, inner := s.lock(c).holdIn(derived, leasehold.AutoRenew)
		a.hasDepths("2")

		a.release(inner)
		a.hasDepths("1")
		require.NoError(t, ctx.Err())
		require.NoError(t, between.Unlock())
		waiter.stillWaits()
		a.release(outer)
		waiter.granted()
	})
}

func TestIsHeldAndHoldCountFollowTheContext(t *testing.T) {
	contract(t, overseerKinds, oneServer, func(t *testing.T, s scene) {
		c := s.client()
		a := s.lock(c)
		counts := func(l subject, ctx context.Context, want int) {
			t.Helper()
			assert.Equal(t, want, l.locker.(overseer).HoldCount(ctx))
			assert.Equal(t, want > 0, l.locker.(overseer).IsHeld(ctx))
		}
		outerCtx, outer := a.hold(longLease)
		counts(a, outerCtx, 1)
		counts(s.lock(c), outerCtx, 1)
		counts(a, t.Context(), 0)
		counts(s.named(c, "another"), outerCtx, 0)
		counts(s.lock(s.client()), outerCtx, 0)

		innerCtx, inner := a.holdIn(outerCtx, longLease)
		counts(a, innerCtx, 2)
		a.release(inner)
		counts(a, innerCtx, 0)
		counts(a, outerCtx, 1)
		a.release(outer)
		counts(a, outerCtx, 0)
	})
}

func TestTheKeyGoesWithTheLastUnlockInAnyOrder(t *testing.T) {
	contract(t, reentrantKinds, allTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		for _, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
			var (
				ctxs  [3]context.Context
				holds [3]*leasehold.Hold
				held  = [3]bool{true, true, true}
			)
			ctxs[0], holds[0] = a.hold(longLease)
			ctxs[1], holds[1] = a.holdIn(ctxs[0], longLease)
			ctxs[2], holds[2] = a.holdIn(ctxs[1], longLease)
			for n, i := range order {
				a.hasDepths(fmt.Sprint(3 - n))
				a.release(holds[i])
				held[i] = false
				for level, needed := 2, false; level >= 0; level-- {
					needed = needed || held[level]
					require.Equal(t, needed, ctxs[level].Err() == nil, "context %d after %v", level, order[:n+1])
				}
			}
			a.hasDepths()
		}
		s.drains()
	})
}

func TestAnExclusiveHoldAdmitsOneChildAtATime(t *testing.T) {
	contract(t, doerKinds, allTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		ctx, outer := a.hold(leasehold.AutoRenew)
		_, first := a.holdIn(ctx, leasehold.AutoRenew)

		_ = a.fails(ctx, 0, leasehold.AutoRenew, leasehold.ErrBusy)
		_ = a.fails(ctx, 20*time.Millisecond, leasehold.AutoRenew, leasehold.ErrBusy)
		brief, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		defer cancel()
		_ = a.fails(brief, leasehold.Forever, leasehold.AutoRenew, context.DeadlineExceeded)

		second := a.queueIn(ctx, leasehold.AutoRenew)
		a.hasDepths("2")
		assert.NotContains(t, s.storedKeys(), a.keys[0]+":queue", "the second child waits locally")
		a.release(first)
		second.granted().release()

		takeTurns(t, ctx, 10, a)
		a.release(outer)
		s.drains()
	})
}

func TestReentryNeverShortensTheLease(t *testing.T) {
	contract(t, reentrantKinds, allTopologies, func(t *testing.T, s scene) {
		a, began := s.lock(s.client()), time.Now()
		outerCtx, _ := a.hold(time.Minute)
		ctx, inner := a.holdIn(outerCtx, 200*time.Millisecond)
		outlasts(t, ctx, inner, time.Second)
		s.rival().isBusy()
		a.release(inner)
		a.hasLease(time.Minute, began.Add(-20*time.Millisecond))

		began = time.Now()
		_, inner = a.holdIn(outerCtx, time.Hour)
		a.release(inner)
		a.hasLease(time.Hour, began.Add(-20*time.Millisecond))
	})
}

func TestRenewalFollowsTheOutermostHold(t *testing.T) {
	contract(t, reentrantKinds, oneServer, func(t *testing.T, s scene) {
		c := s.client(withShortLease)
		renewed, fixed := s.lock(c), s.named(c, "fixed")
		ctx, outer := renewed.hold(leasehold.AutoRenew)
		request, cancel := context.WithCancel(ctx)
		_, inner := renewed.holdIn(request, 200*time.Millisecond)
		cancel()

		fixedCtx, _ := fixed.hold(shortLease)
		fixedCtx, _ = fixed.holdIn(fixedCtx, leasehold.AutoRenew)
		requireOnly(t, causeOf(t, fixedCtx), leasehold.ErrLost)

		renewed.release(inner)
		outlasts(t, ctx, outer, shortLease/3)
		renewed.release(outer)
	})
}

func TestAnInnerHoldIsRenewedAfterTheOuterIsReleased(t *testing.T) {
	contract(t, reentrantKinds, oneServer, func(t *testing.T, s scene) {
		a := s.lock(s.client(withShortLease))
		ctx, outer := a.hold(leasehold.AutoRenew)
		ctx, inner := a.holdIn(ctx, leasehold.AutoRenew)
		a.release(outer)
		outlasts(t, ctx, inner, shortLease*4/3)
		a.release(inner)
	})
}

func TestAReleasedHoldsContextReentersNothing(t *testing.T) {
	contract(t, reentrantKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		ctx, h := a.hold(longLease)
		a.release(h)
		_ = a.fails(ctx, 0, longLease, context.Canceled)

		detached := withoutEnd(t, ctx)
		_, h = b.hold(longLease)
		_ = a.fails(detached, 0, longLease, leasehold.ErrBusy)
		b.release(h)
		a.holdIn(detached, longLease)
		a.hasDepths("1")
	})
}

// withoutEnd keeps the holds that ctx carries, and ends only with the test.
func withoutEnd(t *testing.T, ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	t.Cleanup(cancel)
	return ctx
}

func TestALostHoldsContextGetsErrLost(t *testing.T) {
	contract(t, reentrantKinds, allTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		outerCtx, outer := a.hold(longLease)
		innerCtx, inner := a.holdIn(withoutEnd(t, outerCtx), longLease)
		a.vanish()

		_ = a.fails(withoutEnd(t, innerCtx), 0, longLease, leasehold.ErrLost)
		for _, ctx := range []context.Context{outerCtx, innerCtx} {
			requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
			_ = a.fails(ctx, leasehold.Forever, longLease, leasehold.ErrLost)
		}
		requireOnly(t, a.Unlock(inner), leasehold.ErrLost)
		requireOnly(t, a.Unlock(outer), leasehold.ErrLost)
		a.hasDepths()
	})
}
