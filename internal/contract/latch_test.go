package contract

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// A testLatch is a Latch whose methods fail the test unless they do as they say.
type testLatch struct {
	*leasehold.Latch
	t *testing.T
	e *env
}

func (e *env) latch(c *leasehold.Client) testLatch { return testLatch{c.Latch(lockName), e.t, e} }

func (l testLatch) sets(count int, ttl time.Duration, want bool) {
	l.t.Helper()
	set, err := l.TrySet(l.t.Context(), count, ttl)
	require.NoError(l.t, err)
	require.Equal(l.t, want, set)
}

func (l testLatch) countDown() {
	l.t.Helper()
	require.NoError(l.t, l.CountDown(l.t.Context()))
}

func (l testLatch) reads(want int) {
	l.t.Helper()
	count, err := l.Count(l.t.Context())
	require.NoError(l.t, err)
	require.Equal(l.t, want, count)
}

// waiting starts a Wait, and returns once it, or another, listens for the opening.
func (l testLatch) waiting(ctx context.Context) <-chan error {
	l.t.Helper()
	result := make(chan error, 1)
	go func() { result <- l.Wait(ctx) }()
	l.e.awaitListener()
	return result
}

func TestALatchOpensAtZero(t *testing.T) {
	onEach(t, queuedTopologies, func(t *testing.T, e *env) {
		a, b := e.latch(e.client()), e.latch(e.client())
		scene{e, asMutex}.rival().hold(longLease) // a lock of the same name is another thing
		a.sets(2, time.Minute, true)
		b.sets(9, time.Hour, false)
		b.reads(2)
		assert.InDelta(t, time.Minute, e.rdb.PTTL(t.Context(), a.Key()).Val(), float64(patience))

		first, second := a.waiting(t.Context()), b.waiting(t.Context())
		b.countDown()
		a.reads(1)
		assert.Empty(t, first)
		assert.Empty(t, second)
		a.countDown()
		require.NoError(t, receive(t, first))
		require.NoError(t, receive(t, second))

		a.countDown()
		b.reads(0)
		require.NoError(t, b.Wait(t.Context()))
		b.sets(3, time.Minute, true)
		a.reads(3)
	})
}

func TestOpeningALatchWakesItsWaiters(t *testing.T) {
	onEach(t, queuedTopologies, func(t *testing.T, e *env) {
		a, b := e.latch(e.client()), e.latch(e.client())
		atBest(t, 200*time.Millisecond, func() time.Duration {
			a.sets(1, time.Minute, true)
			result := b.waiting(t.Context())
			time.Sleep(200 * time.Millisecond)
			opened := time.Now()
			a.countDown()
			require.NoError(t, receive(t, result))
			return time.Since(opened)
		})
	})
}

func TestALatchThatIsNotSetHasNotOpened(t *testing.T) {
	onEach(t, queuedTopologies, func(t *testing.T, e *env) {
		l := e.latch(e.client())
		notSet := func() {
			_, err := l.Count(t.Context())
			for _, err := range []error{err, l.CountDown(t.Context()), l.Wait(t.Context())} {
				requireOnly(t, err, leasehold.ErrNotSet)
				assert.ErrorContains(t, err, lockName)
			}
		}
		notSet()
		assert.Empty(t, e.storedKeys())

		l.sets(1, shortLease, true)
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		requireOnly(t, l.Wait(ctx), leasehold.ErrNotSet)
		notSet()
	})
}

// whileAway returns the result of a Wait that is cut off from Redis during meanwhile.
func (l testLatch) whileAway(meanwhile func()) error {
	c, link := l.e.linked()
	result := l.e.latch(c).waiting(l.t.Context())
	sever(link)
	meanwhile()
	link.Resume()
	return receive(l.t, result)
}

func TestAWaiterLearnsThatItsLatchOpenedThoughItIsSetAgain(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		l := e.latch(e.client())
		l.sets(1, time.Minute, true)
		require.NoError(t, l.whileAway(func() {
			l.countDown()
			l.sets(1, time.Minute, true)
		}))
	})
}

func TestAWaiterLearnsThatItsLatchExpiredThoughAnotherOpened(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		l := e.latch(e.client())
		l.sets(1, time.Minute, true)
		requireOnly(t, l.whileAway(func() {
			e.command("pexpire", l.Key(), 0)
			l.sets(1, shortLease, true)
			l.countDown()
			assert.Greater(t, e.rdb.PTTL(t.Context(), l.Key()).Val(), shortLease, "an open latch lingers")
		}), leasehold.ErrNotSet)
	})
}

func TestALatchChangesOnceThoughItsRequestIsResent(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c, link := e.linked()
		l := e.latch(c)
		for _, drop := range drops {
			set, down := drop(link, sends("latchset")), drop(link, sends("latchdown"))
			l.sets(2, time.Minute, true)
			l.countDown()
			receive(t, set.Fired())
			receive(t, down.Fired())
			l.reads(1)
			l.countDown()
		}
	})
}

func TestALatchsWaitEndsWithItsContextOrClient(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c := e.client()
		l := e.latch(c)
		l.sets(1, time.Minute, true)
		ctx, cancel := context.WithCancel(t.Context())
		cancelled, closed := l.waiting(ctx), l.waiting(t.Context())
		cancel()
		requireOnly(t, receive(t, cancelled), context.Canceled)
		require.NoError(t, c.Close())
		requireOnly(t, receive(t, closed), leasehold.ErrClosed)
		requireOnly(t, l.CountDown(t.Context()), leasehold.ErrClosed)
	})
}

func TestABadLatchChangesNothing(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		c := e.client()
		refuses := func(l *leasehold.Latch, count int, ttl time.Duration) {
			set, err := l.TrySet(t.Context(), count, ttl)
			requireOnly(t, err, leasehold.ErrInvalid)
			assert.False(t, set)
		}
		l := c.Latch(lockName)
		refuses(l, 0, time.Minute)
		refuses(l, -1, time.Minute)
		refuses(l, 1, 0)
		refuses(l, 1, -time.Second)
		refuses(l, 1, 60)
		assert.Empty(t, e.storedKeys())

		e.command("hset", l.Key(), "colour", "red")
		for _, l := range []*leasehold.Latch{l, c.Latch("")} {
			refuses(l, 1, time.Minute)
			requireOnly(t, l.CountDown(t.Context()), leasehold.ErrInvalid)
			requireOnly(t, l.Wait(t.Context()), leasehold.ErrInvalid)
		}
		assert.Equal(t, map[string]string{"colour": "red"}, e.rdb.HGetAll(t.Context(), l.Key()).Val())
		assert.Len(t, e.storedKeys(), 1)
	})
}
