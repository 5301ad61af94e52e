package contract

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

const (
	// checkingIn is how many waiters of one Client check in by themselves.
	checkingIn = 256
	longLine   = checkingIn + 100
)

// lineUp starts n calls that take turns among the locks. Each is waiting before the next starts.
func lineUp(t *testing.T, n int, locks ...subject) []*attempt {
	waiters := make([]*attempt, n)
	for i := range waiters {
		waiters[i] = locks[i%len(locks)].start(t.Context(), leasehold.Forever, longLease)
		receive(t, waiters[i].waits)
	}
	return waiters
}

// awaitRest waits until the records of the waiters at the back have lapsed.
func (e *env) awaitRest(clients int) {
	e.t.Helper()
	const otherKeys = 10
	eventually(e.t, "those at the back rest", func() bool { return len(e.storedKeys()) < clients*checkingIn+otherKeys })
}

func TestLongLinesKeepTheirOrder(t *testing.T) {
	contract(t, []lockKind{asMutex, asWriter}, []topology{onRedis}, func(t *testing.T, s scene) {
		c, opts := s.client(withPatience), []leasehold.LockOption{leasehold.Label("in line")}
		a, b := s.lock(c, opts...), s.lock(s.client(withPatience), append(opts, leasehold.Fenced())...)
		_, h := a.hold(longLease)
		waiters := lineUp(t, 2*longLine, a, b)
		s.awaitRest(2)

		info, err := c.Inspect(t.Context(), lockName)
		require.NoError(t, err)
		require.Len(t, info.Waiters, len(waiters))
		assert.Equal(t, info.Waiters[0].PID, info.Waiters[len(waiters)-1].PID)

		for i, next := range waiters {
			require.NoError(t, h.Unlock())
			h = next.granted().hold // Had another gone first, it would still hold the lock.
			assert.Equal(t, i%2 == 1, h.Token() > 0)
		}
		info, err = c.Inspect(t.Context(), lockName)
		require.NoError(t, err)
		assert.Equal(t, "in line", info.Holders[0].Label)
		require.NoError(t, h.Unlock())
		eventually(t, "only the token counter is left", func() bool { return slices.Equal(s.storedKeys(), []string{a.keys[0] + ":token"}) })
	})
}

func TestADeadClientsLongLineCostsOnePlace(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onRedis}, func(t *testing.T, s scene) {
		c, link := s.linked(withPatience)
		living := s.rival()
		_, h := living.hold(longLease)
		lineUp(t, longLine, s.lock(c))
		next := living.queue()
		s.awaitRest(1)

		link.Silence(faultlink.Both)
		defer link.Resume()
		died := time.Now()
		living.release(h)
		assert.Less(t, next.granted().ended.Sub(died), placeLease+2*leeway)
	})
}

// A release can get lost. Its place must not live on because the rest of its Client's do.
func TestALineVouchesForNobodyWhoHasLeftIt(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onRedis}, func(t *testing.T, s scene) {
		l := s.lock(s.client(withPatience))
		_, h := l.hold(longLease)
		waiters := lineUp(t, longLine, l)
		queue := l.keys[0] + ":queue"
		for i, place := range s.rdb.ZRangeWithScores(t.Context(), queue, 0, -1).Val() {
			if i%10 == 0 {
				ghost := strings.Replace(place.Member.(string), ":", ":99999", 1)
				require.NoError(t, s.rdb.ZAdd(t.Context(), queue, redis.Z{Score: place.Score + 1, Member: ghost}).Err())
			}
		}
		s.awaitRest(1)
		for _, next := range waiters {
			require.NoError(t, h.Unlock())
			h = next.granted().hold
		}
		require.NoError(t, h.Unlock())
		s.drains()
	})
}

func TestAllTheReadersOfALongLineEnter(t *testing.T) {
	contract(t, []lockKind{asReader}, []topology{onRedis, onCluster}, func(t *testing.T, s scene) {
		_, h := s.rival().hold(longLease)
		readers := lineUp(t, longLine, s.lock(s.client(withPatience)))
		s.awaitRest(1)
		require.NoError(t, h.Unlock())
		for _, r := range readers {
			r.granted()
		}
		for _, r := range readers {
			r.release()
		}
		s.drains()
	})
}

func TestALongLineWithoutAQueueGetsThrough(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onRedisson}, func(t *testing.T, s scene) {
		c := s.client(withPatience)
		_, h := s.lock(c).hold(longLease)
		waits, done := make(chan struct{}, longLine), make(chan error, longLine)
		for range longLine {
			go func() {
				ctx := context.WithValue(t.Context(), waitsKey{}, waits)
				done <- c.Mutex(lockName).Do(ctx, leasehold.Forever, longLease, func(context.Context) error { return nil })
			}()
			receive(t, waits)
		}
		require.NoError(t, h.Unlock())
		for range longLine {
			require.NoError(t, receive(t, done))
		}
	})
}

func TestALineThatHasLostItsPlacesIsVouchedForWhileItQueuesAgain(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onRedis}, func(t *testing.T, s scene) {
		c, link := s.linked(withPatience)
		l := s.lock(c)
		s.rival().hold(longLease)
		lineUp(t, 4*checkingIn, l)
		link.SetLatency(300 * time.Millisecond)
		queue := l.keys[0] + ":queue"
		line := func() []string { return s.rdb.Keys(t.Context(), l.keys[0]+":*:line").Val() }
		eventually(t, "the line is vouched for", func() bool { return len(line()) == 1 })
		require.NoError(t, s.rdb.Del(t.Context(), queue, line()[0]).Err())
		eventually(t, "someone queues again", func() bool { return s.rdb.Exists(t.Context(), queue).Val() == 1 })
		assert.Len(t, line(), 1)
	})
}

func TestARestingWaiterReportsAnOutage(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onRedis}, func(t *testing.T, s scene) {
		c, link := s.linked()
		l := s.lock(c)
		s.rival().hold(longLease)
		lineUp(t, longLine, l)
		last := l.start(t.Context(), 6*time.Second, longLease)
		receive(t, last.waits)
		link.Silence(faultlink.Both)
		last.failed(leasehold.ErrUnavailable)
	})
}

func TestDeadWaitersDoNotMakeTheNextLateForAnExpiry(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onRedis}, func(t *testing.T, s scene) {
		l := s.lock(s.client())
		l.hold(2 * time.Second)
		queue := l.keys[0] + ":queue"
		next := l.queue()
		for i := range 60 {
			require.NoError(t, s.rdb.ZAdd(t.Context(), queue, redis.Z{Score: 1, Member: fmt.Sprint("dead:", i, " 1 mutex:1")}).Err())
		}
		// A waiter that thinks itself far back looks late.
		eventually(t, "the dead are dropped", func() bool { return s.rdb.ZCard(t.Context(), queue).Val() <= 1 })
		assert.Equal(t, int64(1), s.rdb.ZCard(t.Context(), queue).Val(), "they were dropped only with the lease")
		next.granted()
	})
}

func TestALongLineKeepsItsPlacesOnAFullServer(t *testing.T) {
	t.Parallel()
	e, _ := privateEnv(t)
	l := scene{e, asMutex}.lock(scene{e, asMutex}.client(withPatience))
	_, h := l.hold(longLease)
	waiters := lineUp(t, longLine, l)
	e.command("config", "set", "maxmemory", 1)
	time.Sleep(placeLease + time.Second)
	assert.Equal(t, int64(longLine), e.rdb.ZCard(t.Context(), l.keys[0]+":queue").Val())
	e.command("config", "set", "maxmemory", 0)
	require.NoError(t, h.Unlock())
	waiters[0].granted()
}
