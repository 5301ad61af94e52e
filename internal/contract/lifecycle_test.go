package contract

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

type valueKey struct{}

func TestUntilUnlockLetsTheContextBoundOnlyTheWait(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		a, b := s.lock(s.client(), leasehold.UntilUnlock()), s.rival()
		_, first := b.hold(longLease)
		impatient, giveUp := context.WithCancel(t.Context())
		refused := a.queueIn(impatient, shortLease)
		giveUp()
		refused.failed(context.Canceled)

		request, cancel := context.WithCancel(context.WithValue(t.Context(), valueKey{}, "kept"))
		waiter := a.queueIn(request, shortLease)
		b.release(first)
		waiter.granted()
		cancel()
		outlasts(t, waiter.ctx, waiter.hold, shortLease*4/3)
		b.isBusy()
		assert.Equal(t, "kept", waiter.ctx.Value(valueKey{}))
		waiter.release()
		require.ErrorIs(t, waiter.ctx.Err(), context.Canceled)
	})
}

func TestUntilUnlockGoesThroughWrapAndATicket(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, opts := e.client(), []leasehold.LockOption{leasehold.UntilUnlock()}
		request, cancel := context.WithCancel(t.Context())
		_, err := leasehold.Wrap(c, leasehold.Rule[int]{Name: "a", Options: opts}, func(ctx context.Context, _ int) (int, error) {
			cancel()
			return 0, ctx.Err()
		})(request, 0)
		require.NoError(t, err)

		_, h, err := c.Mutex("b", opts...).Lock(t.Context())
		require.NoError(t, err)
		ticket, err := h.HandOver(t.Context())
		require.NoError(t, err)
		request, cancel = context.WithCancel(t.Context())
		ctx, _, err := c.Resume(request, ticket)
		require.NoError(t, err)
		cancel()
		require.NoError(t, ctx.Err())
	})
}

func TestALeaseThatRunsOutIsLoggedWithItsRemedy(t *testing.T) {
	t.Parallel()
	for remedy, hold := range map[string]func(scene){
		"add Renewed()": func(s scene) { s.lock(s.client()).hold(shortLease) },
		"raise MaxHold": func(s scene) {
			s.lock(s.client(withShortLease), leasehold.MaxHold(shortLease/10)).hold(leasehold.AutoRenew)
		},
		"add UntilUnlock()": func(s scene) {
			ctx, cancel := context.WithCancel(s.t.Context())
			defer cancel()
			s.lock(s.client(withShortLease)).holdIn(ctx, leasehold.AutoRenew)
		},
		"use a longer lease": func(s scene) {
			a, link := s.faulty(withShortLease)
			a.hold(leasehold.AutoRenew)
			sever(link)
		},
	} {
		runScenes(t, "/"+remedy, layoutKinds, []topology{onMiniredis}, func(t *testing.T, s scene) {
			hold(s)
			eventually(t, "it is logged", func() bool { return s.logs.String() != "" })
			assert.Regexp(t, "a lease ran out before Unlock.*"+lockName, s.logs.String())
			assert.Contains(t, s.logs.String(), remedy)
			assert.Equal(t, 1, strings.Count(s.logs.String(), "\n"))
		})
	}
}

func TestWithoutHoldsReentersNothing(t *testing.T) {
	contract(t, []lockKind{asMutex, asWriter}, oneServer, func(t *testing.T, s scene) {
		a := s.lock(s.client(), leasehold.Fenced())
		ctx, h := a.holdIn(context.WithValue(t.Context(), valueKey{}, "kept"), longLease)
		apart := leasehold.WithoutHolds(context.WithoutCancel(ctx))
		assert.Equal(t, "kept", apart.Value(valueKey{}))
		_, fenced := leasehold.TokenFrom(apart)
		assert.False(t, fenced)
		inTurn(t, h, a.queueIn(apart, longLease))
	})
}

func TestABusyErrorNamesAGoroutineOfTheSameProcess(t *testing.T) {
	contract(t, []lockKind{asMutex}, oneServer, func(t *testing.T, s scene) {
		a := s.lock(s.client())
		ctx, _ := a.hold(longLease)
		a.holdIn(ctx, longLease)
		assert.ErrorContains(t, a.fails(ctx, 0, longLease, leasehold.ErrBusy), "sibling goroutine")
		assert.ErrorContains(t, a.fails(t.Context(), 0, longLease, leasehold.ErrBusy), "another goroutine of this Client")
		assert.NotContains(t, s.rival().fails(t.Context(), 0, longLease, leasehold.ErrBusy).Error(), "goroutine")
	})
}

func TestALockErrorTellsAnInnerLockFromTheOuter(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c := e.client()
		_, _, err := c.Semaphore("inner", 1).Acquire(t.Context(), 1)
		require.NoError(t, err)
		err = c.Mutex("outer").Do(t.Context(), 0, leasehold.AutoRenew, func(ctx context.Context) error {
			return c.Semaphore("inner", 1).Do(ctx, 1, 0, leasehold.AutoRenew, func(context.Context) error { return nil })
		})
		var about *leasehold.LockError
		require.ErrorAs(t, err, &about)
		assert.Equal(t, leasehold.LockError{Kind: leasehold.KindSemaphore, Name: "inner", Err: leasehold.ErrBusy}, *about)
	})
}

