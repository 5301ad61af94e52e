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

// placeLease is how long a waiter's place outlasts its last word.
const placeLease = 3 * time.Second

// inTurn releases h, and checks that the waiters enter one by one in the order given.
func inTurn(t *testing.T, h *leasehold.Hold, waiters ...*attempt) {
	t.Helper()
	for i, next := range waiters {
		for _, w := range waiters[i:] {
			w.stillWaits()
		}
		require.NoError(t, h.Unlock())
		h = next.granted().hold
	}
	require.NoError(t, h.Unlock())
}

func TestWaitersEnterInOrderOfArrival(t *testing.T) {
	contract(t, exclusiveKinds, queuedTopologies, func(t *testing.T, s scene) {
		locks := []subject{s.rival(), s.rival(), s.rival()}
		_, h := locks[0].hold(longLease)
		var waiters []*attempt
		for _, i := range []int{2, 0, 1, 1, 2, 0} {
			waiters = append(waiters, locks[i].queue())
		}
		time.Sleep(placeLease + 200*time.Millisecond) // the living keep their places
		inTurn(t, h, waiters...)
		s.drains()
	})
}

func TestTryLockDoesNotOvertakeTheQueue(t *testing.T) {
	contract(t, exclusiveKinds, oneServer, func(_ *testing.T, s scene) {
		a := s.lock(s.client())
		c, link := s.linked()
		_, h := a.hold(longLease)
		waiter := s.lock(c).queue()
		link.Silence(faultlink.Both)
		a.release(h)
		a.isBusy()
		link.Resume()
		waiter.granted()
	})
}

func TestAReleaseWakesTheWaiter(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		atBest(t, 200*time.Millisecond, func() time.Duration {
			_, h := b.hold(longLease)
			waiter := a.queue()
			time.Sleep(200 * time.Millisecond) // well before it would look by itself
			released := time.Now()
			b.release(h)
			waiter.granted().release()
			return waiter.ended.Sub(released)
		})
	})
}

func TestTheNextWaiterIsInWithin100msOfAnExpiry(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		atBest(t, 100*time.Millisecond, func() time.Duration {
			a.hold(shortLease)
			ttl := a.ttl()
			expiry := time.Now().Add(ttl)
			next := b.enter()
			next.release()
			return next.ended.Sub(expiry)
		})
	})
}

func TestAWaiterThatGivesUpMakesWayAtOnce(t *testing.T) {
	contract(t, exclusiveKinds, queuedTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		atBest(t, 500*time.Millisecond, func() time.Duration {
			_, h := a.hold(longLease)
			ctx, cancel := context.WithCancel(t.Context())
			quitter, next := a.queueIn(ctx, longLease), b.queue()
			cancel()
			quitter.failed(context.Canceled)
			inTurn(t, h, next)
			return next.ended.Sub(quitter.ended)
		})
		s.drains()
	})
}

func TestForceUnlockKeepsTheQueue(t *testing.T) {
	contract(t, overseerKinds, queuedTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		a.hold(longLease)
		first, second := b.queue(), b.queue()
		broken, err := a.locker.(overseer).ForceUnlock(t.Context())
		require.NoError(t, err)
		assert.True(t, broken)
		inTurn(t, first.granted().hold, second)
	})
}
