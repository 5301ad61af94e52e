package contract

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/leaseholdtest"
)

const orderBusy = "Order is 100% taken: try later."

// orderRule locks "order:" + the argument.
func orderRule() leasehold.Rule[string] {
	return leasehold.Rule[string]{Name: "order", Key: func(id string) (string, error) { return id, nil }, Busy: orderBusy}
}

// wrapWork wraps work that returns "done" with whatever error it has.
func wrapWork(c *leasehold.Client, r leasehold.Rule[string], work func(context.Context) error) func(context.Context, string) (string, error) {
	return leasehold.Wrap(c, r, func(ctx context.Context, _ string) (string, error) { return "done", work(ctx) })
}

func wrapNeverRun(t *testing.T, c *leasehold.Client, r leasehold.Rule[string]) func(context.Context, string) (string, error) {
	return wrapWork(c, r, func(context.Context) error {
		t.Error("the function ran")
		return nil
	})
}

func wrapIdle(c *leasehold.Client, r leasehold.Rule[string]) func(context.Context, string) (string, error) {
	return wrapWork(c, r, func(context.Context) error { return nil })
}

func requireOrderLocked(t *testing.T, c *leasehold.Client, want bool) {
	t.Helper()
	locked, err := c.Mutex("order:42").IsLocked(t.Context())
	require.NoError(t, err)
	require.Equal(t, want, locked)
}

func requireInvalidPanic(t *testing.T, want string, declare func()) {
	t.Helper()
	defer func() {
		err, _ := recover().(error)
		require.ErrorIs(t, err, leasehold.ErrInvalid, want)
		require.ErrorContains(t, err, want)
	}()
	declare()
}

func TestWrapRunsUnderTheLock(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, rule, declined := e.client(), orderRule(), errors.New("declined")
		rule.Lease = time.Hour
		rule.Options = []leasehold.LockOption{leasehold.Label("paying")}
		pay := leasehold.Wrap(c, rule, func(ctx context.Context, id string) (string, error) {
			require.True(t, c.Mutex("order:42").IsHeld(ctx))
			info, err := c.Inspect(ctx, "order:42")
			require.NoError(t, err)
			require.Len(t, info.Holders, 1)
			require.Equal(t, "paying", info.Holders[0].Label)
			require.Greater(t, info.Holders[0].Remaining, 50*time.Minute)
			return "receipt " + id, declined
		})
		rule.Options[0] = nil // Wrap has its own copy

		out, err := pay(t.Context(), "42")
		require.Equal(t, "receipt 42", out)
		require.Same(t, declined, err)
		requireOrderLocked(t, c, false)
	})
}

func TestWrapExcludesAcrossClients(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		var (
			inside, ran atomic.Int32
			wg          sync.WaitGroup
		)
		rule := orderRule()
		rule.Wait = patience
		for range 2 {
			pay := wrapWork(e.client(), rule, func(context.Context) error {
				assert.EqualValues(t, 1, inside.Add(1))
				time.Sleep(2 * time.Millisecond)
				inside.Add(-1)
				ran.Add(1)
				return nil
			})
			for range 8 {
				wg.Go(func() {
					_, err := pay(t.Context(), "42")
					assert.NoError(t, err)
				})
			}
		}
		wg.Wait()
		require.EqualValues(t, 16, ran.Load())
	})
}

func TestWrapRefusesWithTheRulesMessage(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, rule := e.client(), orderRule()
		leaseholdtest.Busy(t, e.client().Mutex("order:42"))
		for _, rule.Wait = range []time.Duration{0, 500 * time.Millisecond} {
			out, err := wrapNeverRun(t, c, rule)(t.Context(), "42")
			require.Empty(t, out)
			require.ErrorIs(t, err, leasehold.ErrBusy)
			require.EqualError(t, err, orderBusy)
		}
		_, err := wrapIdle(c, rule)(t.Context(), "43")
		require.NoError(t, err)

		rule.Busy, rule.Wait = "", 0
		_, err = wrapNeverRun(t, c, rule)(t.Context(), "42")
		require.ErrorIs(t, err, leasehold.ErrBusy)
		require.ErrorContains(t, err, `"order:42"`)
	})
}

