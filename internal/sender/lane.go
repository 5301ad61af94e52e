package sender

import (
	"context"
	"errors"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/goredis"
)

// A lane batches the operations for one address.
type lane struct {
	sender *Sender
	rdb    redis.UniversalClient
	client *redis.Client // It is rdb, or what that wraps. It is nil if that cannot be told.
	// importing is set if each call follows an ASK redirection.
	importing  bool
	guard      guard
	acks       acks
	full, shed refuser

	scope   atomic.Int32
	proveAt atomic.Int64
	loaded  atomic.Bool  // The server is thought to have the script.
	sweptAt atomic.Int64 // When dead connections were last looked for.
	wake    chan struct{}
	closed  chan struct{}
	close   func()

	mu        sync.Mutex // It guards the rest.
	backlog   backlog
	flow      flow
	gathering bool // A timer is set to look at the backlog again.
	slots     int  // How many workers are sending, or about to.
	ready     int  // How many of those are about to take a batch.
	parked    int  // How many are idle, and wait on wake.
	lastStart clock.Instant
	lastKey   string
}

func newLane(s *Sender, rdb redis.UniversalClient, scope scope) *lane {
	l := &lane{sender: s, rdb: rdb, wake: make(chan struct{}, maxInFlight), closed: make(chan struct{})}
	l.close = sync.OnceFunc(func() { close(l.closed) })
	l.client, _ = goredis.As[*redis.Client](rdb)
	l.guard.lane, l.flow.asking = l, usualBatch
	l.full, l.shed = refuser{clock: s.cfg.Clock, err: errFull}, refuser{clock: s.cfg.Clock, err: errShed}
	l.scope.Store(int32(scope))
	s.cfg.Tracker.Prove(&l.guard.site, scope == onNode)
	// A WAIT that outlasts go-redis's read timeout would fail the whole pipeline.
	l.acks = acks{cfg: &s.cfg, timeout: min(s.cfg.Timeout/2, time.Second)}
	if l.client != nil && l.client.Options().ReadTimeout > 0 {
		l.acks.timeout = min(l.acks.timeout, l.client.Options().ReadTimeout/2)
	}
	return l
}

func (l *lane) submit(ops []Op) {
	var patience time.Duration
	for _, op := range ops {
		patience = max(patience, op.Outgoing().Patience)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.backlog.push(ops, &l.full)
	if patience == 0 {
		l.staff()
	} else if l.ready == 0 && (l.slots < maxInFlight || l.sender.cfg.Clock.Now().Sub(l.lastStart) >= patience) {
		l.summon()
	}
}

// staff sees to it that the backlog will be sent. l.mu is held.
func (l *lane) staff() {
	switch {
	case l.ready > 0 || l.slots >= maxInFlight || l.backlog.len() == 0:
	case l.slots < busyInFlight || !l.flow.gathers(l.backlog.len(), l.sender.cfg.Clock.Now()):
		l.summon()
	case !l.gathering:
		// The batches in flight may be stuck.
		l.gathering = true
		time.AfterFunc(busyGap, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.gathering = false
			l.staff()
		})
	}
}

// summon gives a slot to a worker. l.mu is held.
func (l *lane) summon() {
	l.slots++
	l.ready++
	if l.parked > 0 {
		l.parked--
		l.wake <- struct{}{}
	} else {
		l.sender.Go((&worker{lane: l}).work)
	}
}

// next returns the next operations and the time, after idling if there are none. It
// returns none when the worker is to end.
func (l *lane) next(ops []Op) (_ []Op, now clock.Instant) {
	for {
		l.mu.Lock()
		l.ready--
		if cfg := &l.sender.cfg; l.backlog.len() > 0 {
			now = cfg.Clock.Now()
			ops = l.backlog.take(ops, l.flow.asking, l.flow.shedBefore(cfg.Timeout, now), &l.shed)
		}
		if len(ops) > 0 {
			l.lastStart, l.lastKey = now, ops[0].Outgoing().Key
			l.staff()
			l.mu.Unlock()
			return ops, now
		}
		l.slots--
		if l.parked+len(l.wake) >= maxInFlight {
			l.mu.Unlock()
			return nil, 0
		}
		l.parked++
		l.mu.Unlock()
		if !l.park() {
			return nil, 0
		}
	}
}

