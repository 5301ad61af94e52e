package sender

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
)

const (
	// maxInFlight leaves room for overdue renewals in go-redis's pipeline pool of 10.
	maxInFlight = 8
	// A batch of this size keeps Redis and the client working side by side.
	// Batches grow towards maxBatch only behind a backlog.
	usualBatch = 128
	maxBatch   = 1024
)

// A lane batches the operations for one server.
type lane[O Op] struct {
	sender   *Sender[O]
	rdb      redis.UniversalClient
	asking   bool // each call follows an ASK redirection
	replicas replication
	split    atomic.Bool // one script call an operation
	loaded   atomic.Bool // the server is thought to have the script
	wake     chan struct{}

	mu             sync.Mutex // guards the rest
	urgent, normal backlog[O]
	slots          int // workers that are sending or about to
	ready          int // those of them that are about to take a batch
	parked         int // idle workers, waiting on wake
	lastStart      time.Time
}

func newLane[O Op](s *Sender[O], rdb redis.UniversalClient) *lane[O] {
	l := &lane[O]{sender: s, rdb: rdb, wake: make(chan struct{}, maxInFlight)}
	// A WAIT that outlasts go-redis's read timeout would fail the whole pipeline.
	l.replicas.timeout = min(s.cfg.Timeout/2, time.Second)
	if c, ok := rdb.(interface{ Options() *redis.Options }); ok && c.Options().ReadTimeout > 0 {
		l.replicas.timeout = min(l.replicas.timeout, c.Options().ReadTimeout/2)
	}
	l.replicas.fixed, l.replicas.histories = s.cfg.Replicas, map[string]*history{}
	return l
}

func (l *lane[O]) submit(ops []O) {
	var patience time.Duration
	l.mu.Lock()
	for i, op := range ops {
		if p := op.Traits().Patience; p > 0 {
			patience = p
			l.urgent.push(op, false)
		} else {
			l.normal.push(op, i > 0)
		}
	}
	if l.ready == 0 && (l.slots < maxInFlight || patience > 0 && time.Since(l.lastStart) >= patience) {
		l.summon()
	}
	l.mu.Unlock()
}

// summon gives a slot to a worker. l.mu is held.
func (l *lane[O]) summon() {
	l.slots++
	l.ready++
	if l.parked > 0 {
		l.parked--
		l.wake <- struct{}{}
	} else {
		l.sender.spawn(l.work)
	}
}

// next returns the next batch, after idling if there is none. It returns false
// when the worker is to end.
func (l *lane[O]) next(batch []O) ([]O, bool) {
	for {
		l.mu.Lock()
		l.ready--
		size := min(max(usualBatch, (l.urgent.len()+l.normal.len())/maxInFlight), maxBatch)
		batch = l.normal.take(l.urgent.take(batch, size), size)
		if len(batch) > 0 {
			l.lastStart = time.Now()
			if l.ready == 0 && l.slots < maxInFlight && l.urgent.len()+l.normal.len() > 0 {
				l.summon()
			}
			l.mu.Unlock()
			return batch, true
		}
		l.slots--
		if l.parked+len(l.wake) >= maxInFlight {
			l.mu.Unlock()
			return nil, false
		}
		l.parked++
		l.mu.Unlock()
		if !l.park() {
			return nil, false
		}
	}
}

func (l *lane[O]) park() (summoned bool) {
	select {
	case <-l.wake:
		return true
	case <-l.sender.closed:
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	select {
	case <-l.wake:
		return true
	default:
		l.parked--
		return false
	}
}

// work sends batches until the Sender is closed, or until one goes unanswered.
// go-redis cannot interrupt a read, so a timer then fails the batch and passes
// the slot on, and this goroutine ends when the read does.
func (l *lane[O]) work() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	w := watch[O]{timeout: l.sender.cfg.Timeout, overdue: func(ops []O) {
		cancel()
		l.mu.Lock()
		l.slots--
		l.summon()
		l.mu.Unlock()
		l.suspect()
		for _, op := range ops {
			op.Done(&Answer{Err: ErrTimeout, InDoubt: true})
		}
	}}
	defer w.stop()

	var batch []O
	for ok := true; ok; {
		if batch, ok = l.next(batch[:0]); !ok {
			return
		}
		var x *exchange[O]
		if batch = wanted(batch, l.sender.cfg.Clock.Now()); len(batch) > 0 {
			x = l.prepare(ctx, batch)
			w.begin(batch)
			_, _ = x.pipe.Exec(ctx) // each command carries its own error
			if !w.end() {
				return
			}
		}
		l.mu.Lock()
		l.ready++
		l.mu.Unlock()
		if x != nil {
			x.deliver()
		}
		if len(batch) > 1 {
			// The callers just answered are about to submit again: let them.
			runtime.Gosched()
		}
		clear(batch)
	}
}

// wanted fails the operations that nobody waits for any more, and returns the rest.
func wanted[O Op](batch []O, now clock.Instant) []O {
	kept := batch[:0]
	for _, op := range batch {
		if op.Wanted(now) {
			kept = append(kept, op)
		} else {
			op.Done(&Answer{Err: ErrTimeout})
		}
	}
	clear(batch[len(kept):])
	return kept
}

// suspect is called when the server may no longer be the one to ask.
func (l *lane[O]) suspect() {
	if r := l.sender.cluster; r != nil {
		r.rdb.ReloadState(context.Background())
	}
}

// A backlog is a queue of operations that keeps those submitted together in
// one batch.
type backlog[O Op] struct {
	entries []entry[O]
	head    int
}

type entry[O Op] struct {
	op     O
	joined bool // to the entry before it
}

func (b *backlog[O]) len() int { return len(b.entries) - b.head }

func (b *backlog[O]) push(op O, joined bool) {
	b.entries = append(b.entries, entry[O]{op, joined})
}

// take fills batch up to size, and on to the end of a group.
func (b *backlog[O]) take(batch []O, size int) []O {
	for ; b.len() > 0 && (len(batch) < size || b.entries[b.head].joined); b.head++ {
		batch = append(batch, b.entries[b.head].op)
	}
	if b.len() == 0 && cap(b.entries) > 4*maxBatch {
		*b = backlog[O]{}
	} else if b.head >= b.len() {
		n := copy(b.entries, b.entries[b.head:])
		clear(b.entries[n:])
		b.entries, b.head = b.entries[:n], 0
	}
	return batch
}