func TestWrapKeepsAnotherLocksErrBusy(t *testing.T) {
	c := leaseholdtest.New(t)
	leaseholdtest.Busy(t, c.Mutex("stock"))
	takeStock := wrapNeverRun(t, c, leasehold.Rule[string]{Name: "stock", Busy: "Stock is being counted."})
	_, inner := wrapWork(c, orderRule(), func(ctx context.Context) error {
		_, err := takeStock(ctx, "")
		return err
	})(t.Context(), "42")
	require.EqualError(t, inner, "Stock is being counted.")

	// An errgroup cancels its context with its first error.
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(inner)
	_, err := wrapNeverRun(t, c, orderRule())(ctx, "42")
	require.ErrorIs(t, err, context.Canceled)
	require.NotContains(t, err.Error(), orderBusy)
}

func TestWrapDoesNotCallAnOutageBusy(t *testing.T) {
	c, link := newEnv(t, onMiniredis).linked(leasehold.WithTimeout(100 * time.Millisecond))
	link.Refuse()
	_, err := wrapNeverRun(t, c, orderRule())(t.Context(), "42")
	require.ErrorIs(t, err, leasehold.ErrUnavailable)
	require.NotErrorIs(t, err, leasehold.ErrBusy)
	require.NotContains(t, err.Error(), orderBusy)
}

func TestWrapReenters(t *testing.T) {
	c := leaseholdtest.New(t)
	depth := leasehold.Wrap(c, orderRule(), func(ctx context.Context, _ string) (int, error) {
		return c.Mutex("order:42").HoldCount(ctx), nil
	})
	got, err := leasehold.Wrap(c, orderRule(), depth)(t.Context(), "42")
	require.NoError(t, err)
	require.Equal(t, 2, got)
}

func TestWrapNeedsAKey(t *testing.T) {
	c, link := newEnv(t, onMiniredis).linked()
	for key, want := range map[string]string{
		"":                        "the key is empty",
		strings.Repeat("k", 4091): "4097 bytes",
		strings.Repeat(":", 2000): "6006 bytes",
	} {
		_, err := wrapNeverRun(t, c, orderRule())(t.Context(), key)
		require.ErrorIs(t, err, leasehold.ErrInvalid)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, `rule "order"`)
	}

	rule, cause := orderRule(), errors.New("no tenant")
	rule.Key = func(string) (string, error) { return "half a key", cause }
	_, err := wrapNeverRun(t, c, rule)(t.Context(), "42")
	require.ErrorIs(t, err, leasehold.ErrInvalid)
	require.ErrorIs(t, err, cause)
	require.Zero(t, link.Stats().Requests)

	_, err = wrapIdle(c, orderRule())(t.Context(), strings.Repeat("k", 4090))
	require.NoError(t, err)
}

func TestRuleLockName(t *testing.T) {
	rule := orderRule()
	for key, want := range map[string]string{"42": "order:42", "a b/{é}\xff": "order:a b/{é}\xff", "a:b": "order:a%3Ab", "5%": "order:5%25"} {
		name, err := rule.LockName(key)
		require.NoError(t, err)
		require.Equal(t, want, name)
	}

	pieces, pairs := []string{"a", ":", "%", "%3A", "3A", "%25"}, map[string]string{}
	words := pieces
	for _, a := range pieces {
		for _, b := range pieces {
			words = append(words, a+b, a+":"+b)
		}
	}
	for _, rule.Name = range words {
		for _, key := range words {
			name, err := rule.LockName(key)
			require.NoError(t, err)
			pair := fmt.Sprintf("%q %q", rule.Name, key)
			if other, seen := pairs[name]; seen {
				require.Equal(t, other, pair, "both lock %q", name)
			}
			pairs[name] = pair
		}
	}

	name, err := leasehold.Rule[int]{Name: "jobs:nightly"}.LockName(7)
	require.NoError(t, err)
	require.Equal(t, "jobs:nightly", name)
}

