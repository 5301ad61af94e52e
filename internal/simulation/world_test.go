package simulation

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/wire"
)

const (
	prefix     = "sim:"
	actorCount = 4
	// timeout is off every grid, so that it never falls due with another timer.
	timeout = 1234567 * time.Microsecond
)

func keyOf(name string) string { return wire.Native{Prefix: prefix}.Key(name) }

// A setting is a family of runs.
type setting struct {
	quorum    bool // There are three groups.
	several   bool // A hold may have several names.
	failovers bool // Replicas come, go and take over, and servers restart.
}

// A world is one run: real Clients, each with an actor and faulty links, in a synctest bubble.
type world struct {
	// These follow from the seed.
	setting
	seed    uint64
	kind    leasehold.Kind
	size    int
	names   []string
	choices [][]string    // They are the sets of names that a hold may have.
	length  time.Duration // How long actors go on starting acquisitions.
	faults  float64       // The share of transmissions that meet one.
	latency time.Duration
	drift   float64 // How much faster the servers' clocks run.
	crowded bool    // Each request is treated as one of a large batch.

	engine *engine
	// arriving may rewrite a message as it reaches a Client.
	arriving func(a *actor, payload string) string
	start    time.Time
	actors   []*actor
	groups   []*group

	mu        mutex // It guards the rest, the groups, the links, and what actors believe.
	seats     []*seat
	tickets   []*ticket
	lastToken int64
	released  map[string]release // They are kept by owner.

	log runLog
}

// A mutex lets the bubble's clock run while it is waited for. With a
// sync.Mutex, a holder that slept would hang the test instead of failing it.
type mutex chan struct{}

func (m mutex) Lock()   { m <- struct{}{} }
func (m mutex) Unlock() { <-m }

// A runLog is the outcome of a run.
type runLog struct {
	mu      sync.Mutex
	history []string
	counts  map[string]int
	broken  map[rule]string // It has the first violation of each.
}

