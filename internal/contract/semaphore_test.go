package contract

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// permits returns the lock that takes n permits of size.
func (s scene) permits(c *leasehold.Client, n, size int) subject {
	sem := c.Semaphore(lockName, size)
	return subject{permits{sem, n}, s.env, []string{sem.Key()}}
}

func (l subject) hasFree(want int) {
	l.e.t.Helper()
	free, err := l.locker.(permits).Available(l.e.t.Context())
	require.NoError(l.e.t, err)
	require.Equal(l.e.t, want, free)
}

// onSemaphore runs test with a way to take n permits of a semaphore of 5.
func onSemaphore(t *testing.T, test func(t *testing.T, s scene, take func(n int) subject)) {
	contract(t, []lockKind{asPermit}, queuedTopologies, func(t *testing.T, s scene) {
		c := s.client()
		test(t, s, func(n int) subject { return s.permits(c, n, 5) })
	})
}

func TestPermitsAreWeightedAndAllOrNothing(t *testing.T) {
	onSemaphore(t, func(_ *testing.T, s scene, take func(int) subject) {
		all := take(5)
		all.hasFree(5)
		_, three := take(3).hold(longLease)
		take(3).isBusy()
		all.hasFree(2)
		_, two := take(2).hold(longLease)
		all.hasFree(0)
		take(1).isBusy()
		all.release(three)
		all.hasFree(3)
		all.release(two)
		all.hasFree(5)
		s.drains()
	})
}

func TestSmallRequestsDoNotStarveALargeOne(t *testing.T) {
	onSemaphore(t, func(t *testing.T, _ scene, take func(int) subject) {
		_, h := take(1).hold(longLease)
		large := take(5).queue()
		take(1).isBusy()
		inTurn(t, h, large, take(1).queue())
	})
}

func TestAReleaseAdmitsEveryWaiterThatFitsInOrder(t *testing.T) {
	onSemaphore(t, func(_ *testing.T, _ scene, take func(int) subject) {
		_, h := take(5).hold(longLease)
		first, second, third, fourth := take(2).queue(), take(2).queue(), take(2).queue(), take(1).queue()
		take(5).release(h)
		first.granted()
		second.granted()
		take(5).hasFree(1)
		third.stillWaits()
		fourth.stillWaits()
		second.release()
		third.granted()
		fourth.granted()
	})
}

func TestEachHoldOfPermitsHasItsOwnLease(t *testing.T) {
	onSemaphore(t, func(t *testing.T, _ scene, take func(int) subject) {
		long, h := take(2).hold(longLease)
		brief, _ := take(3).hold(shortLease)
		take(3).enter()
		requireOnly(t, causeOf(t, brief), leasehold.ErrLost)
		outlasts(t, long, h, 0)
		take(1).hasFree(0)
	})
}

func TestASemaphoreIsNotReentrant(t *testing.T) {
	onSemaphore(t, func(_ *testing.T, _ scene, take func(int) subject) {
		ctx, _ := take(3).hold(longLease)
		_ = take(3).fails(ctx, 0, longLease, leasehold.ErrBusy)
		take(2).holdIn(ctx, longLease)
		take(1).hasFree(0)
	})
}

func TestPermitsInUseNeverExceedTheSize(t *testing.T) {
	onSemaphore(t, func(t *testing.T, s scene, take func(int) subject) {
		var (
			wg   sync.WaitGroup
			used atomic.Int64
		)
		random := rand.New(rand.NewPCG(1, 2))
		for range 40 {
			n := 1 + random.IntN(5)
			wg.Go(func() {
				_, h, err := take(n).TryLock(t.Context(), 3*patience, leasehold.AutoRenew)
				if assert.NoError(t, err) {
					assert.LessOrEqual(t, used.Add(int64(n)), int64(5))
					time.Sleep(2 * time.Millisecond)
					used.Add(int64(-n))
					assert.NoError(t, h.Unlock())
				}
			})
		}
		wg.Wait()
		s.drains()
	})
}

func TestEachRequestIsMeasuredAgainstTheSizeThatItNames(t *testing.T) {
	onSemaphore(t, func(t *testing.T, s scene, take func(int) subject) {
		larger := func(n int) subject { return s.permits(s.client(), n, 10) }
		_, old := take(4).hold(longLease)
		larger(1).hasFree(6)
		larger(7).isBusy()
		_, grown := larger(6).hold(longLease)
		take(1).hasFree(0)
		larger(1).isBusy()

		// With 6 of 10 still in use, a request that names 5 must go on waiting.
		waiter := take(1).queue()
		require.NoError(t, old.Unlock())
		waiter.overWithin(100 * time.Millisecond)
		inTurn(t, grown, waiter)
		s.drains()
	})
}

func TestDoHoldsPermitsWhileItsFunctionRuns(t *testing.T) {
	onSemaphore(t, func(t *testing.T, s scene, take func(int) subject) {
		sem := take(1).locker.(permits).Semaphore
		require.NoError(t, sem.Do(t.Context(), 2, 0, leasehold.AutoRenew, func(context.Context) error {
			take(1).hasFree(3)
			return nil
		}))
		s.drains()
	})
}

func TestBadSizesAndWeightsChangeNothing(t *testing.T) {
	contract(t, []lockKind{asPermit}, oneServer, func(t *testing.T, s scene) {
		c := s.client()
		for _, bad := range []struct {
			n, size int
			says    string
		}{{1, 0, "size is 0"}, {1, -1, "size is -1"}, {0, 5, "0 permits"}, {-1, 5, "-1 permits"}, {6, 5, "1 to 5"}} {
			assert.ErrorContains(t, s.permits(c, bad.n, bad.size).fails(t.Context(), patience, longLease, leasehold.ErrInvalid), bad.says)
		}
		_, err := c.Semaphore(lockName, 0).Available(t.Context())
		requireOnly(t, err, leasehold.ErrInvalid)
		assert.Empty(t, s.storedKeys())
	})
}
