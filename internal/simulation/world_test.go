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

// A simRule is a property that every run must keep.
type simRule string

const (
	ruleExclusion simRule = "those who believe that they hold fit in the lock together"
	ruleBacked    simRule = "Redis keeps a seat for as long as its holder relies on it"
	ruleMinHold   simRule = "nobody enters on a seat that MinHold keeps"
	ruleTokens    simRule = "tokens rise with each owner, and stay through re-entry and hand-over"
	ruleEnded     simRule = "an owner that was released or replaced never comes back"
	ruleTicket    simRule = "a ticket resumes once"
	ruleDepth     simRule = "Redis shows the depth last confirmed"
	ruleExpiry    simRule = "every key expires"
	ruleErrors    simRule = "calls fail only as a faulty network explains"
)

const (
	simName   = "lock"
	simPrefix = "sim:"
	simActors = 4
	// simLength is how long actors go on starting acquisitions.
	simLength = 12 * time.Second
	// simTimeout is off every grid, so that it never falls due with another timer.
	simTimeout = 1234567 * time.Microsecond
)

// A simWorld is one run: real Clients, each with an actor and a faulty link,
// around one lock, in a synctest bubble.
type simWorld struct {
	// Fixed by the seed.
	seed    uint64
	kind    leasehold.Kind
	size    int
	faults  float64 // the share of transmissions that meet one
	latency time.Duration
	drift   float64 // how much faster the server's clock runs
	crowded bool    // each request is treated as one of a large batch

	server *simServer
	// arriving may rewrite a message as it reaches a Client.
	arriving func(l *simLink, payload string) string
	start    time.Time
	actors   []*simActor

	mu        simMutex // guards the rest, the seats, and what actors believe
	seats     []*simSeat
	tickets   []*simTicket
	lastToken int64
	ended     map[string]bool // by owner
	owners    []wire.Record   // as the latest script call left the lock
	infoAt    time.Duration
	keys      []any

	log simLog
}

// A simMutex lets the bubble's clock run while it is waited for. With a
// sync.Mutex, a holder that slept would hang the test instead of failing it.
type simMutex chan struct{}

func (m simMutex) Lock()   { m <- struct{}{} }
func (m simMutex) Unlock() { <-m }

// A simSeat is one grant, through all its hand-overs.
type simSeat struct {
	weight    int
	token     int64
	keptUntil time.Duration // by the server's clock
}

// A simLog is the outcome of a run.
type simLog struct {
	mu      sync.Mutex
	history []string
	counts  map[string]int
	broken  map[simRule]string // the first violation of each
}

// simulate plays one seed. The seed also picks the kind of lock.
func simulate(t *testing.T, server *simServer, seed uint64, arriving func(*simLink, string) string) *simLog {
	t.Helper()
	require.NoError(t, server.rdb.FlushAll(t.Context()).Err())
	r := rand.New(rand.NewPCG(seed, 0))
	w := &simWorld{
		seed:     seed,
		kind:     []leasehold.Kind{leasehold.KindMutex, leasehold.KindRWMutex, leasehold.KindSemaphore}[seed%3],
		size:     []int{1, 1000, 3}[seed%3], // a writer outweighs all the readers of a run
		faults:   simPick(r, 0.05, 0.15, 0.3),
		latency:  simPick(r, time.Millisecond, 10*time.Millisecond, 80*time.Millisecond),
		drift:    simPick(r, 0, 0.009),
		crowded:  seed%6 == 3,
		server:   server,
		arriving: arriving,
		ended:    map[string]bool{},
		log:      simLog{counts: map[string]int{}, broken: map[simRule]string{}},
	}
	synctest.Test(t, w.play)
	return &w.log
}

func simPick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func (w *simWorld) play(t *testing.T) {
	w.start, w.mu = time.Now(), make(simMutex, 1)
	for i := range simActors {
		time.Sleep(7919 * time.Microsecond) // each Client's timers get a grid of their own
		link := &simLink{world: w, index: i, clock: clock.New()}
		link.client = w.connect(t, link)
		w.actors = append(w.actors, &simActor{world: w, link: link, dice: rand.New(rand.NewPCG(w.seed, uint64(1+i)))})
	}
	var actors sync.WaitGroup
	for _, a := range w.actors {
		actors.Go(a.live)
	}
	actors.Wait()

	time.Sleep(2 * time.Minute)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.inspect()
	if len(w.keys) > 0 {
		w.violate(ruleExpiry, "two minutes after the last call, %v are left", w.keys)
	}
}

