package gocronlock_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-co-op/gocron/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/election"
	"github.com/leasehold/leasehold/gocronlock"
	"github.com/leasehold/leasehold/leaseholdtest"
)

const tick, skew, lease = 40 * time.Millisecond, 5 * time.Millisecond, time.Second

// A starter starts a scheduler, as another process would, and returns what stops it.
type starter func(job func()) (stop func())

// withEach runs a test with Lockers and with Electors, on a fake clock.
func withEach(t *testing.T, test func(*testing.T, starter)) {
	for _, mode := range []string{"locker", "elector"} {
		t.Run(mode, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				first := leaseholdtest.New(t)
				test(t, func(job func()) func() { return start(t, mode, leaseholdtest.Another(t, first), job) })
			})
		})
	}
}

func start(t *testing.T, mode string, c *leasehold.Client, job func()) (stop func()) {
	locker, err := gocronlock.NewLocker(c, tick/2)
	require.NoError(t, err)
	share, resign := gocron.WithDistributedLocker(locker), func() error { return nil }
	if mode == "elector" {
		elector, err := gocronlock.NewElector(election.New(c, "cron", lease), "host", tick/2)
		require.NoError(t, err)
		share, resign = gocron.WithDistributedElector(elector), elector.Close
	}
	s, err := gocron.NewScheduler(share, gocron.WithStopTimeout(time.Hour))
	require.NoError(t, err)
	_, err = s.NewJob(gocron.DurationJob(tick), gocron.NewTask(job), gocron.WithName("report"))
	require.NoError(t, err)
	s.Start()
	stop = sync.OnceFunc(func() {
		assert.NoError(t, s.Shutdown())
		assert.NoError(t, resign())
	})
	t.Cleanup(stop)
	time.Sleep(skew) // The next scheduler's timers are this much later.
	return stop
}

func TestEachTickRunsOnce(t *testing.T) {
	withEach(t, func(t *testing.T, start starter) {
		var runs [10]atomic.Int32
		began := time.Now()
		job := func() { runs[time.Since(began)/tick].Add(1) }
		stop := start(job)
		start(job)
		start(job)
		// The first stops after its fifth tick, and before the others' fifth.
		time.Sleep(5*tick + skew/2 - time.Since(began))
		stop()
		time.Sleep(4*tick + tick/2)
		for i := 1; i < len(runs); i++ {
			assert.Equal(t, int32(1), runs[i].Load(), "tick %d", i)
		}
	})
}

func TestDrainingJobOverlapsNothing(t *testing.T) {
	withEach(t, func(t *testing.T, start starter) {
		var began, draining atomic.Bool
		var overlaps, later atomic.Int32
		stop := start(func() {
			if !began.Swap(true) {
				draining.Store(true)
				time.Sleep(40 * time.Second) // This outlasts the lease.
				draining.Store(false)
			}
		})
		start(func() {
			if draining.Load() {
				overlaps.Add(1)
			} else {
				later.Add(1)
			}
		})
		time.Sleep(tick)
		require.True(t, draining.Load())
		stop()
		time.Sleep(3 * tick)
		assert.Zero(t, overlaps.Load())
		assert.Positive(t, later.Load())
	})
}

func TestBadArguments(t *testing.T) {
	c := leaseholdtest.New(t)
	_, err := gocronlock.NewLocker(nil, tick)
	require.ErrorIs(t, err, leasehold.ErrInvalid)
	_, err = gocronlock.NewLocker(c, 0)
	require.ErrorIs(t, err, leasehold.ErrInvalid)
	_, err = gocronlock.NewElector(nil, "host", tick)
	require.ErrorIs(t, err, leasehold.ErrInvalid)
	_, err = gocronlock.NewElector(election.New(c, "cron", lease), "host", 0)
	require.ErrorIs(t, err, leasehold.ErrInvalid)
}
