package leaseholdtest_test

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"
	"testing"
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