func (w *simWorld) connect(t *testing.T, link *simLink) *leasehold.Client {
	// The address is never dialled. go-redis would look up a name, even so.
	rdb := redis.NewClient(&redis.Options{Addr: "127.0.0.1:0", Dialer: link.dial, Protocol: 2, DisableIdentity: true})
	rdb.AddHook(link)
	c, err := leasehold.New(rdb, leasehold.WithPrefix(simPrefix), leasehold.WithLease(4*time.Second), leasehold.WithTimeout(simTimeout), leasehold.WithReplicas(0), leasehold.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(t, err)
	t.Cleanup(func() {
		require.NoError(t, c.Close())
		require.NoError(t, rdb.Close())
	})
	return c
}

func (w *simWorld) elapsed() time.Duration { return time.Since(w.start) }

// clock is what the server's clock reads at a time.
func (w *simWorld) clock(at time.Time) time.Duration {
	return time.Duration(float64(at.Sub(w.start).Truncate(time.Microsecond)) * (1 + w.drift))
}

func (w *simWorld) count(what string) {
	w.log.mu.Lock()
	defer w.log.mu.Unlock()
	w.log.counts[what]++
}

func (w *simWorld) note(format string, args ...any) {
	w.log.mu.Lock()
	defer w.log.mu.Unlock()
	w.log.history = append(w.log.history, fmt.Sprintf("%10.6f ", w.elapsed().Seconds())+fmt.Sprintf(format, args...))
}

func (w *simWorld) violate(rule simRule, format string, args ...any) {
	w.log.mu.Lock()
	_, known := w.log.broken[rule]
	if !known {
		w.log.broken[rule] = fmt.Sprintf("%s, at %v: ", w.kind, w.elapsed()) + fmt.Sprintf(format, args...)
	}
	w.log.mu.Unlock()
	if !known {
		w.note("BROKEN: %s", rule)
	}
}

// run executes a request as it reaches the server, and checks the rules on both
// sides of it. It returns the reply, and the server's time.
func (w *simWorld) run(command []any, owner string, isRelease bool) (any, time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.checkBeliefs()
	if w.crowded {
		command = slices.Clone(command)
		command[3+command[2].(int)] = command[3+command[2].(int)].(string) + "c" // the first argument after the keys
	}
	now := w.clock(time.Now())
	x, err := w.server.execute(command, now)
	if err != nil {
		w.violate(ruleErrors, "the script failed: %v", err)
	}
	if *simTrace {
		w.note("server: %q -> %v, publishes %q", command[3:], x.reply, x.published)
	}
	w.count("script calls")
	if isRelease {
		w.count("releases")
		w.ended[owner] = true
	}
	for _, message := range x.published {
		for _, a := range w.actors {
			a.link.publish(message[0], message[1])
		}
	}
	w.inspect()
	w.checkBeliefs()
	return x.reply, now
}

// inspect reads the lock. It runs the script itself, since Client.Inspect may sleep
// and the clock has to stand still. w.mu is held.
func (w *simWorld) inspect() {
	terms := wire.Terms{Verb: wire.Inspect, Shape: wire.Shape{Kind: wire.Mutex, Size: 1}, Weight: 1}
	key, now := wire.Native{Prefix: simPrefix}.Key(simName), w.clock(time.Now())
	x, err := w.server.execute([]any{"evalsha", "", 1, key, "", "0", simPrefix, "", "", 0, "", terms.Text()}, now)
	if err != nil {
		w.violate(ruleErrors, "inspect: %v", err)
		return
	}
	if len(x.immortal) > 0 {
		w.violate(ruleExpiry, "no expiry on %v", x.immortal)
	}
	var r wire.Reply
	if r.Decode(wire.Inspect, x.reply.([]any)[0]); r.Err != nil {
		w.violate(ruleErrors, "inspect: %v", r.Err)
	}
	w.keys, w.owners, w.infoAt = x.found, nil, now.Truncate(time.Millisecond)
	if r.Lock != nil {
		w.owners = r.Lock.Owners
	}
	for _, o := range w.owners {
		if o.PID == 0 {
			w.count("bare grants seen")
		}
		if w.ended[o.Owner] {
			w.violate(ruleEnded, "%s is back, at depth %d", o.Owner, o.Depth)
		}
	}
}

// checkBeliefs compares what the actors believe with the lock, and returns the
// seats that they rely on. w.mu is held.
func (w *simWorld) checkBeliefs() (relied []*simSeat) {
	weight := 0
	for _, a := range w.actors {
		until, believes := a.believes()
		if !believes {
			continue
		}
		relied, weight = append(relied, a.seat), weight+a.seat.weight
		i := slices.IndexFunc(w.owners, func(o wire.Record) bool { return o.Owner == a.owner && o.Depth > 0 })
		if i < 0 {
			w.violate(ruleBacked, "actor %d has no seat", a.link.index)
			continue
		}
		o := w.owners[i]
		if short := w.clock(until) - w.infoAt - o.Remaining; short > 0 {
			w.violate(ruleBacked, "the seat of actor %d ends %v too soon", a.link.index, short)
		}
		if a.depth != 0 && o.Depth != a.depth {
			w.violate(ruleDepth, "actor %d is at depth %d, and Redis says %d", a.link.index, a.depth, o.Depth)
		}
	}
	if weight > w.size {
		w.violate(ruleExclusion, "%d holders weigh %d of %d", len(relied), weight, w.size)
	}
	return relied
}

// enter checks the rules as an actor starts to rely on a seat. w.mu is held.
func (w *simWorld) enter(seat *simSeat) {
	relied, now := w.checkBeliefs(), w.clock(time.Now())
	if !slices.Contains(w.seats, seat) {
		w.seats = append(w.seats, seat)
	}
	weight, kept := 0, 0
	for _, s := range w.seats {
		if slices.Contains(relied, s) {
			weight += s.weight
		} else if now < s.keptUntil {
			kept += s.weight
		}
	}
	if weight <= w.size && weight+kept > w.size {
		w.violate(ruleMinHold, "holders weigh %d of %d, and %d more is kept", weight, w.size, kept)
	}
}
