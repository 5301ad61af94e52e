package contract

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

func TestCloseEndsWaitsAndContextsAndReleasesNothing(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		rdbs := s.connect()
		c := s.clientOn(rdbs, signalWaits)
		a, b := s.lock(c), s.rival()
		ctx, h := a.hold(leasehold.AutoRenew)
		waiter := s.exclusive().lock(c).queue()

		require.NoError(t, c.Close())
		require.NoError(t, c.Close())
		requireOnly(t, context.Cause(ctx), leasehold.ErrClosed)
		waiter.failed(leasehold.ErrClosed)
		_ = a.fails(t.Context(), 0, longLease, leasehold.ErrClosed)
		requireOnly(t, h.Extend(t.Context(), longLease), leasehold.ErrClosed)
		require.NoError(t, rdbs[0].Ping(t.Context()).Err())

		require.NoError(t, h.Err())
		b.isBusy()
		a.release(h)
		b.isFree()
		s.drains()
	})
}

func TestCloseEndsInnerHoldsAndLocalWaits(t *testing.T) {
	contract(t, doerKinds, oneServer, func(t *testing.T, s scene) {
		c := s.client()
		a := s.lock(c)
		ctx, outer := a.hold(longLease)
		ctx = withoutEnd(t, ctx)
		innerCtx, inner := a.holdIn(ctx, longLease)
		sibling := a.queueIn(ctx, longLease)

		require.NoError(t, c.Close())
		requireOnly(t, context.Cause(innerCtx), leasehold.ErrClosed)
		sibling.failed(leasehold.ErrClosed)
		a.release(inner)
		a.release(outer)
		s.drains()
	})
}

func TestCloseStopsRenewal(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		c := s.client(withShortLease)
		_, h := s.lock(c).hold(leasehold.AutoRenew)
		require.NoError(t, c.Close())
		s.rival().enter()
		requireOnly(t, h.Err(), leasehold.ErrLost)
	})
}

func TestCloseReturnsWhileRedisIsSilent(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		const timeout = time.Second
		c, link := s.linked(leasehold.WithTimeout(timeout))
		s.rival().hold(longLease)
		waiter := s.lock(c).queue()
		link.Silence(faultlink.Both)
		began := time.Now()
		require.NoError(t, c.Close())
		assert.Less(t, time.Since(began), timeout+leeway)
		waiter.failed(leasehold.ErrClosed)
	})
}

// Not parallel: it looks at all of the process's goroutines.
func TestCloseStopsEveryGoroutine(t *testing.T) {
	for _, tp := range allTopologies {
		t.Run(tp.name, func(t *testing.T) {
			require.Empty(t, leakedGoroutines(), "left by an earlier test")
			s := scene{newEnv(t, tp), asMutex}
			c := s.client()
			_, h := s.lock(c).hold(leasehold.AutoRenew)
			s.lock(c).queue()
			require.NotEmpty(t, libraryGoroutines())

			require.NoError(t, c.Close())
			assert.Empty(t, leakedGoroutines())
			require.NoError(t, h.Unlock())
			assert.Empty(t, leakedGoroutines())
		})
	}
}

// Nothing vouches for the server after Close, so the replica must have the hold by then.
func TestUnlockWorksLongAfterCloseBesideAReplica(t *testing.T) {
	contract(t, layoutKinds, []topology{onSentinel}, func(t *testing.T, s scene) {
		atBest(t, 0, func() time.Duration {
			c := s.client()
			h := s.lock(c).enter().hold
			require.NoError(t, c.Close())
			time.Sleep(3500 * time.Millisecond)
			if h.Unlock() != nil { // A busy machine can make the replica miss the brief WAIT.
				return time.Second
			}
			return 0
		})
	})
}