func (l *lane) park() (summoned bool) {
	select {
	case <-l.wake:
		return true
	case <-l.closed:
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

// A worker sends one batch after another.
type worker struct {
	lane *lane
	// terms are those that it has lately sent, in a ring.
	terms [8]knownTerms
	next  int
}

// work ends when the lane is closed, or when a batch goes unanswered. go-redis
// cannot interrupt a read, so a timer then fails the batch and passes the slot on,
// and this goroutine ends when the read does.
func (w *worker) work() {
	l := w.lane
	ctx, cancel := context.WithCancel(l.sender.cfg.Context)
	defer cancel()
	timer := watch{timeout: l.sender.cfg.Timeout, overdue: func(ops []Op) {
		cancel()
		l.overdue(ops)
	}}
	defer timer.stop()

	for ops := []Op(nil); ; clear(ops) {
		var now clock.Instant
		if ops, now = l.next(ops[:0]); ops == nil {
			return
		}
		var (
			b   *batch
			err error
		)
		if ops = wanted(ops, now); len(ops) > 0 {
			b = w.prepare(ctx, ops, now)
			timer.begin(ops)
			err = b.exec()
			if !timer.end() {
				return
			}
			if errors.Is(err, os.ErrDeadlineExceeded) && !didNotRun(err) {
				l.dropDead() // go-redis's timeout was the shorter. The re-sends follow at once, so this comes first.
			}
		}
		answered := l.sender.cfg.Clock.Now()
		l.mu.Lock()
		if l.ready++; b != nil && (err == nil || isRefusal(err)) {
			l.flow.learn(len(ops), l.backlog[asking].len(), answered.Sub(now), timer.timeout, answered)
		}
		l.mu.Unlock()
		if b != nil {
			b.deliver(answered)
		}
		if len(ops) > 1 {
			runtime.Gosched() // The callers just answered are about to submit again.
		}
	}
}

// wanted fails the operations that nobody waits for any more, and returns the rest.
func wanted(ops []Op, now clock.Instant) []Op {
	kept := ops[:0]
	for _, op := range ops {
		if op.Wanted(now) {
			kept = append(kept, op)
		} else {
			op.Done(&Answer{Err: ErrTimeout})
		}
	}
	clear(ops[len(kept):])
	return kept
}

// overdue gives up a batch that has gone unanswered.
func (l *lane) overdue(ops []Op) {
	l.sender.Go(l.dropDead)
	l.mu.Lock()
	l.slots--
	l.flow = flow{asking: usualBatch}
	l.summon()
	l.mu.Unlock()
	l.suspect()
	finish(ops, ErrTimeout, true)
}

// dropDead follows a timeout. If that connection was forgotten on the way, so were the idle ones.
func (l *lane) dropDead() {
	cfg := &l.sender.cfg
	now, swept := cfg.Clock.Now(), l.sweptAt.Load()
	due := swept == 0 || now.Sub(clock.Instant(swept)) >= cfg.Timeout
	if l.client != nil && due && l.sweptAt.CompareAndSwap(swept, int64(now)) {
		goredis.DropDead(cfg.Context, l.client)
	}
}

// answered notes that the script has run.
func (l *lane) answered() {
	if !l.loaded.Load() {
		l.loaded.Store(true)
		l.sender.reached.Store(true)
	}
}

// suspect is called when the server may no longer be the one to ask.
func (l *lane) suspect() {
	if r := l.sender.cluster; r != nil {
		r.rdb.ReloadState(context.Background())
	}
}
