// Package sender carries operations to one Redis deployment in batches.
//
// An idle sender transmits at once. Under load, what has piled up goes out
// together, many operations to a script call. Nothing is ever transmitted
// twice after it may have run: whether to send again is the caller's choice.
package sender

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
)

// An Op is one operation of the script. Its methods must not block.
type Op interface {
	Traits() Traits
	// Wanted reports whether the operation is still worth sending at now.
	Wanted(now clock.Instant) bool
	// Done is called exactly once for each Submit, with no lock held.
	Done(*Answer)
}

// Traits say how an operation travels.
type Traits struct {
	// Key picks the node of a cluster.
	Key string
	// Patience, if positive, puts the operation ahead of the others. It gets a
	// batch beyond the usual number once none has started for this long.
	Patience time.Duration
	// Ack asks for the replicas' acknowledgement.
	Ack bool
	// OneKey lets the operation follow its key while a slot migrates.
	OneKey bool
}

// An Answer is the outcome of one transmission.
type Answer struct {
	// Value is the script's reply to the operation, if Err is nil.
	Value any
	Err   error
	// InDoubt is set with Err if the operation may have run, or may yet.
	InDoubt bool
	// Unacked says why replicas cannot be counted on to have the operation.
	Unacked error
	// Replicated reports whether writes to this server need acknowledging.
	Replicated bool
	// Server identifies the data set that answered, or is empty if unknown.
	Server string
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

// AutoReplicas as Config.Replicas asks for one acknowledgement from a server
// that has replicas.
const AutoReplicas = -1

// Config describes a Sender.
type Config[O Op] struct {
	Clock clock.Clock
	// Script answers with one entry an operation and then, if asked to probe,
	// the text of INFO replication or "denied " and an error.
	Script Script
	// Encode appends the key count, the keys and the arguments to args. With
	// split there is one operation, and its keys must share a slot.
	Encode   func(args []any, ops []O, probe Probe, split bool) []any
	Timeout  time.Duration
	Replicas int
	// Warn is told once of each protection that the server denies.
	Warn func(message string, err error)
	// Replaced is called when another server starts to answer.
	Replaced func()
}

// A Probe says what a script call is to report on replication.
type Probe int

// The probes.
const (
	ProbeNone Probe = iota
	// ProbeNow is INFO replication. A server that has had a replica and has none
	// adds the lines psyncs and alone_ms, which may be empty.
	ProbeNow
	// ProbePast has it find out alone_ms for a client that has not been watching.
	ProbePast
)

// Script is a Lua script with its SHA-1 digest.
type Script struct{ Source, Digest string }

// A Sender is safe for concurrent use.
type Sender[O Op] struct {
	cfg     Config[O]
	single  *lane[O]   // nil on a cluster
	cluster *router[O] // nil on one server
	reached atomic.Bool

	warnInfo, warnWait sync.Once

	closed    chan struct{}
	closeOnce sync.Once
	running   atomic.Int64 // goroutines
}

// New returns a Sender. It does no I/O and starts no goroutine.
func New[O Op](rdb redis.UniversalClient, cfg Config[O]) *Sender[O] {
	s := &Sender[O]{cfg: cfg, closed: make(chan struct{})}
	if c, ok := rdb.(Cluster); ok {
		s.cluster = newRouter(s, c)
	} else {
		s.single = newLane(s, rdb)
	}
	return s
}

// Submit queues the operations and returns at once. Those bound for one server
// share a round trip.
func (s *Sender[O]) Submit(ops ...O) {
	if s.single != nil {
		s.single.submit(ops)
	} else {
		s.cluster.submit(ops)
	}
}

// Reached reports whether the script has ever been answered.
func (s *Sender[O]) Reached() bool { return s.reached.Load() }

// Node returns the cluster node that serves key, or nil if there is no cluster
// or its map is not known yet. It does no I/O.
func (s *Sender[O]) Node(key string) *redis.Client {
	if s.cluster == nil || !s.cluster.mapped.Load() {
		return nil
	}
	node, _ := s.cluster.rdb.MasterForKey(context.Background(), key) // nil on error
	return node
}

// Close lets every goroutine end once it has nothing to send. Submit still
// works afterwards.
func (s *Sender[O]) Close() {
	s.closeOnce.Do(func() { close(s.closed) })
	if s.cluster != nil {
		s.cluster.close()
	}
}

// Idle reports whether no goroutine of the Sender is running.
func (s *Sender[O]) Idle() bool { return s.running.Load() == 0 }

func (s *Sender[O]) spawn(f func()) {
	s.running.Add(1)
	go func() {
		defer s.running.Add(-1)
		f()
	}()
}
