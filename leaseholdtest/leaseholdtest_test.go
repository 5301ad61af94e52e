package leaseholdtest_test

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/leaseholdtest"
)

const patience = 20 * time.Second

var quiet = leasehold.WithLogger(slog.New(slog.DiscardHandler))

func nothing(context.Context) error { return nil }

func TestBusy(t *testing.T) {
	locks := leaseholdtest.New(t)
	mu := locks.Mutex("order:42")

	release := leaseholdtest.Busy(t, mu)
	require.ErrorIs(t, mu.Do(t.Context(), 0, leasehold.AutoRenew, nothing), leasehold.ErrBusy)

	release()
	require.NoError(t, mu.Do(t.Context(), 0, leasehold.AutoRenew, nothing))
}

func TestBusyOtherKinds(t *testing.T) {
	locks, ctx := leaseholdtest.New(t), t.Context()

	leaseholdtest.Busy(t, locks.RWMutex("prices"))
	_, _, err := locks.RWMutex("prices").TryRLock(ctx, 0, leasehold.AutoRenew)
	require.ErrorIs(t, err, leasehold.ErrBusy)

	leaseholdtest.Busy(t, locks.MultiMutex([]string{"a", "b"}))
	require.ErrorIs(t, locks.Mutex("b").Do(ctx, 0, leasehold.AutoRenew, nothing), leasehold.ErrBusy)

	exports := locks.Semaphore("exports", 5)
	leaseholdtest.BusyPermits(t, exports, 3)
	free, err := exports.Available(ctx)
	require.NoError(t, err)
	require.Equal(t, 2, free)
}

func TestBusyEndsWithItsTest(t *testing.T) {
	mu := leaseholdtest.New(t).Mutex("job")
	t.Run("busy", func(t *testing.T) { leaseholdtest.Busy(t, mu) })
	require.NoError(t, mu.Do(t.Context(), 0, leasehold.AutoRenew, nothing))
}

func TestLeasesRunInRealTime(t *testing.T) {
	t.Parallel()
	mu, began := leaseholdtest.New(t).Mutex("job"), time.Now()
	_, _, err := mu.TryLock(t.Context(), patience, time.Second)
	require.NoError(t, err)
	require.NoError(t, mu.Do(t.Context(), patience, leasehold.AutoRenew, nothing))
	require.Greater(t, time.Since(began), 990*time.Millisecond)
}

func TestEachClientHasItsOwnServer(t *testing.T) {
	var first *leasehold.Client
	t.Run("two clients", func(t *testing.T) {
		first = leaseholdtest.New(t)
		leaseholdtest.Busy(t, first.Mutex("job"))
		require.NoError(t, leaseholdtest.New(t).Mutex("job").Do(t.Context(), 0, leasehold.AutoRenew, nothing))
	})
	require.ErrorIs(t, first.Mutex("job").Do(t.Context(), 0, leasehold.AutoRenew, nothing), leasehold.ErrClosed)
}

func TestLoseShowsAtUnlock(t *testing.T) {
	locks := leaseholdtest.New(t, quiet)
	err := locks.Mutex("job").Do(t.Context(), 0, leasehold.AutoRenew, func(context.Context) error {
		leaseholdtest.Lose(t, locks, "job")
		return nil
	})
	require.ErrorIs(t, err, leasehold.ErrLost)
}

func TestLoseEndsEveryHoldersContext(t *testing.T) {
	t.Parallel()
	locks := leaseholdtest.New(t, quiet)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var held []context.Context
	keep := func(ctx context.Context, _ *leasehold.Hold, err error) {
		require.NoError(t, err)
		held = append(held, ctx)
	}
	keep(locks.Mutex("job").Lock(ctx))
	for range 2 {
		keep(locks.RWMutex("prices").RLock(ctx))
		keep(locks.Semaphore("exports", 5).Acquire(ctx, 2))
	}
	for _, name := range []string{"job", "prices", "exports"} {
		leaseholdtest.Lose(t, locks, name)
	}
	for _, ctx := range held {
		<-ctx.Done()
		require.ErrorIs(t, context.Cause(ctx), leasehold.ErrLost)
	}
}

