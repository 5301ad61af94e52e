// Package sender carries operations to one Redis deployment in batches.
//
// An idle sender transmits at once. Under load, what has piled up goes out
// together, many operations to a script call. Nothing is ever transmitted twice
// after it may have run: whether to send again is the caller's choice. Each answer
// comes with the standing of the server that gave it.
package sender

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/goredis"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/wire"
)

// An Op is one operation of the script. Its methods must not block.
type Op interface {
	// Outgoing returns what to send. It does not change until Done.
	Outgoing() *Message
	// Wanted reports whether the operation is still worth sending at now.
	Wanted(now clock.Instant) bool
	// Done is called exactly once for each Submit, with no lock held.
	Done(*Answer)
}

// A Message is one verb on one key, and how it travels.
type Message struct {
	wire.Terms
	Key, ID string
	// Patience, if positive, puts the message ahead of all others. It gets a batch
	// beyond the usual number once none has started for this long.
	Patience time.Duration
	// Awaited has the replicas waited for, briefly, although its verb does not ask for that.
	Awaited bool

	alone bool // It must have a call of its own.
}

// An Answer is the outcome of one transmission.
type Answer struct {
	// Value is the script's reply to the operation, if Err is nil.
	Value any
	Err   error
	// InDoubt is set with Err if the operation may have run, or may yet.
	InDoubt bool

	Standing primary.Standing
	// Acked is set if every recorded replica has acknowledged the operation.
	Acked bool
	// Unacked says why a promise does not count, where it needs an acknowledgement.
	Unacked error
	// NeedsAcks is set if only acknowledgements protect this server's promises.
	NeedsAcks bool
}

var (
	// ErrTimeout means that Redis did not answer in time.
	ErrTimeout = errors.New("no answer in time")
	// ErrUnacked means that too few replicas acknowledged a write.
	ErrUnacked = errors.New("not acknowledged by a replica")
	// ErrAckSkipped means that replicas came to light only with the answer.
	// Sending the operation again gets it acknowledged.
	ErrAckSkipped = errors.New("sent before the server's replicas were known")
)

// AutoReplicas as Config.Replicas relies on grace and trust, and not on acknowledgements.
const AutoReplicas = -1

// Config describes a Sender.
type Config struct {
	Clock clock.Clock
	// Context gives its values to go-redis's hooks.
	Context context.Context
	Timeout time.Duration
	Script  Script
	Layout  wire.Layout
	Prefix  string
	// Process is "<pid> <host>".
	Process string
	// Bare lets a mutex be granted without its record under load; see lua/first.lua.
	Bare bool
	// Replicas is how many must acknowledge a promise, or AutoReplicas. With 0 the
	// Tracker is not used.
	Replicas int
	Tracker  *primary.Tracker
	// Notify is told what a report has brought about, with no lock held.
	Notify func(primary.Events)
	// Warn is told of each protection that the server does not allow, and logs each message once.
	Warn func(message string, err error)
}

// Script is a Lua script with its SHA-1 digest.
type Script struct{ Source, Digest string }

// A Sender is safe for concurrent use.
type Sender struct {
	cfg     Config
	single  *lane   // It is nil on a cluster.
	cluster *router // It is nil on one server.
	traffic traffic
	clocks  atomic.Pointer[clocks]
	reached atomic.Bool
	// The arguments that are the same in every call are boxed once.
	digest, prefix, process any

	closeOnce sync.Once
	running   atomic.Int64 // How many goroutines it has.
}

// New returns a Sender. It does no I/O and starts no goroutine.
func New(rdb redis.UniversalClient, cfg Config) *Sender {
	s := &Sender{cfg: cfg, digest: cfg.Script.Digest, prefix: cfg.Prefix, process: cfg.Process}
	if c, ok := goredis.As[Cluster](rdb); ok {
		s.cluster = newRouter(s, c)
	} else {
		s.single = newLane(s, rdb, unproved)
	}
	return s
}

// Submit queues the operations and returns at once. Those bound for one server
// share a round trip.
func (s *Sender) Submit(ops ...Op) {
	if s.single != nil {
		s.single.submit(ops)
	} else {
		s.cluster.submit(ops)
	}
}

// Reached reports whether the script has ever been answered.
func (s *Sender) Reached() bool { return s.reached.Load() }

// Node returns the cluster node that serves key, or nil if there is no cluster
// or its map is not known yet. It does no I/O.
func (s *Sender) Node(key string) *redis.Client {
	if s.cluster == nil || !s.cluster.mapped.Load() {
		return nil
	}
	node, _ := s.cluster.rdb.MasterForKey(context.Background(), key) // It is nil on error.
	return node
}

// Close lets every goroutine end once it has nothing to send. Submit still
// works afterwards.
func (s *Sender) Close() {
	s.closeOnce.Do(func() {
		if s.single != nil {
			s.single.close()
		} else {
			s.cluster.close()
		}
	})
}

// Idle reports whether no goroutine of the Sender is running.
func (s *Sender) Idle() bool { return s.running.Load() == 0 }

// Go runs f in a goroutine that Idle counts.
func (s *Sender) Go(f func()) {
	s.running.Add(1)
	go func() {
		defer s.running.Add(-1)
		f()
	}()
}
