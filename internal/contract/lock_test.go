package contract

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

func TestAHoldExcludesOthersUntilUnlock(t *testing.T) {
	contract(t, allKindsAndMany, allTopologies, func(t *testing.T, s scene) {
		c := s.client()
		a, b := s.lock(c), s.rival()
		ctx, h, err := a.Lock(t.Context())
		require.NoError(t, err)
		require.NoError(t, h.Err())
		require.NoError(t, ctx.Err())
		a.hasDepths("1")
		for owner := range a.owners() {
			assert.Regexp(t, `^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}:\d+(:write)?$`, owner)
		}

		b.isBusy()
		s.exclusive().lock(c).isBusy()
		s.named(c, "order:43").isFree()

		a.release(h)
		require.ErrorIs(t, context.Cause(ctx), context.Canceled)
		requireOnly(t, h.Err(), leasehold.ErrNotHeld)
		assert.Zero(t, h.Until())
		b.isFree()
		s.drains()
		assert.Empty(t, s.logs.String())
	})
}

func TestGoroutinesThatShareALockValueTakeTurns(t *testing.T) {
	contract(t, exclusiveKinds, allTopologies, func(t *testing.T, s scene) {
		takeTurns(t, t.Context(), 50, s.lock(s.client(withPatience)))
		s.drains()
	})
}

// takeTurns has n goroutines take one of the locks each, and checks that no two are ever in.
func takeTurns(t *testing.T, ctx context.Context, n int, locks ...subject) {
	var (
		wg     sync.WaitGroup
		inside atomic.Int32
	)
	for i := range n {
		wg.Go(func() {
			l := locks[i%len(locks)]
			_, h, err := l.TryLock(ctx, 3*patience, leasehold.AutoRenew)
			if assert.NoError(t, err) {
				assert.EqualValues(t, 1, inside.Add(1), "holders at once")
				time.Sleep(time.Millisecond)
				inside.Add(-1)
				assert.NoError(t, l.Unlock(h))
			}
		})
	}
	wg.Wait()
}

func TestAStaleUnlockLeavesTheSuccessorAlone(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		_, stale := a.hold(shortLease)
		s.drains()
		_, h := a.hold(longLease)

		requireOnly(t, a.Unlock(stale), leasehold.ErrLost)
		b.isBusy()
		a.release(h)
	})
}

func TestUnlockWorksAfterTheContextHasEnded(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		request, cancel := context.WithCancel(t.Context())
		ctx, h := a.holdIn(request, leasehold.AutoRenew)
		cancel()
		require.ErrorIs(t, ctx.Err(), context.Canceled)
		require.NoError(t, h.Err())
		b.isBusy()

		a.release(h)
		b.isFree()
	})
}

func TestAnEndedContextTakesNothing(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		reason := errors.New("the customer left")
		ctx, cancel := context.WithCancelCause(t.Context())
		cancel(reason)
		err := s.lock(s.client()).fails(ctx, leasehold.Forever, longLease, context.Canceled)
		require.ErrorIs(t, err, reason)
		assert.Empty(t, s.storedKeys())
	})
}

func TestAWaitEndsOnTimeAndLeavesNothing(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		_, h := b.hold(longLease)

		for _, wait := range []time.Duration{-time.Hour, 0, 300 * time.Millisecond} {
			atBest(t, max(wait, 0)+300*time.Millisecond, func() time.Duration {
				began := time.Now()
				err := a.fails(t.Context(), wait, longLease, leasehold.ErrBusy)
				assert.ErrorContains(t, err, lockName)
				assert.GreaterOrEqual(t, time.Since(began), wait)
				return time.Since(began)
			})
		}
		atBest(t, 100*time.Millisecond, func() time.Duration {
			ctx, cancel := context.WithCancel(t.Context())
			waiter := a.queueIn(ctx, longLease)
			cancelled := time.Now()
			cancel()
			return waiter.failed(context.Canceled).ended.Sub(cancelled)
		})

		b.release(h)
		s.drains()
	})
}

// A doer runs functions under a lock.
type doer interface {
	Do(ctx context.Context, wait, lease time.Duration, fn func(context.Context) error) error
}

var doerKinds = []lockKind{asMutex, asWriter, asMulti}

func (l subject) do(ctx context.Context, lease time.Duration, fn func(context.Context) error) error {
	return l.locker.(doer).Do(ctx, 0, lease, fn)
}

func TestDoReleasesHoweverTheFunctionEnds(t *testing.T) {
	contract(t, doerKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		for _, want := range []error{nil, errors.New("declined")} {
			got := a.do(t.Context(), leasehold.AutoRenew, func(ctx context.Context) error {
				b.isBusy()
				require.NoError(t, a.do(ctx, leasehold.AutoRenew, func(context.Context) error { return nil }))
				return want
			})
			assert.Equal(t, want, got)
			b.isFree()
		}

		assert.PanicsWithValue(t, "boom", func() {
			_ = a.do(t.Context(), leasehold.AutoRenew, func(context.Context) error { panic("boom") })
		})
		b.isFree()

		var wg sync.WaitGroup
		wg.Go(func() {
			err := a.do(t.Context(), leasehold.AutoRenew, func(context.Context) error {
				runtime.Goexit()
				return nil
			})
			t.Errorf("Do returned %v after Goexit", err)
		})
		wg.Wait()
		b.isFree()
	})
}

func TestDoRunsNothingWithoutTheLock(t *testing.T) {
	contract(t, doerKinds, oneServer, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		requireOnly(t, a.do(t.Context(), leasehold.AutoRenew, nil), leasehold.ErrInvalid)
		s.rival().hold(longLease)
		requireOnly(t, a.do(t.Context(), leasehold.AutoRenew, func(context.Context) error {
			t.Error("the function ran")
			return nil
		}), leasehold.ErrBusy)
	})
}

func TestDoReportsALossBesideTheFunctionsError(t *testing.T) {
	contract(t, doerKinds, allTopologies, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		for _, own := range []error{nil, errors.New("declined")} {
			err := a.do(t.Context(), longLease, func(context.Context) error {
				a.vanish()
				return own
			})
			requireOnly(t, err, leasehold.ErrLost)
			if own != nil {
				require.ErrorIs(t, err, own)
			}
			s.drains()
		}
	})
}

// An overseer can look at a lock, and break it.
type overseer interface {
	IsLocked(ctx context.Context) (bool, error)
	ForceUnlock(ctx context.Context) (bool, error)
	IsHeld(ctx context.Context) bool
	HoldCount(ctx context.Context) int
}

var overseerKinds = []lockKind{asMutex, asWriter, asReader}

func TestIsLockedAndForceUnlock(t *testing.T) {
	contract(t, overseerKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client()), s.rival()
		admin := b.locker.(overseer)
		answer := func(ask func(context.Context) (bool, error)) bool {
			yes, err := ask(t.Context())
			require.NoError(t, err)
			return yes
		}
		assert.False(t, answer(admin.IsLocked))
		assert.False(t, answer(admin.ForceUnlock))

		ctx, h := a.hold(longLease)
		assert.True(t, answer(admin.IsLocked))
		assert.True(t, answer(admin.ForceUnlock))
		assert.False(t, answer(admin.IsLocked))

		_, successor := b.hold(longLease)
		requireOnly(t, causeOf(t, ctx), leasehold.ErrLost)
		requireOnly(t, a.Unlock(h), leasehold.ErrLost)
		b.release(successor)
	})
}
