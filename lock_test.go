package leasehold_test

import (
	"context"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
	"github.com/leasehold/leasehold/leaseholdtest"
)

// These are the basics. internal/contract tests every promise on every topology.

func TestALockHasOneHolderAtATime(t *testing.T) {
	mu := leaseholdtest.New(t).Mutex("order:42")
	ctx, hold, err := mu.Lock(t.Context())
	require.NoError(t, err)
	_, _, err = mu.TryLock(t.Context(), 0, leasehold.AutoRenew)
	require.ErrorIs(t, err, leasehold.ErrBusy)

	require.NoError(t, mu.Unlock(hold))
	require.ErrorIs(t, ctx.Err(), context.Canceled)
	require.ErrorIs(t, mu.Unlock(hold), leasehold.ErrNotHeld)
	_, _, err = mu.TryLock(t.Context(), 0, leasehold.AutoRenew)
	require.NoError(t, err)
}

func TestAHoldsContextReentersItsLock(t *testing.T) {
	mu := leaseholdtest.New(t).Mutex("order:42")
	ctx, _, err := mu.Lock(t.Context())
	require.NoError(t, err)
	inner, hold, err := mu.TryLock(ctx, 0, leasehold.AutoRenew)
	require.NoError(t, err)
	require.Equal(t, 2, mu.HoldCount(inner))

	require.NoError(t, mu.Unlock(hold))
	_, _, err = mu.TryLock(t.Context(), 0, leasehold.AutoRenew)
	require.ErrorIs(t, err, leasehold.ErrBusy)
}

func TestAWaiterEntersWhenTheLeaseRunsOut(t *testing.T) {
	mu := leaseholdtest.New(t).Mutex("order:42")
	_, first, err := mu.TryLock(t.Context(), time.Minute, 300*time.Millisecond)
	require.NoError(t, err)
	_, _, err = mu.TryLock(t.Context(), time.Minute, leasehold.AutoRenew)
	require.NoError(t, err)
	require.ErrorIs(t, first.Err(), leasehold.ErrLost)
}

// The server is another process, so only the library's and go-redis's allocations count.
func TestAnUncontendedLockAndUnlockAllocateLittle(t *testing.T) {
	const limit = 58 // with the go-redis of go.mod, whose share is included
	if info, ok := debug.ReadBuildInfo(); ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("the race detector makes sync.Pool drop what it is given")
	}
	locks, err := leasehold.New(testredis.New(t).Client(), leasehold.WithTimeout(time.Minute))
	require.NoError(t, err)
	defer locks.Close()
	mu, ctx := locks.Mutex("order:42"), t.Context()
	cycle := func() {
		_, hold, err := mu.TryLock(ctx, 0, leasehold.AutoRenew)
		if err == nil {
			err = mu.Unlock(hold)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	// Requests carry the client's age in milliseconds, and Go boxes a number
	// under 256 without allocating. The count is steady only after that.
	for began := time.Now(); time.Since(began) < 300*time.Millisecond; {
		cycle()
	}
	require.LessOrEqual(t, int(testing.AllocsPerRun(1000, cycle)), limit)
}
