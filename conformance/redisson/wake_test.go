package redisson

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// A freeing is one way for a clash to end.
type freeing struct {
	clash
	forced bool
}

func (f freeing) String() string {
	if f.forced {
		return f.clash.String() + "_forced"
	}
	return f.clash.String()
}

func (f freeing) free(holder owner) {
	if f.forced {
		holder.forceUnlock()
	} else {
		holder.unlock()
	}
}

func freeings(by side) (all []freeing) {
	for _, c := range clashes {
		if c.side == by {
			all = append(all, freeing{c, false}, freeing{c, true})
		}
	}
	return all
}

// Java's waiter does not poll, and both its wait and the lease are long.
func TestRedissonJavaIsWoken(t *testing.T) {
	eachOf(t, freeings(golang), func(t *testing.T, s *stage, f freeing) {
		for _, n := range []string{name(), "{" + name() + "}tagged"} {
			holder, waiter := s.holder(golang, f.held, long, n), s.jvm.owner(t, f.wanted, n)
			got := waiter.start(long, long)
			waiter.awaitParked()
			if n[0] != '{' {
				plain, sharded := s.channels(n)
				require.Equal(t, 1, plain+sharded)
				require.Equal(t, s.version == newest && s.hasShards(), sharded == 1, "whether Java's channel is sharded")
			}
			f.free(holder)
			require.True(t, got())
			waiter.unlock()
		}
	})
}

func TestRedissonGoIsWoken(t *testing.T) {
	eachOf(t, freeings(java), func(t *testing.T, s *stage, f freeing) {
		for _, tail := range []string{"", "{tagged}"} {
			await(t, "a wake-up that polling cannot explain", func() bool {
				n := name() + tail
				holder := s.holder(java, f.held, long, n)
				return s.woken(func() { f.free(holder) }, s.goOwner(f.wanted, n))
			})
		}
	})
}

func TestRedissonGoMultiMutexIsWoken(t *testing.T) {
	everywhere(t, func(t *testing.T, s *stage) {
		await(t, "a wake-up that polling cannot explain", func() bool {
			n := name()
			return s.woken(s.holder(java, mutex, long, n).unlock, s.goOwner(multi, "a"+n, n))
		})
	})
}

// woken has Go waiters get a lock that free frees, and reports whether a message
// must have woken them. A listening waiter also looks by itself, but never within
// 800 ms of its last look; one that cannot listen is never quiet for 150 ms. A
// busy machine can only make the answer false, so callers try again.
func (s *stage) woken(free func(), waiters ...*goOwner) bool {
	s.t.Helper()
	before, _ := s.tap.asked()
	var results []func() bool
	for _, w := range waiters {
		results = append(results, w.start(patience, long))
	}
	var looked time.Time
	await(s.t, "the waiters to fall quiet", func() bool {
		var attempts int
		attempts, looked = s.tap.asked()
		// The second attempt follows the subscription.
		return attempts >= before+2 && time.Since(looked) > 150*time.Millisecond
	})
	free()
	for _, got := range results {
		require.True(s.t, got())
	}
	entered := time.Now()
	for _, w := range waiters {
		w.unlock()
	}
	return entered.Sub(looked) < 600*time.Millisecond
}

func TestRedissonWriterWakesEveryReader(t *testing.T) {
	const readers = 5
	eachOf(t, []side{java, golang}, func(t *testing.T, s *stage, d side) {
		if d == java {
			await(t, "a wake-up that polling cannot explain", func() bool {
				n := name()
				var waiters []*goOwner
				for range readers {
					waiters = append(waiters, s.goOwner(read, n))
				}
				return s.woken(s.holder(java, write, long, n).unlock, waiters...)
			})
			return
		}
		n := name()
		writer := s.holder(golang, write, long, n)
		var results []func() bool
		for range readers {
			waiter := s.jvm.owner(t, read, n)
			results = append(results, waiter.start(long, long))
			waiter.awaitParked()
		}
		writer.unlock()
		for _, got := range results {
			require.True(t, got())
		}
	})
}

func TestRedissonSubscriptionsEndWithTheWait(t *testing.T) {
	const names, waitersEach = 60, 3
	everywhere(t, func(t *testing.T, s *stage) {
		stem := name()
		subscribed := func(want int) {
			t.Helper()
			await(t, fmt.Sprint(want, " subscriptions"), func() bool {
				plain, sharded := s.channels(stem)
				return plain == want && (sharded == want || !s.hasShards())
			})
		}
		holder := s.jvm.owner(t, mutex)
		on := func(i int) *javaOwner {
			o := *holder
			o.names = []string{fmt.Sprint(stem, i)}
			return &o
		}
		s.holder(golang, mutex, long, stem+"held")
		for i := range names {
			require.True(t, try(on(i), long))
			require.False(t, try(s.goOwner(mutex, on(i).names...), long))
		}
		_, peak := s.tap.listening()
		require.Zero(t, peak, "neither holding nor trying subscribes")

		// The waiters of even names get their lock, and the others give up.
		ctx, giveUp := context.WithCancel(t.Context())
		var waiting sync.WaitGroup
		defer waiting.Wait()
		defer giveUp()
		for i := range names * waitersEach {
			waiting.Go(func() {
				err := s.client.Mutex(fmt.Sprint(stem, i%names)).Do(ctx, leasehold.Forever, long, func(context.Context) error { return nil })
				if i%2 == 1 {
					assert.ErrorIs(t, err, context.Canceled)
				} else if ctx.Err() == nil {
					assert.NoError(t, err)
				}
			})
		}
		subscribed(names)
		open, _ := s.tap.listening()
		require.Equal(t, len(s.nodes), open, "one connection a node")
		for i := 0; i < names; i += 2 {
			on(i).unlock()
		}
		subscribed(names / 2)
		giveUp()
		waiting.Wait()
		subscribed(0)

		require.False(t, s.goOwner(mutex, on(1).names...).start(300*time.Millisecond, long)())
		subscribed(0)
		await(t, "the connections to close", func() bool {
			open, peak = s.tap.listening()
			return open == 0
		})
		// On a cluster, a waiter whose node is not yet known listens on one more.
		require.LessOrEqual(t, peak, len(s.nodes)+1)
	})
}
