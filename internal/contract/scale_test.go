package contract

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

// These tests are not parallel: they count the process's goroutines and memory,
// and their load would upset the others' leases.

// few is more goroutines or connections than a Client needs, under any load.
const few = 16

// runsFewGoroutines counts the library's goroutines beyond its callers' own. Each
// timer that is firing is one for a moment, so it counts until none is.
func runsFewGoroutines(t *testing.T, callers int) {
	t.Helper()
	eventually(t, "the library runs few goroutines", func() bool { return len(libraryGoroutines()) < callers+few })
}

// inParallel calls f for each of 0 to n-1 from so many goroutines, until the test has failed.
func inParallel(t *testing.T, goroutines, n int, f func(i int) error) {
	t.Helper()
	var wg sync.WaitGroup
	for first := range goroutines {
		wg.Go(func() {
			for i := first; i < n && !t.Failed(); i += goroutines {
				assert.NoError(t, f(i), "number %d", i)
			}
		})
	}
	wg.Wait()
	if t.Failed() {
		t.FailNow()
	}
}

func TestThousandsOfRoundsLeaveNothing(t *testing.T) {
	e, _ := privateEnv(t)
	c, link := e.linked()
	inParallel(t, 32, 5000, func(i int) error {
		random := rand.New(rand.NewPCG(7, uint64(i)))
		kind := allKinds[random.IntN(len(allKinds))]
		l, _ := kind.of(c, fmt.Sprint(scene{e, kind}.exclusive().kind, random.IntN(4)))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		if random.IntN(3) == 0 {
			defer time.AfterFunc(time.Duration(random.IntN(2000))*time.Microsecond, cancel).Stop()
		}
		var nest func(ctx context.Context, depth int) error
		nest = func(ctx context.Context, depth int) error {
			ctx, h, err := l.TryLock(ctx, patience, leasehold.AutoRenew)
			if err != nil {
				if ctx.Err() != nil {
					return nil
				}
				return err
			}
			if depth > 0 && kind != asPermit {
				err = nest(ctx, depth-1)
			}
			return errors.Join(err, l.Unlock(h))
		}
		return nest(ctx, random.IntN(3))
	})
	e.drains()
	assert.Empty(t, e.logs.String())

	eventually(t, "the Client falls silent", func() bool {
		before := link.Stats().Requests
		time.Sleep(1100 * time.Millisecond) // longer than between two checks, check-ins or pings
		return link.Stats().Requests == before
	})
	runsFewGoroutines(t, 0)
	require.NoError(t, c.Close())
	assert.Empty(t, leakedGoroutines())
}

func TestOneOverwrittenKeyAmongTenThousandHoldsIsTheOnlyLoss(t *testing.T) {
	const n, victim = 10_000, 4321
	const lease = 6 * time.Second
	e, _ := privateEnv(t)
	c, link := e.linked(leasehold.WithLease(lease))
	holds := make([]*leasehold.Hold, n)
	inParallel(t, 64, n, func(i int) (err error) {
		_, holds[i], err = c.Mutex(strconv.Itoa(i)).Lock(t.Context())
		return err
	})
	held := time.Now()
	e.command("set", c.Mutex(strconv.Itoa(victim)).Key(), "cached")
	eventually(t, "the loss is noticed", func() bool { return holds[victim].Err() != nil })
	assert.Less(t, time.Since(held), lease/3+leeway)

	for i, h := range holds {
		if i != victim {
			eventually(t, "each other hold is renewed", func() bool { return h.Until().After(held.Add(lease)) })
		}
	}
	assert.Less(t, link.Stats().Open, int64(few))
	runsFewGoroutines(t, 0)
	requireOnly(t, holds[victim].Unlock(), leasehold.ErrLost)
	holds = slices.Delete(holds, victim, victim+1)
	inParallel(t, 64, len(holds), func(i int) error { return holds[i].Unlock() })
	assert.Len(t, e.storedKeys(), 1)
}

func TestTwoThousandWaitersShareAPoolOfTen(t *testing.T) {
	const names, n = 200, 2000
	const lease = 2 * time.Second
	e, _ := privateEnv(t)
	s, link := scene{e, asMutex}, faultlink.New(t, e.addrs[0])
	c := e.clientWith(redis.UniversalOptions{Addrs: []string{link.Addr()}, PoolSize: 10}, leasehold.WithLease(lease), signalWaits)
	holds := make([]*leasehold.Hold, names)
	for i := range holds {
		_, holds[i] = s.named(c, strconv.Itoa(i)).hold(leasehold.AutoRenew)
	}
	waiters := make([]*attempt, n)
	for i := range waiters {
		waiters[i] = s.named(c, strconv.Itoa(i%names)).start(t.Context(), leasehold.Forever, longLease)
	}
	for _, w := range waiters {
		receive(t, w.waits)
	}
	e.awaitListener()
	time.Sleep(200 * time.Millisecond) // for the check-ins that the subscription prompts

	// Waiting costs a check-in a second each, in a few batches, and no goroutine.
	began, before, checkIns := time.Now(), link.Stats(), countOps(link, "take")
	time.Sleep(lease)
	seconds := time.Since(began).Seconds()
	assert.Less(t, float64(checkIns.Load())/seconds, 3.0*n)
	assert.Less(t, float64(link.Stats().RoundTrips-before.RoundTrips)/seconds, n/4.0)
	assert.Less(t, link.Stats().Open, int64(few))
	runsFewGoroutines(t, n)

	inParallel(t, n+names, n+names, func(i int) error {
		if i >= n {
			return holds[i-n].Unlock()
		}
		<-waiters[i].done
		return errors.Join(waiters[i].err, waiters[i].hold.Unlock())
	})
	e.drains()
}

func TestAHundredThousandNamesLeaveNothingForGood(t *testing.T) {
	const n = 100_000
	e, _ := privateEnv(t)
	// With go-redis's buffers, eight connections alone would outweigh the limit below.
	o := redis.UniversalOptions{Addrs: e.addrs, ReadBufferSize: 4096, WriteBufferSize: 4096}
	for _, name := range []string{"PipelineReadBufferSize", "PipelineWriteBufferSize"} { // Older releases lack them.
		if field := reflect.ValueOf(&o).Elem().FieldByName(name); field.IsValid() {
			field.SetInt(4096)
		}
	}
	c := e.clientWith(o, leasehold.WithTimeout(5*time.Second))
	first := scene{e, asMutex}.lock(c, leasehold.Fenced())
	token := first.token()
	heap := func() int64 {
		runtime.GC()
		runtime.GC() // empties the pools
		var m runtime.MemStats
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}
	before := heap()
	inParallel(t, 256, n, func(i int) error {
		return c.Mutex(strconv.Itoa(i), leasehold.Fenced()).Do(t.Context(), 0, leasehold.AutoRenew, func(context.Context) error { return nil })
	})
	// Timers hold more until they fire, at the timeout.
	eventually(t, "under 20 bytes a name are kept", func() bool { return heap()-before < 20*n })

	keyspace := regexp.MustCompile(`keys=(\d+),expires=(\d+)`).FindStringSubmatch(e.rdb.Info(t.Context(), "keyspace").Val())
	require.NotNil(t, keyspace)
	assert.Equal(t, keyspace[1], keyspace[2], "keys, and keys that expire")
	counter := first.keys[0] + ":token"
	assert.LessOrEqual(t, e.rdb.PTTL(t.Context(), counter).Val(), time.Minute)
	e.command("pexpire", counter, 0)
	assert.Greater(t, first.token(), token)
}
