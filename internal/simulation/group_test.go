package simulation

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/leasehold/leasehold/internal/primary"
)

const (
	// mostNodes leaves each group of a quorum its share of the engine's databases.
	mostNodes = 5
	// tick is how often replicas are fed. It is off every grid.
	tick = 23456789 * time.Nanosecond
)

// A group is a primary with its replicas and sentinels, behind one address. It is
// guarded by world.mu.
type group struct {
	world *world
	index int
	dice  *rand.Rand

	nodes     []*node
	primary   *node // New connections lead to it.
	sentinels []*sentinel
	epoch     int // How many failovers there have been.
	links     []*link
	conns     []*conn
	stopped   bool
}

// A sentinel is what one of them takes for the primary.
type sentinel struct {
	names  *node
	epoch  int
	cutOff bool
}

func newGroup(w *world, index int) *group {
	g := &group{world: w, index: index, dice: rand.New(rand.NewPCG(w.seed, uint64(100+index)))}
	g.primary = g.newNode()
	g.primary.open()
	if !w.failovers {
		return g
	}
	for range pick(g.dice, 0, 1, 1, 1, 2, 2) {
		g.newNode().follow(g.primary, 0)
	}
	for i := range pick(g.dice, 0, 3) {
		g.sentinels = append(g.sentinels, &sentinel{names: g.primary})
		g.every(2*time.Second, func() { g.hello(i) })
	}
	g.every(tick, func() {
		for _, n := range g.nodes {
			n.replicate(false)
		}
	})
	return g
}

func (g *group) newID() string { return fmt.Sprintf("f%023x%016x", g.index, g.dice.Uint64()) }

func (g *group) newNode() *node {
	n := &node{group: g, number: g.index*mostNodes + len(g.nodes)}
	n.boot()
	g.nodes = append(g.nodes, n)
	return n
}

// after runs f later, with world.mu held.
func (g *group) after(d time.Duration, f func()) {
	time.AfterFunc(d+time.Duration(g.dice.IntN(1000)), func() {
		g.world.mu.Lock()
		defer g.world.mu.Unlock()
		if !g.stopped {
			f()
		}
	})
}

// every runs f again and again, starting at a random phase.
func (g *group) every(d time.Duration, f func()) {
	var step func()
	step = func() {
		f()
		g.after(d, step)
	}
	g.after(time.Duration(g.dice.Int64N(int64(d))), step)
}

// sleep lets go of world.mu for that long.
func (g *group) sleep(d time.Duration) {
	d += time.Duration(g.dice.IntN(1000))
	g.world.mu.Unlock()
	defer g.world.mu.Lock()
	time.Sleep(d)
}

func (g *group) event(what string, n *node) {
	g.world.count(what)
	g.world.note("server %d: %s", n.number, what)
}

// hello has a sentinel say whom it names, on each server that it can reach.
func (g *group) hello(i int) {
	s := g.sentinels[i]
	message := fmt.Sprintf("127.0.0.1,%d,sentinel%d,%d,main,127.0.0.1,%d,%d", 26000+i, i, s.epoch, s.names.port(), s.epoch)
	for _, c := range g.conns {
		if c.pattern == primary.HelloChannel && c.node.cutOff == s.cutOff {
			g.world.count("hellos")
			c.send("pmessage", c.pattern, c.pattern, message)
		}
	}
}

// live brings one trouble after another on the group.
func (g *group) live() {
	w := g.world
	w.mu.Lock()
	defer w.mu.Unlock()
	for g.sleep(time.Second + upTo(g.dice, 3*time.Second)); w.elapsed() < w.length-4*time.Second; g.sleep(upTo(g.dice, 8*time.Second)) {
		switch roll := g.dice.Float64(); {
		case roll < 0.15 && !w.quorum: // A quorum's server must stay away after that.
			g.restart()
		case len(g.primary.feeds) == 0 || roll < 0.2:
			g.addReplica()
		case roll < 0.4:
			g.troubleReplica(pick(g.dice, g.primary.feeds...))
		default:
			g.failOver(pick(g.dice, g.primary.feeds...))
		}
	}
}

func (g *group) addReplica() {
	if len(g.nodes) < mostNodes {
		n := g.newNode()
		g.event("replicas added", n)
		n.follow(g.primary, upTo(g.dice, 4*time.Second))
	}
}

