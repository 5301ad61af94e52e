package store

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/sender"
	"github.com/leasehold/leasehold/internal/wire"
)

// Config describes a Server.
type Config struct {
	Script sender.Script
	Layout wire.Layout
	Prefix string
	// Replicas is how many must acknowledge a promise, or sender.AutoReplicas.
	Replicas int
	// Bare lets a mutex be granted without its record under load; see lua/first.lua.
	Bare bool
	// Replaced is called when another server starts to answer.
	Replaced func()
	// Notice is given a notice that has come with a reply.
	Notice func(payload string)
	// Spent is told of more time that a server has spent in a grace, or with a replica away.
	Spent func(grace, noReplica time.Duration)
}

// A Server is the Store for one deployment: a server, a Sentinel group or a cluster.
type Server struct {
	session *Session
	cfg     Config
	rdb     redis.UniversalClient
	sender  *sender.Sender
	tracker *primary.Tracker
	ctx     context.Context // It ends at Close.
	cancel  context.CancelFunc

	silence  silence
	releases atomic.Int64 // How many are not finished.
	log      releaseLog

	mu    sync.Mutex // It guards the timer of tend.
	timer *time.Timer
	armed clock.Instant
}

// NewServer returns a Server. It does no I/O and starts no goroutine.
func NewServer(session *Session, rdb redis.UniversalClient, cfg Config) *Server {
	s := &Server{session: session, cfg: cfg, rdb: rdb, tracker: primary.NewTracker(), armed: clock.Never}
	s.ctx, s.cancel = context.WithCancel(session.Context)
	s.sender = sender.New(rdb, sender.Config{
		Clock: session.Clock, Context: session.Context, Timeout: session.Timeout, Process: session.process, Warn: session.Warn,
		Script: cfg.Script, Layout: cfg.Layout, Prefix: cfg.Prefix, Bare: cfg.Bare, Replicas: cfg.Replicas,
		Tracker: s.tracker, Notify: s.notify,
	})
	return s
}

// Do implements Store.
func (s *Server) Do(ctx context.Context, stop <-chan struct{}, deadline clock.Instant, ops []*Op) {
	for _, op := range ops {
		op.Deadline = deadline
	}
	s.Send(ops)
	Await(ctx, stop, deadline, ops)
}

// Send implements Store.
func (s *Server) Send(ops []*Op) {
	now, batch := s.session.Clock.Now(), make([]sender.Op, 0, 1)
	for _, op := range ops {
		r := (*request)(op)
		r.transit = transit{server: s, began: now, sent: now, deadline: cmp.Or(r.Deadline, now.Add(s.session.Timeout))}
		if r.Verb == wire.Release {
			if s.releases.Add(1); r.Owner != nil && !r.Owner.end(r) {
				continue
			}
		} else if r.Flags.Has(wire.First) {
			r.Owner.depart(r)
		}
		batch = append(batch, r)
	}
	if len(batch) > 0 {
		s.silence.asked(now)
		s.sender.Submit(batch...)
	}
}

// Refuses implements Store. One server offers every kind.
func (s *Server) Refuses(*wire.Verb, string, bool) error { return nil }

// Reached implements Store.
func (s *Server) Reached() bool { return s.sender.Reached() }

// Close implements Store.
func (s *Server) Close() {
	s.cancel()
	s.sender.Close()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer != nil {
		s.timer.Stop()
	}
}

// Idle implements Store.
func (s *Server) Idle() bool { return s.sender.Idle() }

// Settled implements Store.
func (s *Server) Settled() bool { return s.releases.Load() == 0 }

// Home returns the client through which to hear of the lock at key, and whether
// that is one node of a cluster. It does no I/O.
func (s *Server) Home(key string) (rdb redis.UniversalClient, node bool) {
	if node := s.sender.Node(key); node != nil {
		return node, true
	}
	return s.rdb, false
}

// Silence returns the time since the server was asked, with no answer to anything since.
func (s *Server) Silence(now clock.Instant) time.Duration {
	return now.Sub(cmp.Or(clock.Instant(s.silence.since.Load()), now))
}

type silence struct{ since atomic.Int64 }

// asked and answered read before they write, so that a busy Client's cores do not
// contend for the cache line.
func (s *silence) asked(now clock.Instant) {
	if s.since.Load() == 0 {
		s.since.CompareAndSwap(0, int64(now))
	}
}

func (s *silence) answered() {
	if s.since.Load() != 0 {
		s.since.Store(0)
	}
}
