package sender

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
)

const (
	// mostAsking is how many requests for locks may wait to be sent to one server.
	mostAsking = 100_000
	// A refuser answers refuseAtOnce requests every refuseEvery, and any whose time is nearly up.
	refuseAtOnce, refuseEvery = 100, 10 * time.Millisecond
)

// ErrOverloaded means that a request was not sent, because of how many others were waiting.
var ErrOverloaded = errors.New("overloaded")

var (
	errShed = &fault.Outage{Cause: fmt.Errorf("%w: this Client is asked for locks faster than Redis answers", ErrOverloaded)}
	// Asking again would only add to the load, so this ends the call.
	errFull = &fault.Outage{Cause: fmt.Errorf("%w: %d requests for locks are waiting to be sent", ErrOverloaded, mostAsking), Lasting: true}
)

// A refuser fails requests at a bounded rate. Callers that try again in a loop would
// otherwise take the CPU from the releases that end the overload.
type refuser struct {
	clock clock.Clock
	err   error

	mu      sync.Mutex // It guards the rest.
	waiting queue
	armed   bool
}

func (r *refuser) add(op Op) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.waiting.entries = append(r.waiting.entries, entry{op: op}); !r.armed {
		r.armed = true
		time.AfterFunc(refuseEvery, r.tick)
	}
}

func (r *refuser) tick() {
	var ops []Op
	r.mu.Lock()
	q, soon := &r.waiting, r.clock.Now().Add(clock.Grid)
	for ; q.len() > 0 && (len(ops) < refuseAtOnce || !q.entries[q.head].op.Wanted(soon)); q.head++ {
		ops = append(ops, q.entries[q.head].op)
	}
	q.compact()
	if r.armed = q.len() > 0; r.armed {
		time.AfterFunc(refuseEvery, r.tick)
	}
	r.mu.Unlock()
	finish(ops, r.err, false)
}
