package redisson

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/faultlink"
)

// A contest has workers of both languages add to a counter with GET and SET, so
// that only the lock keeps updates from being lost. None pauses between turns.
type contest struct {
	*stage
	counter, log string
	work         time.Duration // added to each turn
	stopped      atomic.Bool
	goWorkers    sync.WaitGroup
	added        atomic.Int64
	javaWorkers  []*javaOwner
	javaResults  []func() string
}

func (s *stage) contest() *contest {
	c := &contest{stage: s, counter: name(), log: name()}
	require.NoError(s.t, s.rdb.Set(s.t.Context(), c.counter, 0, 0).Err())
	s.t.Cleanup(c.stop)
	return c
}

// join adds workers on both sides. Readers only check that the counter stands still.
func (c *contest) join(goWorkers, javaWorkers int, k kind, names ...string) {
	verb, work := "increment", c.increment
	if k == read {
		verb, work = "observe", c.observe
	}
	for range javaWorkers {
		o := c.jvm.owner(c.t, k, names...)
		o.begin("pace", millis(c.work), "")()
		c.javaWorkers, c.javaResults = append(c.javaWorkers, o), append(c.javaResults, o.begin(verb, c.counter, c.log))
	}
	take := taker(c.client, k, names...)
	for range goWorkers {
		c.goWorkers.Go(func() {
			for more := true; more; more = !c.stopped.Load() {
				ctx, hold, err := take(context.Background(), patience, renewed)
				if !assert.NoError(c.t, err) || !assert.NoError(c.t, work(ctx)) || !assert.NoError(c.t, hold.Unlock()) {
					return
				}
				if k == read {
					time.Sleep(20 * time.Millisecond)
				}
			}
		})
	}
}

func (c *contest) increment(ctx context.Context) error {
	n, err := c.rdb.Get(ctx, c.counter).Int()
	if err != nil {
		return err
	}
	time.Sleep(c.work)
	if err := c.rdb.Set(ctx, c.counter, n+1, 0).Err(); err != nil {
		return err
	}
	c.added.Add(1)
	return c.rdb.RPush(ctx, c.log, "G").Err()
}

func (c *contest) observe(ctx context.Context) error {
	before := c.rdb.Get(ctx, c.counter).Val()
	time.Sleep(2 * time.Millisecond)
	after, err := c.rdb.Get(ctx, c.counter).Result()
	if err == nil && after != before {
		return fmt.Errorf("the counter went from %s to %s beside a reader", before, after)
	}
	return err
}

// turns has a letter for each turn so far: J for Java's, G for Go's.
func (c *contest) turns() string {
	turns, err := c.rdb.LRange(c.t.Context(), c.log, 0, -1).Result()
	require.NoError(c.t, err)
	return strings.Join(turns, "")
}

// crossings counts how often the lock went from one language to the other.
func crossings(turns string) int { return strings.Count(turns, "JG") + strings.Count(turns, "GJ") }

func (c *contest) awaitTurns(what string, enough func(turns string) bool) (turns string) {
	c.t.Helper()
	await(c.t, what, func() bool {
		time.Sleep(100 * time.Millisecond)
		turns = c.turns()
		return enough(turns)
	})
	return turns
}

func (c *contest) stop() {
	c.stopped.Store(true)
	for _, o := range c.javaWorkers {
		o.ask("stop")
	}
	c.goWorkers.Wait()
}

// finish stops the workers, and checks that no update was lost.
func (c *contest) finish() {
	c.t.Helper()
	c.stop()
	added := int(c.added.Load())
	for i, result := range c.javaResults {
		turns, err := strconv.Atoi(result())
		require.NoError(c.t, err)
		if c.javaWorkers[i].kind != read {
			added += turns
		}
	}
	require.Equal(c.t, strconv.Itoa(added), c.rdb.Get(c.t.Context(), c.counter).Val())
}

// The workers use all the processor that they can get, so setups take turns.
func oneByOne(t *testing.T, f func(*testing.T, setup)) {
	needJava(t)
	for _, s := range setups {
		t.Run(s.String(), func(t *testing.T) { f(t, s) })
	}
}

func TestRedissonCounterLosesNoUpdate(t *testing.T) {
	oneByOne(t, func(t *testing.T, s setup) {
		together(t, []kind{mutex, multi, write}, func(t *testing.T, k kind) {
			c, names := s.open(t).contest(), []string{name(), name()}
			slices.Sort(names)
			c.join(2, 2, k, names...)
			switch k {
			case multi:
				c.join(1, 1, mutex, names[1])
			case write:
				c.join(2, 2, read, names...)
			}
			c.awaitTurns("the lock to cross 100 times", func(turns string) bool { return crossings(turns) >= 100 })
			c.finish()
		})
	})
}

// A crowd is how many workers each side has.
type crowd struct {
	kind         kind
	golang, java int
}

func (c crowd) String() string { return fmt.Sprintf("%s_%d_go_%d_java", c.kind, c.golang, c.java) }

func TestRedissonBothSidesGetTurns(t *testing.T) {
	oneByOne(t, func(t *testing.T, s setup) {
		for _, cr := range []crowd{{mutex, 1, 1}, {mutex, 8, 1}, {mutex, 1, 4}, {write, 4, 4}} {
			t.Run(cr.String(), func(t *testing.T) {
				c := s.open(t).contest()
				c.join(cr.golang, cr.java, cr.kind, name())
				c.requireCrossings(100, 3000)
			})
		}
	})
}

// With long turns the lock is free only for moments, and each is a race.
func TestRedissonBothSidesGetLongTurns(t *testing.T) {
	everywhere(t, func(_ *testing.T, s *stage) {
		c := s.contest()
		c.work = 20 * time.Millisecond
		c.join(1, 1, mutex, name())
		c.requireCrossings(10, 1000)
	})
}

// A Java service that is further from Redis loses every plain race, and its
// attempt then lands in the middle of Go's next turn.
func TestRedissonDistantJavaGetsTurns(t *testing.T) {
	s := setup{version: newest}.open(t)
	link := faultlink.New(t, s.addrs[0])
	var err error
	s.jvm, err = startJVM(s.classPath, []string{link.Addr()})
	require.NoError(t, err)
	t.Cleanup(s.jvm.kill)
	link.SetLatency(10 * time.Millisecond)

	second := s.open(t).client
	c, n := s.contest(), name()
	c.work = 25 * time.Millisecond
	c.join(0, 1, mutex, n)
	// Two Go processes, each of which takes the lock when the other stands back.
	c.join(2, 0, mutex, n)
	c.client = second
	c.join(2, 0, mutex, n)
	c.requireCrossings(8, 300)
}

// requireCrossings fails unless the lock changes sides that often within so many
// turns, counted from when both sides have started.
func (c *contest) requireCrossings(want, within int) {
	c.t.Helper()
	start := len(c.awaitTurns("both sides to start", func(turns string) bool { return crossings(turns) > 0 }))
	turns := c.awaitTurns("enough turns", func(turns string) bool {
		return crossings(turns[start:]) >= want || len(turns) >= start+within
	})[start:]
	c.finish()
	c.t.Logf("Java had %d of %d turns, and the lock crossed %d times", strings.Count(turns, "J"), len(turns), crossings(turns))
	require.GreaterOrEqual(c.t, crossings(turns), want)
}
