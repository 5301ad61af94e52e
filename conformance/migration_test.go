package conformance

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/testredis"
)

// migrating is a cluster in which the slot of oneSlot moves.
type migrating struct {
	*rig.Sharded
	t *testing.T
}

func newMigrating(t *testing.T) migrating { return migrating{rig.NewSharded(t), t} }

func (d migrating) client(opts ...leasehold.Option) *leasehold.Client {
	return warm(d.t, d.Access(), append(opts, inOneSlot)...)
}

func (d migrating) begin() *testredis.Migration {
	m, err := d.BeginMigration(oneSlot, nil)
	require.NoError(d.t, err)
	return m
}

func (d migrating) finish(m *testredis.Migration) {
	require.NoError(d.t, m.Finish())
	d.AwaitOwner(m.Slot, m.To)
}

func TestFreeNamesInAMigratingSlotAreGranted(t *testing.T) {
	t.Parallel()
	const lease = 3 * time.Second
	d := newMigrating(t)
	a, b := d.client(leasehold.WithLease(lease)), d.client()
	m := d.begin()

	for _, k := range kinds {
		_, h, err := k.hold(t.Context(), a, k.name, 0)
		require.NoError(t, err, k.name)
		assert.ErrorIs(t, try(t, k.rival, b, k.name), leasehold.ErrBusy, k.name)
		assert.NoError(t, h.Unlock(), k.name)
	}
	awaitLatch(t, a, b, "free latch")()
	during, after := contendInQueue(t, "", a, b), contendInQueue(t, "later ", a, b)
	awaitRenewal(t, lease, during)
	handOff(t, during)

	d.finish(m)
	awaitRenewal(t, lease, after)
	handOff(t, after)
}

// Each subset of a lock's keys is moved in turn, on a name of its own.
func TestAHalfMigratedLockIsNeverOverGranted(t *testing.T) {
	t.Parallel()
	d := newMigrating(t)
	a, b := d.client(leasehold.WithLease(time.Hour)), d.client(leasehold.WithTimeout(time.Second))
	type torn struct {
		kind
		name  string
		hold  *leasehold.Hold
		moved []string
	}
	var locks []torn
	_, owner, err := d.Locate(oneSlot)
	require.NoError(t, err)
	for _, k := range kinds {
		for subset, subsets := 0, 1; subset < subsets; subset++ {
			l := torn{kind: k, name: fmt.Sprint(k.name, subset)}
			l.hold = take(t, k.hold, a, l.name)
			keys := rig.Admin(owner).Keys(t.Context(), a.Mutex(l.name).Key()+"*").Val()
			require.NotEmpty(t, keys)
			slices.Sort(keys)
			for i, key := range keys {
				if subset&(1<<i) != 0 {
					l.moved = append(l.moved, key)
				}
			}
			locks, subsets = append(locks, l), 1<<len(keys)
		}
	}
	m := d.begin()
	for _, l := range locks {
		if len(l.moved) > 0 {
			require.NoError(t, m.Move(l.moved...))
		}
	}

	each(locks, func(l torn) {
		// One more reader or permit fits. Its coming and going must not make room for the rival.
		if small := map[string]locker{"reader": reader, "permits": onePermit}[l.kind.name]; small != nil {
			if _, h, err := small(t.Context(), b, l.name, 0); err == nil {
				_ = h.Unlock() // If this fails, it completes in the background.
			}
		}
		_, _, err := l.rival(t.Context(), b, l.name, 500*time.Millisecond)
		assert.Error(t, err, "%s with %q moved", l.name, l.moved)
		assert.NotErrorIs(t, err, leasehold.ErrInvalid, "%s with %q moved", l.name, l.moved)
	})
	d.finish(m)
	rival := d.client()
	each(locks, func(l torn) {
		assert.ErrorIs(t, try(t, l.rival, rival, l.name), leasehold.ErrBusy, "%s with %q moved", l.name, l.moved)
		assert.NoError(t, l.hold.Unlock(), "%s with %q moved", l.name, l.moved)
	})
	for _, l := range locks {
		assert.NoError(t, take(t, l.rival, rival, l.name).Unlock())
	}
}

