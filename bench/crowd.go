package main

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// stallLimit is how long anything may go without progress before its turn fails.
const stallLimit = 20 * time.Second

const running = math.MaxInt64

var (
	errOver    = errors.New("the turn is over")
	errOverlap = errors.New("two goroutines held the lock at once")
	errStalled = errors.New("calls were still waiting long after the turn")
)

// goCrowd is a load run by goroutines. The first failure ends its context.
type goCrowd struct {
	load
	ctx  context.Context
	fail context.CancelCauseFunc
	wg   sync.WaitGroup

	start           time.Time
	marked          atomic.Int64 // since start; zero during the warm-up
	stopped         atomic.Int64 // since start, or running
	cycles, refused atomic.Int64
	inside          atomic.Int64

	mu    sync.Mutex
	worst time.Duration
}

func startGoCrowd(t *turn, at target, l load, lib library) (crowd, error) {
	lockers := make([]locker, max(1, l.clients))
	for i := range lockers {
		var err error
		if lockers[i], err = lib.open(t, at, l.terms); err != nil {
			return nil, err
		}
	}
	switch {
	case l.hot:
		l.names, l.timed = fewNames(1), true
	case l.names == nil:
		l.names = newNames("order:")
	}
	c := &goCrowd{load: l, start: time.Now()}
	c.ctx, c.fail = context.WithCancelCause(t.ctx)
	c.stopped.Store(running)
	data := t.connect(at)[0]
	for i := range len(lockers) * l.goroutines {
		c.wg.Go(func() { c.loop(i, lockers[i%len(lockers)], data) })
	}
	return c, nil
}

func (c *goCrowd) loop(id int, lock locker, data redis.UniversalClient) {
	// Each request in a server has a context of its own; a shared one would be a contended mutex.
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	rng := rand.New(rand.NewPCG(1, uint64(id)))
	next := c.names(rng, id)

	var asked, worst time.Duration
	waited := func() {
		if marked := time.Duration(c.marked.Load()); marked > 0 {
			worst = max(worst, min(time.Since(c.start), time.Duration(c.stopped.Load()))-max(asked, marked))
		}
	}
	work := func(context.Context) error {
		if c.timed {
			waited()
		}
		if c.hot {
			defer c.inside.Add(-1)
			if c.inside.Add(1) > 1 {
				return errOverlap
			}
		}
		if c.works {
			return data.Ping(ctx).Err()
		}
		return nil
	}
	for c.stopped.Load() == running && ctx.Err() == nil {
		if c.timed {
			asked = time.Since(c.start)
		}
		switch err := c.call(ctx, rng, lock, next(), work); {
		case err == nil:
			c.cycles.Add(1)
		case ctx.Err() != nil:
			waited()
		case c.refusal != nil && c.refusal(err):
			c.refused.Add(1)
		default:
			c.fail(err)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.worst = max(c.worst, worst)
}

func (c *goCrowd) call(ctx context.Context, rng *rand.Rand, lock locker, name string, work func(context.Context) error) error {
	if c.patience != nil {
		if d := c.patience(rng); d > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, d)
			defer cancel()
		}
	}
	return lock(ctx, name, work)
}

func (c *goCrowd) mark() error {
	c.marked.Store(int64(time.Since(c.start)))
	return nil
}

func (c *goCrowd) tally() (tally, error) {
	return tally{c.cycles.Load(), c.refused.Load()}, context.Cause(c.ctx)
}

func (c *goCrowd) stop() (time.Duration, error) {
	c.stopped.Store(int64(time.Since(c.start)))
	if c.hot {
		c.fail(errOver) // pollers would take seconds to get through the line
	}
	defer time.AfterFunc(stallLimit, func() { c.fail(errStalled) }).Stop()
	c.wg.Wait()
	c.fail(errOver)
	if err := context.Cause(c.ctx); !errors.Is(err, errOver) {
		return 0, err
	}
	return c.worst, nil
}