func TestWrapPanicsOnAnInvalidRule(t *testing.T) {
	type rule = leasehold.Rule[string]
	c := leaseholdtest.New(t)
	for want, r := range map[string]rule{
		"the name is empty":   {Key: orderRule().Key},
		"4097 bytes":          {Name: strings.Repeat("n", 4097)},
		"no room for a key":   {Name: strings.Repeat("n", 4095), Key: orderRule().Key},
		"the lease is 10ns":   {Name: "a", Lease: 10},
		"the lease is -1s":    {Name: "a", Lease: -time.Second},
		"MinHold is 5ns":      {Name: "a", Options: []leasehold.LockOption{leasehold.MinHold(5)}},
		"a LockOption is nil": {Name: "a", Options: []leasehold.LockOption{nil}},
	} {
		requireInvalidPanic(t, want, func() { wrapIdle(c, r) })
	}
	requireInvalidPanic(t, "the Client is nil", func() { wrapIdle(nil, orderRule()) })
	requireInvalidPanic(t, "the function is nil", func() { leasehold.Wrap[string, int](c, orderRule(), nil) })
	requireInvalidPanic(t, "fencing tokens", func() {
		wrapIdle(leaseholdtest.New(t, leasehold.WithRedisson()), rule{Name: "a", Options: []leasehold.LockOption{leasehold.Fenced()}})
	})
}

func TestWrapReleasesOnPanicAndGoexit(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c := e.client()
		require.PanicsWithValue(t, "boom", func() {
			_, _ = wrapWork(c, orderRule(), func(context.Context) error { panic("boom") })(t.Context(), "42")
		})
		requireOrderLocked(t, c, false)

		done := make(chan struct{})
		go func() {
			defer close(done)
			_, err := wrapWork(c, orderRule(), func(context.Context) error {
				runtime.Goexit()
				return nil
			})(t.Context(), "42")
			t.Errorf("the call returned: %v", err)
		}()
		receive(t, done)
		requireOrderLocked(t, c, false)
	})
}

func TestWrapRenewsAfterTheCallerHasGone(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		const lease = 3 * time.Second
		c := e.client(leasehold.WithLease(lease))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		_, err := wrapWork(c, orderRule(), func(ctx context.Context) error {
			cancel()
			require.ErrorIs(t, causeOf(t, ctx), context.Canceled)
			time.Sleep(lease + lease/3)
			requireOrderLocked(t, c, true)
			return nil
		})(ctx, "42")
		require.NoError(t, err)
		requireOrderLocked(t, c, false)
	})
}

func TestWrapJoinsALostLockToTheError(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, declined := e.client(), errors.New("declined")
		out, err := wrapWork(c, orderRule(), func(ctx context.Context) error {
			leaseholdtest.Lose(t, c, "order:42")
			require.ErrorIs(t, causeOf(t, ctx), leasehold.ErrLost)
			return declined
		})(t.Context(), "42")
		require.Equal(t, "done", out)
		require.ErrorIs(t, err, declined)
		require.ErrorIs(t, err, leasehold.ErrLost)
	})
}

func TestWrapOnlyLogsAFailedRelease(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, link := e.linked()
		out, err := wrapWork(c, orderRule(), func(context.Context) error {
			link.Silence(faultlink.Both)
			return nil
		})(t.Context(), "42")
		link.Resume()
		require.NoError(t, err)
		require.Equal(t, "done", out)
		require.Contains(t, e.logs.String(), "unlock failed")
	})
}

func TestWrapBlocksADoubleSubmit(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		rule := orderRule()
		rule.Key, rule.Options = leasehold.ValueKey[string](), []leasehold.LockOption{leasehold.MinHold(time.Minute)}
		_, err := wrapIdle(e.client(), rule)(t.Context(), "two teas")
		require.NoError(t, err)

		c := e.client()
		_, err = wrapNeverRun(t, c, rule)(t.Context(), "two teas")
		require.EqualError(t, err, orderBusy)
		_, err = wrapIdle(c, rule)(t.Context(), "three teas")
		require.NoError(t, err)
	})
}