// rejoin makes a server a replica of whichever is the primary by then.
func (g *group) rejoin(n *node, after time.Duration) {
	g.after(after, func() {
		if g.primary.down || g.primary.cutOff || n.cutOff || !n.replica && !n.down && n == g.primary {
			g.rejoin(n, time.Second)
			return
		}
		if n.down {
			n.boot()
		}
		g.event("servers rejoined", n)
		n.follow(g.primary, upTo(g.dice, time.Second))
	})
}

func (g *group) troubleReplica(f *feed) {
	switch g.dice.IntN(3) {
	case 0:
		g.event("replicas lagging", f.to)
		f.lag = upTo(g.dice, 6*time.Second)
	case 1:
		g.event("replicas stalled", f.to)
		f.stalledTo = time.Now().Add(time.Second + upTo(g.dice, 15*time.Second))
	default:
		g.event("replicas gone", f.to)
		f.to.kill()
		g.rejoin(f.to, upTo(g.dice, 15*time.Second))
	}
}

// restart has the primary come back with no data, which its replicas then copy.
func (g *group) restart() {
	n := g.primary
	g.event("empty restarts", n)
	for _, f := range n.feeds {
		g.rejoin(f.to, upTo(g.dice, 2*time.Second))
	}
	n.kill()
	g.sleep(upTo(g.dice, 2*time.Second))
	n.boot()
	n.open()
}

// failOver promotes a replica, however far behind it is. The old primary has died, has
// been cut off with one client and one sentinel, or stays within everyone's reach.
func (g *group) failOver(f *feed) {
	old, next := g.primary, f.to
	if !f.loaded {
		return
	}
	if g.dice.IntN(2) == 0 {
		g.event("replicas stalled", next)
		f.stalledTo = time.Now().Add(time.Hour)
		g.sleep(upTo(g.dice, 4*time.Second))
	}
	others := slices.DeleteFunc(slices.Clone(old.feeds), func(other *feed) bool { return other == f })
	switch g.dice.IntN(4) {
	case 0:
		g.event("primaries killed", old)
		old.kill()
	case 1:
		g.event("primaries cut off", old)
		g.partition(old, true)
	default:
		g.event("primaries left running", old)
	}
	g.sleep(upTo(g.dice, 2*time.Second))

	if len(next.stream) < len(old.stream) {
		g.world.count("promotions that lost writes")
	}
	g.event("promotions", next)
	if f.flows(old) {
		next.detach() // Otherwise the old primary does not notice, and goes on listing it.
	}
	f.stalledTo = time.Now().Add(time.Hour)
	next.promote()
	g.sleep(upTo(g.dice, time.Second))
	g.announce(next)
	for _, other := range others {
		g.rejoin(other.to, upTo(g.dice, 3*time.Second))
	}
	g.rejoin(old, pick(g.dice, time.Second, 11*time.Second, 11*time.Second))
	if old.cutOff {
		g.sleep(2*time.Second + upTo(g.dice, 12*time.Second))
		g.event("partitions healed", old)
		g.partition(old, false)
	}
}

// announce moves the address. One sentinel says so at once, and the others learn of
// it within 2 s. Where there are sentinels, one client may go on dialling the old primary.
func (g *group) announce(next *node) {
	old := g.primary
	g.event("addresses moved", next)
	g.primary, g.epoch = next, g.epoch+1
	if len(g.sentinels) == 0 {
		return
	}
	if old.cutOff || g.dice.IntN(3) == 0 {
		g.links[0].wired = old
	}
	g.inform(g.sentinels[2])
	g.hello(2)
	for _, s := range g.sentinels[:2] {
		g.after(upTo(g.dice, 2*time.Second), func() { g.inform(s) })
	}
}

func (g *group) inform(s *sentinel) {
	if !s.cutOff {
		s.names, s.epoch = g.primary, g.epoch
	}
}

// partition cuts a server, the first client and the first sentinel off from the rest,
// or joins them again.
func (g *group) partition(n *node, cut bool) {
	n.cutOff, g.links[0].cutOff = cut, cut
	if len(g.sentinels) > 0 {
		g.sentinels[0].cutOff = cut
		g.inform(g.sentinels[0])
	}
}