func onePermit(ctx context.Context, c *leasehold.Client, name string, wait time.Duration) (context.Context, *leasehold.Hold, error) {
	return c.Semaphore(name, 3).TryAcquire(ctx, 1, wait, leasehold.AutoRenew)
}

// Keys move one at a time, in any order. Redis refuses to move a key that the other
// node has too, so a migration that finishes shows that none was made on both.
func TestContendedLocksStayExclusiveWhileKeysMoveOneByOne(t *testing.T) {
	t.Parallel()
	d, random := newMigrating(t), rand.New(rand.NewPCG(1, 2))
	clients := []*leasehold.Client{d.client(), d.client()}
	ctx, stop := context.WithCancel(t.Context())
	var workers sync.WaitGroup
	defer workers.Wait()
	defer stop()

	grants := make([]atomic.Int64, len(kinds))
	for i, k := range kinds {
		var used atomic.Int64
		for n := range 4 {
			lock, weight := k.hold, int64(k.held)
			if n >= 2 {
				lock, weight = k.rival, int64(k.asked)
			}
			workers.Go(func() {
				for {
					held, h, err := lock(ctx, clients[n%2], k.name, leasehold.Forever)
					if ctx.Err() != nil || !assert.NoError(t, err, k.name) {
						return
					}
					assert.LessOrEqual(t, used.Add(weight), int64(whole), k.name)
					time.Sleep(20 * time.Millisecond)
					assert.NotErrorIs(t, context.Cause(held), leasehold.ErrLost, k.name)
					used.Add(-weight)
					grants[i].Add(1)
					assert.NotErrorIs(t, h.Unlock(), leasehold.ErrLost, k.name)
				}
			})
		}
	}
	awaitProgress := func() {
		for i, k := range kinds {
			before := grants[i].Load()
			rig.Await(t, "grants of "+k.name, func() error { return rig.Want(grants[i].Load() >= before+3, "too few") })
		}
	}

	for range 6 {
		awaitProgress()
		m := d.begin()
		for keys := []string{""}; len(keys) > 0; time.Sleep(5 * time.Millisecond) {
			var err error
			keys, err = m.Remaining()
			require.NoError(t, err)
			if len(keys) > 0 {
				key := keys[random.IntN(len(keys))]
				require.NoError(t, m.Move(key), key)
			}
		}
		awaitProgress()
		d.finish(m)
	}
}

func TestAnUnlockDuringALongMigrationCompletes(t *testing.T) {
	t.Parallel()
	d := newMigrating(t)
	contests := contendInQueue(t, "", d.client(leasehold.WithLease(time.Hour), defaultTimeout), d.client())
	m := d.begin()
	each(contests, func(c contest) { assert.ErrorIs(t, c.hold.Unlock(), leasehold.ErrUnavailable) })
	time.Sleep(3 * time.Second)
	d.finish(m)
	for _, c := range contests {
		c.waiter.entered(t)
	}
}

// A release reserves the lock for the next waiter, and that one may need a token.
func TestAHandOffMakesNoSecondTokenCounter(t *testing.T) {
	t.Parallel()
	d := newMigrating(t)
	a := d.client(defaultTimeout)
	contests := contend(t, []kind{{hold: fenced, rival: fenced}}, "a", a, d.client())
	awaitQueue(t, a, "a", 1)
	m := d.begin()
	stem := a.Mutex("a").Key()
	require.NoError(t, m.Move(without(rig.Admin(m.From).Keys(t.Context(), stem+"*").Val(), stem+":token")...))
	assert.ErrorIs(t, contests[0].hold.Unlock(), leasehold.ErrUnavailable)
	d.finish(m)
	assert.Greater(t, contests[0].waiter.entered(t).Token(), contests[0].hold.Token())
}
