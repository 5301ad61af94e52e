package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold"
)

var (
	handOffRate   = metric{"hand-offs/s", higher}
	freeNameTime  = metric{"worst time for a free name, ms", neither}
	failedUnlocks = metric{"failed unlocks", neither}
)

// overloadLatency is the round trip at which a crowd asks for more than a Client can send.
const overloadLatency = 200 * time.Millisecond

// cliffs is the work at which throughput could collapse.
func cliffs(c *config) (all []workload) {
	for _, q := range []queues{{"waiters", 1, 1}, {"waiters-spread", 10, 100}} {
		all = append(all, workload{
			name: q.name,
			about: fmt.Sprintf("Waiters of %d client(s) on %d name(s): at rest for longer than a place lasts, and then let in. "+
				"One that never gets in, or a failed call on a free name meanwhile, fails the turn.", q.clients, q.names),
			metrics:  []metric{handOffRate, clientCPU, redisCPU, heapEach, freeNameTime},
			entrants: bySize("waiters", q.run, c.holds/100, c.holds),
		})
	}
	return append(all, workload{
		name: "overload", about: fmt.Sprintf("Callers that do not wait, a new name each time, at a round trip of %v.", overloadLatency),
		metrics:  []metric{cycleRate, refusedShare, failedUnlocks},
		entrants: bySize("callers", overload, c.holds/10, c.holds, c.holds*3/2),
	})
}

// queues says how waiters are spread.
type queues struct {
	name           string
	clients, names int
}

// run watches n parked waiters, and then lets them all in.
func (q queues) run(t *turn, n int) (sample, error) {
	at, err := t.reach(single)
	if err != nil {
		return nil, err
	}
	clients := make([]*leasehold.Client, q.clients)
	for i := range clients {
		if clients[i], err = t.client(at); err == nil {
			// A Client that has never been answered gives up at its first timeout.
			err = cycleOf(t, mutex())(clients[i])
		}
		if err != nil {
			return nil, err
		}
	}
	holds, err := holdMany(t, clients[0], q.names, longLease)
	if err != nil {
		return nil, err
	}
	heap := liveHeap()
	drain, err := park(t, at, clients, n, q.names)
	if err != nil {
		return nil, err
	}
	heap = liveHeap() - heap
	if err := t.sleep(4 * t.duration); err != nil {
		return nil, err
	}
	s, err := rest(t, at, 4*t.duration)
	if err != nil {
		return nil, err
	}

	stop, began := probe(t, clients[0]), time.Now()
	err = errors.Join(each(len(holds), func(i int) error { return holds[i].Unlock() }), drain())
	s[heapEach], s[handOffRate] = heap/float64(n), float64(n)/time.Since(began).Seconds()
	worst, probeErr := stop()
	s[freeNameTime] = worst.Seconds() * 1000
	return s, errors.Join(err, probeErr)
}

// probe locks a free name now and then. stop returns the longest that this took.
func probe(t *turn, c *leasehold.Client) (stop func() (time.Duration, error)) {
	var (
		wg      sync.WaitGroup
		stopped atomic.Bool
		worst   time.Duration
		err     error
	)
	wg.Go(func() {
		for lock := mutex()(c, 0, leasehold.AutoRenew); err == nil && !stopped.Load(); time.Sleep(10 * time.Millisecond) {
			began := time.Now()
			err = lock(t.ctx, "free", noWork)
			worst = max(worst, time.Since(began))
		}
	})
	return func() (time.Duration, error) {
		stopped.Store(true)
		wg.Wait()
		return worst, err
	}
}

// park queues n goroutines behind the held locks orderName(0) to
// orderName(names-1). Each unlocks as soon as it gets in; drain waits for all.
func park(t *turn, at target, clients []*leasehold.Client, n, names int) (drain func() error, err error) {
	ctx, cancel := context.WithCancelCause(t.ctx)
	var wg sync.WaitGroup
	t.atEnd(func() {
		cancel(nil)
		wg.Wait()
	})
	for i := range n {
		wg.Go(func() {
			lock := mutex()(clients[i/names%len(clients)], leasehold.Forever, leasehold.AutoRenew)
			if err := lock(ctx, orderName(i%names), noWork); err != nil {
				cancel(err)
			}
		})
	}
	drain = func() error {
		defer time.AfterFunc(3*stallLimit, func() { cancel(errStalled) }).Stop()
		wg.Wait()
		return context.Cause(ctx)
	}
	return drain, t.until(fmt.Sprint(n, " waiters to queue"), func() (bool, error) {
		queued := 0
		for i := range names {
			queued += int(at.primaries[0].ZCard(ctx, clients[0].Mutex(orderName(i)).Key()+":queue").Val())
		}
		return queued == n, context.Cause(ctx)
	})
}

// overload has n callers lock and unlock in a loop, whether or not they are refused.
func overload(t *turn, n int) (sample, error) {
	at, err := t.reachByLink(overloadLatency)
	if err != nil {
		return nil, err
	}
	var failed atomic.Int64
	counting := usage("", func(c *leasehold.Client, wait, lease time.Duration) locker {
		return func(ctx context.Context, name string, _ func(context.Context) error) error {
			_, hold, err := c.Mutex(name).TryLock(ctx, wait, lease)
			if err == nil && hold.Unlock() != nil {
				failed.Add(1)
			}
			return err
		}
	})
	unavailable := func(err error) bool { return errors.Is(err, leasehold.ErrUnavailable) }
	c, err := startGoCrowd(t, at, load{goroutines: n, terms: terms{noWait: true}, refusal: unavailable}, counting)
	if err != nil {
		return nil, err
	}
	err = t.sleep(4 * t.duration)
	s, watchErr := watch(t, at, c, 8*t.duration)
	_, stopErr := c.stop()
	if err := errors.Join(err, watchErr, stopErr); err != nil {
		return nil, err
	}
	s[failedUnlocks] = float64(failed.Load())
	return s, nil
}