func TestALimitCapsTheCallsForEachKey(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		rule := leasehold.Rule[string]{Name: "tenant", Limit: 2, Key: func(key string) (string, error) { return key, nil }}
		var nest func(context.Context, string) (int, error)
		nest = leasehold.Wrap(e.client(), rule, func(ctx context.Context, key string) (int, error) {
			depth, err := nest(ctx, key)
			if errors.Is(err, leasehold.ErrBusy) {
				return 1, nil
			}
			return depth + 1, err
		})
		depth, err := nest(t.Context(), "a")
		require.NoError(t, err)
		assert.Equal(t, 2, depth)
		rule.Limit = -1
		requireInvalidPanic(t, "the size is -1", func() { leasehold.Wrap(e.client(), rule, nest) })
	})
}

func TestWantedIsClosedWhenSomeoneWaits(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		_, h := s.lock(s.client()).hold(longLease)
		wanted, b := h.Wanted(), s.rival()
		b.isBusy()
		select {
		case <-wanted:
			require.FailNow(t, "nobody waits yet")
		case <-time.After(200 * time.Millisecond):
		}
		waiter := b.queue()
		receive(t, wanted)
		receive(t, h.Wanted())
		inTurn(t, h, waiter)
	})
}

func TestWantedAsksNothingUnlessCalledOrAfterTheHold(t *testing.T) {
	contract(t, []lockKind{asMutex}, oneServer, func(t *testing.T, s scene) {
		a, link := s.faulty()
		asked := countOps(link, "wanted")
		ctx, h := a.hold(longLease)
		outlasts(t, ctx, h, 200*time.Millisecond)
		assert.Zero(t, asked.Load())
		h.Wanted()
		eventually(t, "it asks", func() bool { return asked.Load() > 1 })
		a.release(h)
		before := asked.Load()
		time.Sleep(300 * time.Millisecond)
		assert.LessOrEqual(t, asked.Load(), before+1, "one may have been on its way")
	})
}

// shutDown starts Shutdown, and returns once it refuses new calls.
func shutDown(t *testing.T, ctx context.Context, c *leasehold.Client) <-chan error {
	done := make(chan error, 1)
	go func() { done <- c.Shutdown(ctx) }()
	eventually(t, "new calls are refused", func() bool {
		_, err := c.Mutex("any").IsLocked(t.Context())
		return errors.Is(err, leasehold.ErrClosed)
	})
	return done
}

func TestShutdownLetsRunningWorkFinish(t *testing.T) {
	contract(t, allKinds, allTopologies, func(t *testing.T, s scene) {
		c := s.client(withShortLease)
		a := s.lock(c)
		ctx, h := a.hold(leasehold.AutoRenew)
		waiter := s.exclusive().lock(c).queue()
		done := shutDown(t, t.Context(), c)

		waiter.failed(leasehold.ErrClosed)
		_ = s.named(c, "new").fails(ctx, 0, longLease, leasehold.ErrClosed)
		_, err := c.Inspect(ctx, lockName)
		require.NoError(t, err, "running work may still look")
		if s.kind != asPermit {
			_, inner := a.holdIn(ctx, leasehold.AutoRenew)
			a.release(inner)
		}
		outlasts(t, ctx, h, shortLease*4/3)
		require.Empty(t, done)

		a.release(h)
		require.NoError(t, receive(t, done))
		assert.Empty(t, s.storedKeys())
	})
}

func TestShutdownWaitsUntilRedisKnows(t *testing.T) {
	contract(t, layoutKinds, oneServer, func(t *testing.T, s scene) {
		c, link := s.linked(leasehold.WithTimeout(time.Second))
		_, h := s.lock(c).hold(longLease)
		done := shutDown(t, t.Context(), c)
		sever(link)
		requireOnly(t, h.Unlock(), leasehold.ErrUnavailable)
		require.Empty(t, done)
		link.Resume()
		require.NoError(t, receive(t, done))
		s.rival().isFree()
	})
}

func TestAShutdownThatRunsOutOfTimeEndsContextsAndFreesNothing(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		c := s.client()
		obedient, h := s.named(c, "obedient").hold(leasehold.AutoRenew)
		context.AfterFunc(obedient, func() { h.Unlock() })
		heedless, _ := s.lock(c, leasehold.UntilUnlock()).hold(leasehold.AutoRenew)
		limit, timeUp := context.WithCancel(t.Context())
		done := shutDown(t, limit, c)

		timeUp()
		require.ErrorIs(t, receive(t, done), context.Canceled)
		requireOnly(t, context.Cause(heedless), leasehold.ErrClosed)
		s.rival().isBusy()
		s.exclusive().named(s.client(), "obedient").isFree()
	})
}
