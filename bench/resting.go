package main

import (
	"runtime"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/leasehold/leasehold"
)

var (
	clientCPU      = metric{"client CPU, % of a core", lower}
	redisCPU       = metric{"Redis CPU, % of a core", lower}
	heapEach       = metric{"heap each, bytes", neither}
	moreGoroutines = metric{"goroutines added", neither}
)

const longLease = time.Hour // for holds that must cause no traffic of their own

// bySize returns a row for each size.
func bySize(unit string, run func(t *turn, n int) (sample, error), sizes ...int) (rows []entrant) {
	for _, n := range sizes {
		rows = append(rows, entrant{number(float64(n)) + " " + unit, func(t *turn) (sample, error) { return run(t, n) }})
	}
	return rows
}

func orderName(i int) string { return "order:" + strconv.Itoa(i) }

// each calls f(0) to f(n-1), many at a time, and returns the first error.
func each(n int, f func(i int) error) error {
	var g errgroup.Group
	g.SetLimit(512)
	for i := range n {
		g.Go(func() error { return f(i) })
	}
	return g.Wait()
}

// holdMany takes the locks orderName(0) to orderName(n-1).
func holdMany(t *turn, c *leasehold.Client, n int, lease time.Duration) ([]*leasehold.Hold, error) {
	holds := make([]*leasehold.Hold, n)
	return holds, each(n, func(i int) (err error) {
		_, holds[i], err = c.Mutex(orderName(i)).TryLock(t.ctx, 0, lease)
		return err
	})
}

func liveHeap() float64 {
	runtime.GC()
	runtime.GC() // the second one empties sync.Pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// rest does nothing for span, and returns the CPU used meanwhile.
func rest(t *turn, at target, span time.Duration) (sample, error) {
	var client, server [2]time.Duration
	start := time.Now()
	for i, pause := range []time.Duration{0, span} {
		if err := t.sleep(pause); err != nil {
			return nil, err
		}
		spent, err := at.spent(t.ctx)
		if err != nil {
			return nil, err
		}
		server[i] = spent.cpu
		if client[i], err = processCPU(); err != nil {
			return nil, err
		}
	}
	percent := time.Since(start).Seconds() / 100
	return sample{clientCPU: (client[1] - client[0]).Seconds() / percent, redisCPU: (server[1] - server[0]).Seconds() / percent}, nil
}

// keepHolds watches n holds for one renewal interval, in which each is renewed once.
func keepHolds(t *turn, n int) (sample, error) {
	at, err := t.reach(single)
	if err != nil {
		return nil, err
	}
	c, err := t.client(at, leasehold.WithLease(t.lease))
	if err != nil {
		return nil, err
	}
	heap, goroutines := liveHeap(), runtime.NumGoroutine()
	holds, err := holdMany(t, c, n, leasehold.AutoRenew)
	if err != nil {
		return nil, err
	}
	taken := time.Now()
	s, err := rest(t, at, t.lease/3)
	if err != nil {
		return nil, err
	}
	s[heapEach], s[moreGoroutines] = (liveHeap()-heap)/float64(n), float64(runtime.NumGoroutine()-goroutines)
	return s, t.until("every hold to be renewed", func() (bool, error) { return renewed(t, at, c, holds, taken) })
}

// renewed reports whether Redis shows a renewal of each hold that was taken by
// the given time. A lost hold is an error.
func renewed(t *turn, at target, c *leasehold.Client, holds []*leasehold.Hold, taken time.Time) (bool, error) {
	for from := 0; from < len(holds); from += 1000 {
		pipe := at.primaries[0].Pipeline()
		for i := from; i < min(from+1000, len(holds)); i++ {
			if err := holds[i].Err(); err != nil {
				return false, err
			}
			pipe.PTTL(t.ctx, c.Mutex(orderName(i)).Key())
		}
		unrenewed := t.lease - time.Since(taken) + 2*time.Millisecond // Redis rounds to milliseconds
		replies, err := pipe.Exec(t.ctx)
		if err != nil {
			return false, err
		}
		for _, reply := range replies {
			if reply.(*redis.DurationCmd).Val() <= max(0, unrenewed) {
				return false, nil
			}
		}
	}
	return true, nil
}