func TestBusyFreesALockWithMinHold(t *testing.T) {
	for _, opts := range [][]leasehold.Option{nil, {leasehold.WithRedisson()}} {
		locks, minHold := leaseholdtest.New(t, opts...), leasehold.MinHold(time.Hour)
		for _, lock := range []leaseholdtest.Locker{
			locks.Mutex("job", minHold), locks.RWMutex("prices", minHold), locks.MultiMutex([]string{"a", "b"}, minHold),
		} {
			leaseholdtest.Busy(t, lock)()
			_, hold, err := lock.TryLock(t.Context(), 0, leasehold.AutoRenew)
			require.NoError(t, err)
			require.NoError(t, hold.Unlock())
			_, _, err = lock.TryLock(t.Context(), 0, leasehold.AutoRenew)
			require.ErrorIs(t, err, leasehold.ErrBusy, "the code under test keeps its own MinHold")
		}
	}
	exports := leaseholdtest.New(t).Semaphore("exports", 5, leasehold.MinHold(time.Hour))
	leaseholdtest.BusyPermits(t, exports, 1)
	leaseholdtest.BusyPermits(t, exports, 3)()
	free, err := exports.Available(t.Context())
	require.NoError(t, err)
	require.Equal(t, 4, free)
}

func TestTenMinutesPassInABubble(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mu := leaseholdtest.New(t).Mutex("report", leasehold.MinHold(10*time.Minute))
		require.NoError(t, mu.Do(t.Context(), 0, leasehold.AutoRenew, nothing))
		time.Sleep(10*time.Minute - time.Millisecond)
		require.ErrorIs(t, mu.Do(t.Context(), 0, leasehold.AutoRenew, nothing), leasehold.ErrBusy)
		time.Sleep(time.Millisecond)
		require.NoError(t, mu.Do(t.Context(), 0, leasehold.AutoRenew, nothing))
	})
}

func TestAnotherClientWaitsItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locks, began := leaseholdtest.New(t, leasehold.WithPrefix("shop:")), time.Now()
		time.AfterFunc(5*time.Second, leaseholdtest.Busy(t, locks.Mutex("job")))
		require.NoError(t, leaseholdtest.Another(t, locks).Mutex("job").Do(t.Context(), time.Hour, leasehold.AutoRenew, nothing))
		require.Equal(t, 5*time.Second, time.Since(began))
	})
}

func TestAnOutageCutsOffOneClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		locks := leaseholdtest.New(t, quiet)
		held, _, err := locks.Mutex("job").Lock(t.Context())
		require.NoError(t, err)

		end := leaseholdtest.Outage(t, locks)
		require.ErrorIs(t, locks.Mutex("other").Do(t.Context(), 0, leasehold.AutoRenew, nothing), leasehold.ErrUnavailable)
		require.NoError(t, leaseholdtest.Another(t, locks).Mutex("job").Do(t.Context(), time.Hour, leasehold.AutoRenew, nothing))
		require.ErrorIs(t, context.Cause(held), leasehold.ErrLost)

		end()
		require.NoError(t, locks.Mutex("job").Do(t.Context(), 0, leasehold.AutoRenew, nothing))
	})
}

// synctest panics if a goroutine is left behind.
func TestABubbleMayEndInTheMiddleOfEverything(t *testing.T) {
	for _, after := range []time.Duration{0, 10 * time.Millisecond, 1500 * time.Millisecond, 20 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			locks := leaseholdtest.New(t, quiet)
			leaseholdtest.Busy(t, locks.Mutex("job"))
			_, hold, err := locks.Mutex("other").Lock(t.Context())
			require.NoError(t, err)
			go func() { _ = locks.Mutex("job").Do(t.Context(), time.Hour, leasehold.AutoRenew, nothing) }()
			synctest.Wait()
			leaseholdtest.Outage(t, locks)
			go hold.Unlock()
			time.Sleep(after)
		})
	}
}

// A fatalRecorder keeps the message of Fatalf instead of failing the test.
type fatalRecorder struct {
	testing.TB
	message string
}

func (r *fatalRecorder) Fatalf(format string, args ...any) {
	r.message = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

func TestMisuseFailsTheTest(t *testing.T) {
	locks := leaseholdtest.New(t)
	leaseholdtest.Busy(t, locks.Mutex("taken"))
	for want, misuse := range map[string]func(testing.TB){
		"WithLease is 10ns":   func(tb testing.TB) { leaseholdtest.New(tb, leasehold.WithLease(10)) },
		"another owner":       func(tb testing.TB) { leaseholdtest.Busy(tb, locks.Mutex("taken")) },
		"3 permits":           func(tb testing.TB) { leaseholdtest.BusyPermits(tb, locks.Semaphore("small", 2), 3) },
		"must come from New":  func(tb testing.TB) { leaseholdtest.Outage(tb, nil) },
		`nobody holds "free"`: func(tb testing.TB) { leaseholdtest.Lose(tb, locks, "free") },
	} {
		recorder, done := &fatalRecorder{TB: t}, make(chan struct{})
		go func() {
			defer close(done)
			misuse(recorder)
		}()
		<-done
		require.Contains(t, recorder.message, want)
	}
}
