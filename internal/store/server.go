package store

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/sender"
	"github.com/leasehold/leasehold/internal/wire"
)

// Config describes a Server.
type Config struct {
	Script sender.Script
	Prefix string
	// Replicas is how many must acknowledge a promise, or sender.AutoReplicas.
	Replicas int
	// Bare lets a mutex be granted without its record under load; see lua/plain.lua.
	Bare bool
	// Replaced is called when another server starts to answer.
	Replaced func()
}

// A Server is the Store for one deployment: a server, a Sentinel group or a cluster.
type Server struct {
	session *Session
	cfg     Config
	rdb     redis.UniversalClient
	sender  *sender.Sender[*request]

	traffic  traffic
	silence  silence
	releases atomic.Int64 // How many are not finished.
	closed   atomic.Bool
}

// NewServer returns a Server. It does no I/O and starts no goroutine.
func NewServer(session *Session, rdb redis.UniversalClient, cfg Config) *Server {
	s := &Server{session: session, cfg: cfg, rdb: rdb}
	s.sender = sender.New(rdb, sender.Config[*request]{
		Clock: session.Clock, Script: cfg.Script, Encode: s.encode, Timeout: session.Timeout,
		Replicas: cfg.Replicas, Warn: session.Warn, Replaced: cfg.Replaced,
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
	now, batch := s.session.Clock.Now(), make([]*request, 0, 1)
	for _, op := range ops {
		r := (*request)(op)
		r.transit = transit{server: s, began: now, sent: now, deadline: cmp.Or(r.Deadline, now.Add(s.session.Timeout))}
		if r.Verb == wire.Release {
			if s.releases.Add(1); !r.Owner.end(r) {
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
func (s *Server) Refuses(string, bool) error { return nil }

// Reached implements Store.
func (s *Server) Reached() bool { return s.sender.Reached() }

// Close implements Store.
func (s *Server) Close() {
	s.closed.Store(true)
	s.sender.Close()
}

// Idle implements Store.
func (s *Server) Idle() bool { return s.releases.Load() == 0 && s.sender.Idle() }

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

// Both read before they write, so that a busy Client's cores do not fight over the word.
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
