package store

import (
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/goredis"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/wire"
	"github.com/leasehold/leasehold/internal/witness"
)

// notify acts on what a report has brought about.
func (s *Server) notify(e primary.Events) {
	if e.Chores {
		s.tendAt(0)
	}
	if e.Replaced {
		s.cfg.Replaced()
	}
	s.cfg.Spent(e.Spent.Grace, e.Spent.NoReplica)
	policy, limit := primary.Field(e.Met, "maxmemory_policy"), primary.Field(e.Met, "maxmemory")
	if policy != "" && policy != "noeviction" && limit != "0" {
		s.session.Warn("the server may evict locks when its memory is full, and each then has two holders; "+
			"set maxmemory-policy to noeviction", errors.New("maxmemory-policy is "+policy))
	}
}

// tendAt has tend run no later than at.
func (s *Server) tendAt(at clock.Instant) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at >= s.armed || s.ctx.Err() != nil {
		return
	}
	s.armed = at
	if d := at.Sub(s.session.Clock.Now()); s.timer == nil {
		s.timer = time.AfterFunc(d, s.tend)
	} else {
		s.timer.Reset(d)
	}
}

// tend starts the I/O that the Tracker asks for, and looks after the release log.
// It runs only while a write is not durable yet, a server's record is still to be
// written, or a grace may end early.
func (s *Server) tend() {
	s.mu.Lock()
	s.armed = clock.Never
	s.mu.Unlock()
	now := s.session.Clock.Now()
	chores, next := s.tracker.Chores(now)
	for _, chore := range chores {
		switch chore.Task {
		case primary.Look:
			s.run(chore, wire.Terms{Verb: wire.Look})
		case primary.Write:
			s.write(chore, chore.Edit)
		case primary.Dial:
			s.sender.Go(func() { s.dial(chore) })
		case primary.Listen:
			s.sender.Go(func() { s.listen(chore) })
		case primary.Compare:
			for _, addr := range chore.Addrs {
				s.sender.Go(func() { s.compare(chore, addr) })
			}
		}
	}
	lost, more := s.log.sweep(s.tracker.Abandoned)
	if len(lost) > 0 {
		s.sender.Go(func() { s.replay(lost) })
	}
	if more {
		next = min(next, now.Add(2*clock.Grid))
	}
	s.tendAt(next)
}

// run sends a verb of lua/record.lua. The report that comes with it is what counts.
func (s *Server) run(chore primary.Chore, terms wire.Terms) {
	const patience = 400 * time.Millisecond
	terms.Shape, terms.Weight = wire.Shape{Kind: wire.Mutex, Size: 1}, 1
	op := s.session.NewOp(terms, chore.Route, "")
	op.Patience, op.Deadline = patience, s.session.Clock.Now().Add(patience)
	op.Then = func(op *Op) {
		switch reply := op.Outcome(); {
		case reply.Err == nil && reply.From != chore.Server:
			s.tracker.Bypassed(chore.Server)
		case reply.Err != nil && terms.Verb == wire.Edit && !Findable(reply.Err):
			s.session.Warn("the server's record cannot be written, so it grants nothing after a failover", reply.Err)
		}
	}
	s.Send(Append(nil, op))
}

func (s *Server) write(chore primary.Chore, e primary.Edit) {
	s.run(chore, wire.Terms{Verb: wire.Edit, Other: string(e.Grace), Label: e.From + "\n" + e.To + "\n" + e.Key})
}

// plain returns the go-redis client whose settings lead to the chore's server.
func (s *Server) plain(chore primary.Chore) (*redis.Client, bool) {
	rdb, _ := s.Home(chore.Route)
	return goredis.As[*redis.Client](rdb)
}

func (s *Server) dial(chore primary.Chore) {
	rdb, ok := s.plain(chore)
	if !ok || chore.Sharded {
		s.tracker.Assume(chore.Server)
		s.session.Warn("a replica is away, and a primary that has been replaced but still answers would go unnoticed",
			errors.New("no new connection can be made to it, since a proxy shards or the client's type is unknown"))
		return
	}
	if chore.Uncounted {
		s.session.Warn("a replica is away and sentinels cannot be heard, so a primary that they have replaced may go unnoticed; "+
			"allow PUBSUB NUMSUB, and PSUBSCRIBE on "+primary.HelloChannel, witness.ErrDenied)
	}
	at := s.session.Clock.Now()
	if info, err := witness.Info(s.ctx, rdb, rdb.Options().Addr, s.session.Timeout, "replication"); err == nil {
		s.tracker.Dialled(chore.Server, info, at, s.session.Clock.Now())
	}
}

func (s *Server) listen(chore primary.Chore) {
	hear := func(message string, at clock.Instant) bool {
		s.tracker.Deaf(chore.Server, false)
		return s.tracker.Hello(chore.Server, message, at)
	}
	for s.tracker.Hello(chore.Server, "", 0) {
		rdb, _ := s.Home(chore.Route)
		pause := clock.Grid
		if err := witness.Hellos(s.ctx, rdb, s.session.Clock, hear); errors.Is(err, witness.ErrDenied) {
			s.tracker.Deaf(chore.Server, true)
			pause = 5 * time.Second
		}
		select {
		case <-time.After(pause):
		case <-s.ctx.Done():
			return
		}
	}
}

func (s *Server) compare(chore primary.Chore, addr string) {
	rdb, ok := s.plain(chore)
	if !ok {
		return
	}
	info, err := witness.Info(s.ctx, rdb, addr, s.session.Timeout, "server", "replication")
	if edit, lossless := s.tracker.Compared(chore.Server, info); err == nil && lossless {
		s.write(chore, edit)
	}
}
