// Package store runs operations on Redis although requests and replies get lost.
//
// A [Server] is the Store for one deployment. It re-sends what is safe to
// re-send, and remembers what each [Owner] may have left there, so that a release
// undoes exactly that.
package store

import (
	"context"
	"iter"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/wire"
)

// A Store runs Ops. The Ops of one call share a round trip.
type Store interface {
	// Do returns when each Op has its reply. If the deadline passes, ctx ends or
	// stop is closed first, that is the reply of the rest.
	Do(ctx context.Context, stop <-chan struct{}, deadline clock.Instant, ops []*Op)
	// Send starts the Ops and returns at once.
	Send(ops []*Op)
	// Scan yields pages of the hashes whose keys start with stem. An error comes last.
	Scan(ctx context.Context, stop <-chan struct{}, stem string) iter.Seq2[[]string, error]
	// Refuses says why a way to get a kind of lock cannot be made safe here, or returns nil.
	Refuses(verb *wire.Verb, kind string, fenced bool) error
	// Reached reports whether enough servers to grant a lock have ever answered.
	Reached() bool
	// Settled reports whether no release is on its way.
	Settled() bool
	// Close lets every goroutine end once it has nothing to send. Ops still run afterwards.
	Close()
	// Idle reports whether no goroutine is running.
	Idle() bool
}

// A Session is what the Stores of one Client share.
type Session struct {
	Clock clock.Clock
	// ID is the Client's UUID, which each of its owners starts with.
	ID string
	// Timeout is how long Redis has to answer one Op, re-sends included.
	Timeout time.Duration
	// Context gives its values to go-redis's hooks. It never ends.
	Context context.Context

	warn    func(message string, err error)
	warned  sync.Map
	process string // "<pid> <host>"
	owners  atomic.Uint64
	// The pool is not global, since an Op's channel must stay in its synctest bubble.
	ops sync.Pool
}

// NewSession starts a clock, and picks an identity. warn must not block.
func NewSession(ctx context.Context, timeout time.Duration, warn func(string, error)) *Session {
	host, _ := os.Hostname() // It is empty if unknown.
	return &Session{
		Clock: clock.New(), ID: uuid.NewString(), Timeout: timeout, Context: context.WithoutCancel(ctx), warn: warn,
		process: strconv.Itoa(os.Getpid()) + " " + strings.ReplaceAll(host, "\n", ""),
	}
}

// Warn logs a message, unless it has been logged before.
func (s *Session) Warn(message string, err error) {
	if _, before := s.warned.LoadOrStore(message, true); !before {
		s.warn(message, err)
	}
}

// NewID returns the id of a new owner.
func (s *Session) NewID() string {
	id := append(append(make([]byte, 0, 64), s.ID...), ':')
	return string(strconv.AppendUint(id, s.owners.Add(1), 10))
}

// Owns reports whether id is an owner that NewID gave out, and not a placeholder for one.
func (s *Session) Owns(id string) bool {
	return strings.HasPrefix(id, s.ID) && strings.Count(id, ":") == 1
}

// NewOp returns an Op from the pool, to which [Op.Outcome] returns it.
func (s *Session) NewOp(terms wire.Terms, key, id string) *Op {
	op, _ := s.ops.Get().(*Op)
	if op == nil {
		op = &Op{bell: clock.NewBell()}
	}
	op.session, op.Terms, op.Key, op.ID = s, terms, key, id
	return op
}

// Await waits for the replies of Ops that have been sent, as a Store's Do does.
func Await(ctx context.Context, stop <-chan struct{}, deadline clock.Instant, ops []*Op) {
	var err error
	for _, op := range ops {
		if err == nil {
			err = op.Wait(ctx, stop, deadline)
		}
		if err != nil {
			op.drop(err)
		}
	}
}
