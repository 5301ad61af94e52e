// Package quorum is a Store over several independent servers, of which a majority decides.
package quorum

import (
	"context"
	"errors"
	"iter"
	"slices"

	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// A Quorum is safe for concurrent use.
type Quorum struct {
	session *store.Session
	servers []*store.Server
}

// New returns the Quorum of three or more servers.
func New(session *store.Session, servers []*store.Server) *Quorum {
	return &Quorum{session: session, servers: servers}
}

func (q *Quorum) majority() int { return len(q.servers)/2 + 1 }

// Send implements store.Store.
func (q *Quorum) Send(ops []*store.Op) { q.send(ops) }

func (q *Quorum) send(ops []*store.Op) []*ballot {
	now, ballots := q.session.Clock.Now(), make([]*ballot, len(ops))
	for i, op := range ops {
		ballots[i] = q.newBallot(op, now)
	}
	for i, server := range q.servers {
		var parts []*store.Op
		for _, b := range ballots {
			parts = store.Append(parts, &b.parts[i])
		}
		server.Send(parts)
	}
	return ballots
}

// Scan implements store.Store. A lock that a majority holds is on any majority,
// so a minority may fail. It remembers the keys that it has yielded.
func (q *Quorum) Scan(ctx context.Context, stop <-chan struct{}, stem string) iter.Seq2[[]string, error] {
	return func(yield func([]string, error) bool) {
		seen, spare := map[string]bool{}, len(q.servers)-q.majority()
		again := func(key string) bool {
			was := seen[key]
			seen[key] = true
			return was
		}
		for _, server := range q.servers {
			for keys, err := range server.Scan(ctx, stop, stem) {
				if errors.Is(err, fault.ErrUnavailable) && spare > 0 {
					spare--
				} else if !yield(slices.DeleteFunc(keys, again), err) || err != nil {
					return
				}
			}
		}
	}
}

// Refuses implements store.Store.
func (q *Quorum) Refuses(_ *wire.Verb, kind string, fenced bool) error {
	switch {
	case kind != wire.Mutex:
		return fault.Invalid("a quorum has only mutexes, since its servers need not agree on who shares a %s; use New", kind)
	case fenced:
		return fault.Invalid("a quorum has no single counter for Fenced; use New")
	}
	return nil
}

// Reached implements store.Store.
func (q *Quorum) Reached() bool { return q.count((*store.Server).Reached) >= q.majority() }

// Idle implements store.Store.
func (q *Quorum) Idle() bool { return q.count((*store.Server).Idle) == len(q.servers) }

// Settled implements store.Store.
func (q *Quorum) Settled() bool { return q.count((*store.Server).Settled) == len(q.servers) }

// Close implements store.Store.
func (q *Quorum) Close() {
	for _, server := range q.servers {
		server.Close()
	}
}

func (q *Quorum) count(is func(*store.Server) bool) (n int) {
	for _, server := range q.servers {
		if is(server) {
			n++
		}
	}
	return n
}
