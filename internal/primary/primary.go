// Package primary keeps a failover from making two holders, without making any
// call wait for a replica.
//
// A new primary grants nothing for a [Grace]. A holder believes what the replicas
// may not have for only [Trust] past the last sign that its server is still the
// primary. So whoever loses a lock in a failover is told before anyone else gets it.
//
// The package is a state machine. It does no I/O and reads no clock: it is given
// reports, witnesses and the time, and it returns standings and chores.
package primary

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/wire"
)

const (
	// Trust is how long a sign that a server is the primary is believed.
	Trust = 3 * time.Second
	// Grace exceeds Trust by the 2 s that such a sign may be out of date.
	Grace = wire.Grace
	// A grant counts only with this much trust left, so that work is not begun only
	// to be stopped.
	leastTrust = 300 * time.Millisecond
	// A replica or a sentinel is forgotten once it has been missing for this long
	// from a server that was vouched for all the while.
	forgetAfter = 5 * time.Minute
)

// The reasons for which an answer, or a grant in it, does not count.
var (
	ErrDeposed = errors.New("the answer came from a former primary; the address must lead to the one that replaced it")
	ErrGrace   = errors.New("the server has just become the primary, and grants nothing for its first 5 s")
	// ErrUnvouched is wrapped with what is missing, and what an operator can do.
	ErrUnvouched = errors.New("nothing shows that the server is still the primary")
)

// A Server is one process in one spell as a primary. Its methods are safe for
// concurrent use.
type Server struct {
	trusted atomic.Int64
	durable atomic.Int64
	// usable is the time up to which a grant from it may be started on.
	usable atomic.Int64

	// The rest is guarded by Tracker.mu.
	identity
	status    status
	met       clock.Instant // When the client first met it.
	deposedAt clock.Instant
	seen      clock.Instant // When the latest report was asked for.
	route     string        // A key that leads to it.

	record     Record // What its Record is, or is about to be.
	recordKey  string
	recordText string // What its Record was in the latest report.
	edit       *Edit  // What is still to be written.
	owes       debt
	opened     string // The replication id under which it has been seen outside a grace.
	graceEnd   clock.Instant
	graceSeen  clock.Instant // When the first report of that grace was taken in.
	sharded    bool          // Its address may lead to other shards too.

	view      view
	sentinels int           // How many were counted last.
	counted   clock.Instant // When that was.
	vouched   clock.Instant
	shortFrom clock.Instant // Since when it has been vouched for while one of its Record is missing.
	present   headcount     // The most that have been seen since then.
	hellos    hellos

	marks []mark        // They are oldest first.
	wrote clock.Instant // When the latest write was answered.
	plan  plan
	spent Spent
}

// An identity is what does not change about a Server.
type identity struct {
	runID, port string
	cluster     bool
	// followed is set if it may have been a replica, and promoted if it was until lately.
	followed, promoted bool
}

type headcount struct{ replicas, sentinels int }

type status uint8

const (
	serving   status = iota
	displaced        // An unrelated server has answered at its address.
	succeeded        // A replica of it has been met as a primary.
)

// A debt is a grace that only this client knows the server to need.
type debt uint8

const (
	nothing   debt = iota
	oneGrace       // It needs one unless it has had one.
	nextGrace      // It needs one in any case.
)

// A mark says that every write answered before at lies at or before offset.
type mark struct {
	at     clock.Instant
	offset int64
}

// Trusted returns the time up to which the server's word holds without its replicas.
func (s *Server) Trusted() clock.Instant { return clock.Instant(s.trusted.Load()) }

// Durable returns a time such that every recorded replica has each write that was
// answered before it. It is clock.Never while the server is alone.
func (s *Server) Durable() clock.Instant { return clock.Instant(s.durable.Load()) }

// Usable reports whether work may start now on a grant from this server.
func (s *Server) Usable(now clock.Instant) bool { return now < clock.Instant(s.usable.Load()) }

// vouch takes in a sign that the server was the primary at that time.
func (s *Server) vouch(at clock.Instant) {
	if s.status != serving || at <= s.vouched {
		return
	}
	if at.Sub(s.vouched) > 2*Trust {
		s.shortFrom = 0
	}
	s.vouched = at
	s.excuse(at)
	s.publish()
}

// excuse extends the trust for holds that exist already. Unlike vouch, it allows no new grant.
func (s *Server) excuse(at clock.Instant) {
	s.trusted.Store(int64(max(s.Trusted(), clock.SafeUntil(at, Trust))))
}

// closed reports whether the server is in a grace, or is about to be given one.
func (s *Server) closed() bool {
	return s.graceEnd != 0 || s.edit != nil && s.edit.Grace == StartGrace
}

// publish works out what Usable says.
func (s *Server) publish() {
	var until clock.Instant
	switch {
	case s.status != serving || s.closed():
	case s.record.Replicas == 0:
		until = clock.Never
	case s.vouched != 0:
		until = clock.SafeUntil(s.vouched, Trust-leastTrust)
	}
	s.usable.Store(int64(until))
}

// depose ends all belief in the server. What it was trusted for runs out.
func (s *Server) depose(why status, now clock.Instant) {
	if s.status == serving {
		s.deposedAt = now
	}
	s.status, s.edit = max(s.status, why), nil
	s.durable.Store(int64(min(s.Durable(), now)))
	s.publish()
}

// advance takes in how far the server and its replicas had got, in a report that
// was asked for at sent.
func (s *Server) advance(v view, sent clock.Instant) {
	const every, most = 20 * time.Millisecond, 256
	if s.record.Replicas == 0 {
		s.marks = nil
		s.durable.Store(int64(clock.Never))
		return
	}
	if n := len(s.marks); n == 0 || sent.Sub(s.marks[n-1].at) >= every {
		s.marks = append(s.marks[:min(n, most-1)], mark{sent, v.offset})
	}
	durable, reached := s.Durable(), v.replicated(s.record.Replicas)
	if durable == clock.Never {
		durable = 0 // What it wrote while alone was known to be durable at once.
	}
	for len(s.marks) > 0 && s.marks[0].offset <= reached {
		durable, s.marks = max(durable, s.marks[0].at), s.marks[1:]
	}
	s.durable.Store(int64(durable))
}