// simulate plays one seed. The seed also picks the kind of lock.
func simulate(t *testing.T, e *engine, s setting, seed uint64, arriving func(*actor, string) string) *runLog {
	t.Helper()
	r := rand.New(rand.NewPCG(seed, 0))
	w := &world{
		setting:  s,
		seed:     seed,
		kind:     []leasehold.Kind{leasehold.KindMutex, leasehold.KindRWMutex, leasehold.KindSemaphore}[seed%3],
		size:     []int{1, 1000, 3}[seed%3], // A writer outweighs all the readers of a run.
		names:    []string{"a"},
		choices:  [][]string{{"a"}},
		length:   12 * time.Second,
		faults:   pick(r, 0.05, 0.15, 0.3),
		latency:  pick(r, time.Millisecond, 10*time.Millisecond, 80*time.Millisecond),
		drift:    pick(r, 0, 0.009),
		crowded:  seed%6 == 3,
		engine:   e,
		arriving: arriving,
		released: map[string]release{},
		log:      runLog{counts: map[string]int{}, broken: map[rule]string{}},
	}
	if s.quorum || s.several {
		w.kind, w.size = leasehold.KindMutex, 1
	}
	if s.several {
		w.names, w.choices = []string{"a", "b", "c"}, [][]string{{"a"}, {"c"}, {"a", "b"}, {"c", "b"}, {"a", "b", "c"}}
	}
	if s.failovers {
		w.length, w.faults = 20*time.Second, pick(r, 0.001, 0.03, 0.15)
	}
	synctest.Test(t, w.play)
	return &w.log
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func (w *world) play(t *testing.T) {
	w.start, w.mu = time.Now(), make(mutex, 1)
	w.mu.Lock()
	for i := 0; i == 0 || w.quorum && i < 3; i++ {
		w.groups = append(w.groups, newGroup(w, i))
	}
	var closers []func() error
	for i := range actorCount {
		w.sleepUntil(time.Now().Add(7919 * time.Microsecond)) // Each Client's timers get a grid of their own.
		closers = append(closers, w.addActor(t, i)...)
	}
	w.mu.Unlock()

	var running sync.WaitGroup
	if w.failovers {
		for _, a := range w.actors {
			running.Go(a.introduce)
		}
		running.Wait()
		w.length += w.elapsed()
		for _, g := range w.groups {
			running.Go(g.live)
		}
	}
	for _, a := range w.actors {
		running.Go(a.live)
	}
	running.Wait()

	time.Sleep(longestDelay) // What is still on its way is checked too.
	for _, end := range closers {
		require.NoError(t, end())
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, g := range w.groups {
		g.stopped = true
	}
	w.sleepUntil(time.Now().Add(2 * time.Minute))
	for _, g := range w.groups {
		if left := w.inspect(g.primary); len(left) > 0 {
			w.violate(ruleExpiry, "two minutes after the last call, %v are left", left)
		}
	}
}

// addActor returns what is to be closed in the end, in order.
func (w *world) addActor(t *testing.T, index int) (closers []func() error) {
	a := &actor{world: w, index: index, clock: clock.New(), dice: rand.New(rand.NewPCG(w.seed, uint64(1+index))), named: map[string]string{}}
	var rdbs []redis.UniversalClient
	for _, g := range w.groups {
		l := &link{world: w, actor: a, group: g, index: index + actorCount*g.index, met: map[string]time.Time{}}
		// The Dialer ignores the address. go-redis would look up a name, even so.
		// The pool is never waited for: go-redis 9.19 would share that timer between synctest bubbles.
		rdb := redis.NewClient(&redis.Options{PoolSize: 512, Addr: fmt.Sprint("127.0.0.1:", g.index), Dialer: l.dial, Protocol: 2, DisableIdentity: true})
		rdb.AddHook(l)
		a.links, g.links, rdbs, closers = append(a.links, l), append(g.links, l), append(rdbs, rdb), append(closers, rdb.Close)
	}
	opts := []leasehold.Option{
		leasehold.WithPrefix(prefix), leasehold.WithLease(4 * time.Second), leasehold.WithTimeout(timeout),
		leasehold.WithLogger(slog.New(slog.DiscardHandler)),
	}
	if !w.failovers && w.seed%5 == 4 {
		opts = append(opts, leasehold.WithReplicas(0))
	}
	var err error
	if w.quorum {
		a.client, err = leasehold.NewQuorum(rdbs, opts...)
	} else {
		a.client, err = leasehold.New(rdbs[0], opts...)
	}
	require.NoError(t, err)
	w.actors = append(w.actors, a)
	return slices.Insert(closers, 0, a.client.Close)
}

// sleepUntil lets go of w.mu until then.
func (w *world) sleepUntil(at time.Time) {
	w.mu.Unlock()
	defer w.mu.Lock()
	time.Sleep(time.Until(at))
}

func (w *world) elapsed() time.Duration { return time.Since(w.start) }

// clock is what the servers' clocks read at a time.
func (w *world) clock(at time.Time) time.Duration {
	return time.Duration(float64(at.Sub(w.start).Truncate(time.Microsecond)) * (1 + w.drift))
}

func (w *world) now() time.Duration { return w.clock(time.Now()) }

func (w *world) count(what string) {
	w.log.mu.Lock()
	defer w.log.mu.Unlock()
	w.log.counts[what]++
}

func (w *world) note(format string, args ...any) {
	w.log.mu.Lock()
	defer w.log.mu.Unlock()
	w.log.history = append(w.log.history, fmt.Sprintf("%10.6f ", w.elapsed().Seconds())+fmt.Sprintf(format, args...))
}

// An outcome is what a server made of a flight.
type outcome struct {
	reply  any // It is an error if the whole call was refused.
	at     time.Duration
	id     string // This and the rest describe the server just afterwards.
	writes int
}

// A refusal is an error reply.
type refusal string

func (r refusal) Error() string { return string(r) }
func (refusal) RedisError()     {}

// run executes a flight as it reaches a server, and checks the rules on both sides
// of it. w.mu is held.
func (w *world) run(n *node, f *flight) outcome {
	if n.replica {
		return outcome{reply: refusal("READONLY You can't write against a read only replica.")}
	}
	w.checkBeliefs()
	var keys []string
	args := slices.Clone(f.header)
	if w.crowded && !w.quorum {
		args[0] = args[0].(string) + wire.Crowded.Arg().(string)
	}
	for _, o := range f.ops {
		keys, args = append(keys, o.key), append(args, o.owner, o.terms)
	}
	x, err := w.engine.execute(n, keys, args)
	if err != nil {
		w.violate(ruleErrors, "the script failed: %v", err)
	}
	if *trace {
		w.note("server %d: %q %q -> %q, publishes %q", n.number, keys, args, fmt.Sprint(x.reply), x.published)
	}
	w.count("script calls")
	_, ran := x.reply.([]any)
	for _, o := range f.ops {
		if ran && o.is(wire.Release) {
			w.count("releases")
			n.ended[o.owner] = true
		}
	}
	for _, message := range x.published {
		for _, c := range n.group.conns {
			if c.node == n {
				c.publish(message[0], message[1])
			}
		}
	}
	if x.wrote {
		w.inspect(n)
	}
	w.checkOwners(n)
	w.checkBeliefs()
	return outcome{x.reply, w.now(), n.id, len(n.stream)}
}
