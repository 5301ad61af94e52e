package primary

import (
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

const (
	// lookEvery is how often a server is asked for a report while something depends on it.
	lookEvery = 400 * time.Millisecond
	// dialEvery leaves most of the trust for a dial that is slow.
	dialEvery = 800 * time.Millisecond
	// shunFor is how long connections to a server are dropped before it is heard again.
	shunFor = time.Second
)

// A plan has the times at which a server's chores are next due.
type plan struct {
	look, write, dial, compare clock.Instant
	listening                  bool
	deaf                       bool // Listening to its sentinels is denied.
	shunUntil                  clock.Instant
	unvouched                  clock.Instant // Since when grants have lacked a witness.
}

// A Task is a kind of Chore.
type Task uint8

// The tasks.
const (
	// Look runs the script, for its Report.
	Look Task = iota
	// Write applies the Edit.
	Write
	// Dial opens a new connection to the address, and tells Dialled where it leads.
	Dial
	// Listen tells Hello what the sentinels say, for as long as that returns true.
	Listen
	// Compare asks the replicas at Addrs who they are, and tells Compared.
	Compare
)

// A Chore is I/O that the Tracker needs done.
type Chore struct {
	Task   Task
	Server *Server
	// Route is a key that leads to the server.
	Route string
	Edit  Edit
	Addrs []string
	// Uncounted is set on a Dial if the server may have sentinels that cannot be heard.
	Uncounted bool
	// Sharded is set on a Dial if a new connection may lead to any shard, and so shows nothing.
	Sharded bool
}

// busy reports whether anything depends on hearing more of the server.
func (s *Server) busy() bool {
	return s.status == serving && (s.edit != nil || s.mayBeLossless() || s.wrote != 0 && s.wrote >= s.Durable())
}

// listens and dials say which witness vouches for the server while a replica is away.
func (s *Server) listens() bool { return !s.cluster && s.record.Sentinels > 0 && !s.plan.deaf }
func (s *Server) dials() bool   { return !s.cluster && !s.listens() && s.record.Replicas > 0 }

// Chores returns what is due, and when to call it again; that is clock.Never if
// nothing depends on any server. A chore that fails simply falls due again.
func (t *Tracker) Chores(now clock.Instant) (chores []Chore, next clock.Instant) {
	t.mu.Lock()
	defer t.mu.Unlock()
	next = clock.Never
	// due reports whether a task's time has come, and if so plans it anew.
	due := func(at *clock.Instant, notBefore clock.Instant, every time.Duration) bool {
		*at = max(*at, notBefore)
		is := *at <= now
		if is {
			*at = now.Add(every)
		}
		next = min(next, *at)
		return is
	}
	for id, s := range t.servers {
		if id != s.view.id || !s.busy() {
			continue
		}
		add := func(c Chore) {
			c.Server, c.Route = s, s.route
			chores = append(chores, c)
		}
		p, step := &s.plan, lookEvery
		if s.mayBeLossless() {
			step = s.graceStep(now)
			if len(s.view.replicas) > 0 && due(&p.compare, 0, step) {
				add(Chore{Task: Compare, Addrs: s.record.Addrs})
			}
		}
		if s.edit != nil && due(&p.write, 0, lookEvery) {
			add(Chore{Task: Write, Edit: *s.edit})
		}
		if due(&p.look, s.seen.Add(step), step) {
			add(Chore{Task: Look})
		}
		if s.listens() && !p.listening {
			p.listening = true
			add(Chore{Task: Listen})
		}
		// A server whose replicas follow is vouched for by each report, so it is never dialled.
		if s.dials() && s.lacksReplica() && due(&p.dial, s.lapsing(), lookEvery) {
			add(Chore{Task: Dial, Uncounted: p.deaf || s.sentinels < 0, Sharded: s.sharded})
		}
	}
	t.tending = next != clock.Never
	return chores, next
}

// lapsing is when the server's last sign is old enough to need another.
func (s *Server) lapsing() clock.Instant {
	if s.vouched == 0 {
		return 0
	}
	return s.vouched.Add(dialEvery)
}

// Dialled takes in the INFO replication of a connection that was dialled at that time.
func (t *Tracker) Dialled(s *Server, info string, at, now clock.Instant) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case Field(info, "role") != "master":
	case t.servers[Field(info, "master_replid")] == s:
		s.vouch(at)
	default:
		// Only old connections still lead to it. Dropping them brings the client to the other.
		s.plan.shunUntil = now.Add(shunFor)
	}
}

// Assume vouches for a server that the client has no way to dial.
func (t *Tracker) Assume(s *Server) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.vouch(s.seen)
}

// Compared takes in the INFO of one of the server's replicas. If that is the former
// primary, and it joined by a partial resync, then it had nothing that this one
// lacks and it grants no more. Compared then returns the Edit that ends the grace.
func (t *Tracker) Compared(s *Server, info string) (Edit, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	lossless := s.mayBeLossless() && Field(info, "run_id") == s.record.Former && Field(info, "role") == "slave" &&
		Field(info, "master_replid") == s.view.id && Field(info, "master_replid2") == s.view.formerID
	record := s.record
	record.Former = ""
	return Edit{Key: s.recordKey, From: s.recordText, To: record.String(), Grace: EndGrace}, lossless
}

// Bypassed takes in that the server's route now leads to another, so that there is
// no way to ask it for more.
func (t *Tracker) Bypassed(s *Server) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s.wrote, s.edit, s.graceEnd = 0, nil, 0
}

// Abandoned reports whether the server's recent writes may be lost: they are not
// durable, and nothing more will be heard of them.
func (t *Tracker) Abandoned(s *Server) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return s.status != serving || s.wrote == 0
}
