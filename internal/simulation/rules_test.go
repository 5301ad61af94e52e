package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/leasehold/leasehold/internal/wire"
)

// A rule is a property that every run must keep.
type rule string

const (
	ruleExclusion rule = "those who believe that they hold fit in the lock together"
	ruleTokens    rule = "tokens rise with each owner, and stay through re-entry and hand-over"
	ruleEnded     rule = "an owner that a server has seen released or replaced never comes back there"
	ruleReleased  rule = "a released lock that a failover brings back does not stay"
	ruleExpiry    rule = "every key expires, but for a primary's record"
	ruleErrors    rule = "calls fail only as a faulty network explains"

	// A failover may lose any write, so these hold only without one.
	ruleBacked  rule = "Redis keeps a seat for as long as its holder relies on it"
	ruleMinHold rule = "nobody enters on a seat that MinHold keeps"
	ruleDepth   rule = "Redis shows the depth last confirmed"
	ruleTicket  rule = "a ticket resumes once"
)

// replayWithin is how long a Client that has met the new primary, and whose link is
// sound, may take to release there again.
const replayWithin = 3 * time.Second

// A seat is one grant, through all its hand-overs.
type seat struct {
	names     []string
	weight    int
	token     int64
	keptUntil time.Duration // It goes by the servers' clock.
}

// A release is an Unlock that has returned nil.
type release struct {
	by *actor
	at time.Time
}

func (w *world) violate(r rule, format string, args ...any) {
	w.log.mu.Lock()
	_, known := w.log.broken[r]
	if !known {
		w.log.broken[r] = fmt.Sprintf("%s, at %v: ", w.kind, w.elapsed()) + fmt.Sprintf(format, args...)
	}
	w.log.mu.Unlock()
	if !known {
		w.note("BROKEN: %s", r)
	}
}

// inspect reads a server's locks, and returns its keys that expire. It runs the script
// itself, since Client.Inspect may sleep and the clock has to stand still. Like all
// below, it is called with w.mu held.
func (w *world) inspect(n *node) []any {
	terms := wire.Terms{Verb: wire.Inspect, Shape: wire.Shape{Kind: wire.Mutex, Size: 1}, Weight: 1}
	var keys []string
	args := []any{"", "0", prefix, "", "", 0}
	for _, name := range w.names {
		keys, args = append(keys, keyOf(name)), append(args, "", terms.Text())
	}
	x, err := w.engine.execute(n, keys, args)
	if err != nil {
		w.violate(ruleErrors, "inspect: %v", err)
		return nil
	}
	for _, key := range x.immortal {
		if !w.failovers || key != prefix+"leasehold-primary:{0}" {
			w.violate(ruleExpiry, "no expiry on %v", key)
		}
	}
	n.locks, n.locksAt = map[string][]wire.Record{}, w.now().Truncate(time.Millisecond)
	for i, key := range keys {
		var r wire.Reply
		if r.Decode(wire.Inspect, x.reply.([]any)[i]); r.Err != nil {
			w.violate(ruleErrors, "inspect: %v", r.Err)
		} else if r.Lock != nil {
			n.locks[key] = r.Lock.Owners
		}
	}
	return x.found
}

// checkOwners looks for owners that should be gone from a server.
func (w *world) checkOwners(n *node) {
	for _, owners := range n.locks {
		for _, o := range owners {
			if o.PID == 0 {
				w.count("bare grants seen")
			}
			if o.Depth > 0 && w.now() >= n.locksAt+o.Remaining {
				continue
			}
			if n.ended[o.Owner] {
				w.violate(ruleEnded, "%s is back, at depth %d", o.Owner, o.Depth)
			}
			if r, ok := w.released[o.Owner]; ok && o.Depth > 0 && !w.quorum && n == n.group.primary {
				w.count("released locks seen again")
				l := r.by.links[0]
				if met, ok := l.met[n.id]; ok && time.Since(latest(r.at, met, l.troubled)) > replayWithin {
					w.violate(ruleReleased, "%s of actor %d is still there", o.Owner, r.by.index)
				}
			}
		}
	}
}

// checkBeliefs compares what the actors believe with the locks, and returns the
// seats that they rely on.
func (w *world) checkBeliefs() (relied []*seat) {
	for _, a := range w.actors {
		until, believes := a.believes()
		if !believes {
			continue
		}
		if relied = append(relied, a.seat); !w.failovers {
			for key, owner := range a.owners {
				w.checkBacking(a, key, owner, until)
			}
		}
	}
	for _, name := range w.names {
		if weight := weigh(relied, name); weight > w.size {
			w.violate(ruleExclusion, "the holders of %s weigh %d of %d", name, weight, w.size)
		}
	}
	return relied
}

// checkBacking checks that most servers show what an actor believes of one name.
func (w *world) checkBacking(a *actor, key, owner string, until time.Time) {
	backed, deep := 0, 0
	for _, g := range w.groups {
		for _, o := range g.primary.locks[key] {
			if o.Owner == owner && o.Depth > 0 && w.clock(until) <= g.primary.locksAt+o.Remaining {
				backed++
			}
			if o.Owner == owner && o.Depth == a.depth {
				deep++
			}
		}
	}
	switch majority := len(w.groups)/2 + 1; {
	case backed < majority:
		w.violate(ruleBacked, "%d servers keep %s for actor %d for as long as it believes", backed, key, a.index)
	case a.depth != 0 && deep < majority:
		w.violate(ruleDepth, "actor %d is at depth %d of %s, and %d servers say so", a.index, a.depth, key, deep)
	}
}

func weigh(seats []*seat, name string) (weight int) {
	for _, s := range seats {
		if slices.Contains(s.names, name) {
			weight += s.weight
		}
	}
	return weight
}

// enter checks the rules as an actor starts to rely on a seat.
func (w *world) enter(entered *seat) {
	relied := w.checkBeliefs()
	if !slices.Contains(w.seats, entered) {
		w.seats = append(w.seats, entered)
	}
	kept := slices.DeleteFunc(slices.Clone(w.seats), func(s *seat) bool { return w.now() >= s.keptUntil || slices.Contains(relied, s) })
	for _, name := range w.names {
		if weight, more := weigh(relied, name), weigh(kept, name); !w.failovers && weight <= w.size && weight+more > w.size {
			w.violate(ruleMinHold, "the holders of %s weigh %d of %d, and %d more is kept", name, weight, w.size, more)
		}
	}
}
