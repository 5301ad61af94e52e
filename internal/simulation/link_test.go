package simulation

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"io"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	// longestDelay bounds how long a request or a message is on its way. The
	// protocol assumes less than a tombstone's minute.
	longestDelay = 6 * time.Second
	outage       = 3500 * time.Millisecond
)

// A link is one Client's network to one group. Script calls reach it through a
// go-redis hook, and all else through a conn. It is guarded by world.mu.
//
// The fate of a transmission depends only on the seed, the link and the time.
// It is therefore the same in whatever order goroutines happen to run.
type link struct {
	onlyPipelines
	world *world
	actor *actor
	group *group
	index int

	boarding *flight
	pool     [2]socket
	wired    *node // Dials lead to it for as long as it takes itself for a primary.
	cutOff   bool  // It is on the small side of a partition.
	cutUntil time.Time

	troubled time.Time            // When the latest fault was over.
	met      map[string]time.Time // When each replication id first answered.
	ranAt    time.Duration        // When the request last answered ran, by the server's clock,
	heardAt  time.Time            // and when that answer came.
}

// A socket is a pooled connection. It stays with its server when the address moves.
type socket struct {
	node *node
	life int
}

func (s socket) broken() bool { return s.node == nil || s.node.down || s.node.life != s.life }

// destination returns where a new connection leads.
func (l *link) destination() *node {
	if l.wired != nil && (l.wired.down || l.wired.replica) {
		l.wired = nil
	}
	return cmp.Or(l.wired, l.group.primary)
}

func (l *link) isStranger() bool {
	l.world.mu.Lock()
	defer l.world.mu.Unlock()
	return len(l.met) == 0
}

// slot returns the time after a delay. Its nanoseconds keep different links, and
// different events of one, from falling due together.
func (l *link) slot(delay time.Duration, nanoseconds int) time.Time {
	return time.Now().Truncate(time.Microsecond).Add(delay + time.Duration(80*l.index+nanoseconds))
}

// A fate is what becomes of one transmission.
type fate struct {
	runs   []time.Duration // when copies of it reach the server
	answer time.Duration   // when the Client hears
	calm   bool            // it meets no fault
	fails  bool            // what it hears is that the connection broke
}

func (l *link) dice(salt string) *rand.Rand {
	h := fnv.New64a()
	fmt.Fprint(h, l.index, l.world.elapsed().Microseconds(), salt)
	return rand.New(rand.NewPCG(l.world.seed, h.Sum64()))
}

// cut reports whether the link is in an outage, which lasts long enough for
// places and leases to lapse.
func (l *link) cut() bool {
	window := (l.world.elapsed() + time.Duration(l.index)*700*time.Millisecond) / outage
	return time.Now().Before(l.cutUntil) || rand.New(rand.NewPCG(l.world.seed, uint64(window)<<8|uint64(l.index))).Float64() < l.world.faults/2
}

// upTo returns a delay of whole microseconds, more often short than long.
func upTo(r *rand.Rand, most time.Duration) time.Duration {
	f := r.Float64()
	return time.Duration(f*f*float64(most)).Truncate(time.Microsecond) + 20*time.Microsecond
}

func (l *link) fate() fate {
	r, w := l.dice("request"), l.world
	there, back := upTo(r, w.latency), upTo(r, w.latency)
	late := upTo(r, longestDelay)
	switch roll := r.Float64() / w.faults; {
	case roll >= 1 && !l.cut():
		return fate{runs: []time.Duration{there}, answer: there + back, calm: true}
	case l.cut():
		w.count("requests dropped")
		return fate{answer: 5 * time.Second, fails: true}
	case roll < 0.1:
		w.count("requests dropped")
		return fate{answer: back, fails: true}
	case roll < 0.25:
		w.count("replies dropped")
		return fate{runs: []time.Duration{there}, answer: there + back, fails: true}
	case roll < 0.65:
		w.count("requests overtaken")
		return fate{runs: []time.Duration{late}, answer: back, fails: true}
	case roll < 0.8:
		w.count("requests repeated")
		return fate{runs: []time.Duration{there, there + late}, answer: there + back, fails: true}
	case roll < 0.9:
		w.count("requests delayed")
		return fate{runs: []time.Duration{late}, answer: late + back}
	}
	w.count("replies delayed")
	return fate{runs: []time.Duration{there}, answer: there + late}
}

// carry takes a flight to a server, and returns when the Client hears of it. It lets
// go of world.mu meanwhile.
func (l *link) carry(f *flight) error {
	w, fate := l.world, l.fate()
	pooled := &l.pool[l.dice("socket").IntN(len(l.pool))]
	if pooled.broken() { // go-redis notices a closed connection before it uses it.
		n := l.destination()
		*pooled = socket{n, n.life}
	}
	s := *pooled
	if other := l.pool[0].node; other != nil && l.pool[1].node != nil && other != l.pool[1].node {
		w.count("calls on a mixed pool")
	}
	if s.node.cutOff != l.cutOff {
		fate.runs, fate.answer, fate.fails, fate.calm = nil, 5*time.Second, true, false
	}
	if fate.fails {
		*pooled = socket{}
	}
	if !fate.calm {
		l.troubled = latest(l.troubled, time.Now().Add(fate.answer))
	}

	var result outcome
	for _, delay := range fate.runs {
		time.AfterFunc(time.Until(l.slot(delay, 1+ownerNumber(f.ops[0].owner)%70)), func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			if !s.broken() {
				result = w.run(s.node, f)
			}
		})
	}
	w.sleepUntil(l.slot(fate.answer, 75))
	if fate.fails || result.reply == nil {
		return io.ErrUnexpectedEOF
	}
	if refusal, ok := result.reply.(error); ok {
		*pooled = socket{} // go-redis drops a connection on READONLY.
		return refusal
	}
	f.replies, f.acks = result.reply.([]any), l.await(s, f, result.writes)
	if l.ranAt, l.heardAt = result.at, time.Now(); l.met[result.id].IsZero() {
		l.met[result.id] = time.Now()
	}
	return nil
}

// await is WAIT. It returns how many replicas have so many writes.
func (l *link) await(s socket, f *flight, writes int) int {
	for end := time.Now().Add(f.patience); f.replicas > 0 && !s.broken(); l.world.sleepUntil(l.slot(50*time.Millisecond, 75)) {
		if got := s.node.acknowledged(writes); got >= f.replicas || time.Now().After(end) {
			return got
		}
	}
	return 0
}

func latest(times ...time.Time) time.Time { return slices.MaxFunc(times, time.Time.Compare) }
