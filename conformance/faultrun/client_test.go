//go:build unix

package faultrun

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9/logging"
	"golang.org/x/sys/unix"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
)

const (
	// clientEnv holds a job, and makes the test binary a client.
	clientEnv = "LEASEHOLD_FAULTRUN_CLIENT"
	// longestLease is the shortest with which a waiter starts work on an offer.
	longestLease = 3 * time.Second
	// A client's quick goroutines make the operations. Its slow ones have names
	// of their own, and hold them through renewals and faults.
	quickWorkers, slowWorkers = 10, 6
	readers, permits          = 1000, 3
)

// A job is what a client process is to do, until its standard input ends.
type job struct {
	Access     rig.Access
	Seed       uint64
	Pause      time.Duration // between one quick goroutine's calls, on average
	NoReplicas bool
}

// A report is one line of a client's output.
type report struct {
	// Hold numbers a hold, of which each report replaces the one before.
	Hold          int64         `json:",omitempty"`
	Names         []string      `json:",omitempty"`
	Weight, Size  int           `json:",omitempty"`
	Token         int64         `json:",omitempty"`
	Start, End    time.Duration `json:",omitempty"`
	Outcome, Flaw string        `json:",omitempty"` // to count; to fail the run
	Error         string        `json:",omitempty"`
}

// now reads the monotonic clock that all processes share.
func now() time.Duration {
	var t unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &t); err != nil {
		panic(err)
	}
	return time.Duration(t.Nano())
}

// A target is a name, and the kind of lock that it always is.
type target struct {
	name string
	kind leasehold.Kind
}

// targets returns the names of one pace. The mutexes come first.
func targets(topology rig.Topology, pace string) (all []target) {
	add := func(kind leasehold.Kind, n int) {
		for i := range n {
			all = append(all, target{fmt.Sprintf("%s-%s-%d", pace, kind, i), kind})
		}
	}
	add(leasehold.KindMutex, mutexes)
	if topology != rig.Quorum {
		add(leasehold.KindRWMutex, 3)
		add(leasehold.KindSemaphore, 3)
	}
	return all
}

const mutexes = 6

type client struct {
	job
	locks *leasehold.Client
	holds atomic.Int64
}

func runClient(text string) error {
	logging.Disable()
	var c client
	err := json.Unmarshal([]byte(text), &c.job)
	if err != nil {
		return err
	}
	opts := []leasehold.Option{leasehold.WithLease(longestLease)}
	if c.NoReplicas {
		opts = append(opts, leasehold.WithReplicas(0))
	}
	if c.locks, err = rig.Open(c.Access.Redis(), opts...); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	for i := range quickWorkers + slowWorkers {
		w := worker{client: &c, rng: rand.New(rand.NewPCG(c.Seed, uint64(i))), slow: i >= quickWorkers}
		workers.Go(func() { w.run(ctx) })
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	stop()
	workers.Wait()
	return errors.Join(err, c.locks.Close())
}

// tell returns once the report is in the pipe, where it outlives the process.
func tell(r report) {
	if err := json.NewEncoder(os.Stdout).Encode(r); err != nil {
		panic(err)
	}
}

// failed reports a call's error: as an outcome if it is one of those allowed,
// and otherwise as a flaw.
func failed(call string, err error, allowed ...error) {
	for _, kind := range append(allowed, leasehold.ErrUnavailable, context.DeadlineExceeded, context.Canceled) {
		if errors.Is(err, kind) {
			tell(report{Outcome: call + ": " + kind.Error(), Error: err.Error()})
			return
		}
	}
	if err != nil {
		tell(report{Flaw: call + ": " + err.Error()})
	}
}

type worker struct {
	*client
	rng  *rand.Rand
	slow bool
}

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

func upTo(rng *rand.Rand, d time.Duration) time.Duration { return time.Duration(rng.Int64N(int64(d))) }

func (w *worker) run(ctx context.Context) {
	names, work, pause := targets(w.Access.Topology, "quick"), 2*time.Millisecond, 2*w.Pause
	if w.slow {
		names, work, pause = targets(w.Access.Topology, "slow"), 4*time.Second, 100*time.Millisecond
	}
	for ctx.Err() == nil {
		if !w.slow && w.Access.Topology != rig.Quorum && w.rng.IntN(50) == 0 {
			w.latch(ctx)
		} else {
			w.turn(ctx, names, upTo(w.rng, work))
		}
		time.Sleep(upTo(w.rng, pause))
	}
}

type tryLock func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error)

// choose picks a lock, and says what holding it means.
func (w *worker) choose(names []target, opts ...leasehold.LockOption) (try tryLock, r report) {
	t := pick(w.rng, names...)
	r = report{Names: []string{t.name}, Weight: 1, Size: 1}
	other := names[w.rng.IntN(mutexes)]
	switch {
	case t.kind == leasehold.KindSemaphore:
		r.Weight, r.Size = pick(w.rng, 1, 1, 2, permits), permits
		sem := w.locks.Semaphore(t.name, permits, opts...)
		return func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error) {
			return sem.TryAcquire(ctx, r.Weight, wait, lease)
		}, r
	case t.kind == leasehold.KindMutex && other != t && w.rng.IntN(5) == 0:
		r.Names = append(r.Names, other.name)
		return w.locks.MultiMutex(r.Names, opts...).TryLock, r
	case w.Access.Topology != rig.Quorum:
		opts = append(opts, leasehold.Fenced())
	}
	if t.kind == leasehold.KindMutex {
		return w.locks.Mutex(t.name, opts...).TryLock, r
	}
	rw := w.locks.RWMutex(t.name, opts...)
	if r.Size = readers; w.rng.IntN(3) > 0 {
		return rw.TryRLock, r
	}
	r.Weight = readers
	return rw.TryLock, r
}

// turn locks, works and unlocks once.
func (w *worker) turn(running context.Context, names []target, work time.Duration) {
	var opts []leasehold.LockOption
	if w.rng.IntN(2) == 0 {
		opts = append(opts, leasehold.Renewed())
	}
	try, r := w.choose(names, opts...)
	ctx := running
	if w.rng.IntN(20) == 0 { // a caller that gives up with its request under way
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, upTo(w.rng, 5*time.Millisecond))
		defer cancel()
	}
	wait := pick(w.rng, 0, 100*time.Millisecond, time.Second, 4*time.Second)
	ctx, h, err := try(ctx, wait, pick(w.rng, leasehold.AutoRenew, leasehold.AutoRenew, time.Second))
	if err != nil {
		failed("lock", err, leasehold.ErrBusy)
		return
	}
	defer func() { failed("unlock", h.Unlock(), leasehold.ErrLost) }()

	r.Hold, r.Token, r.Start = w.holds.Add(1), h.Token(), now()
	// promised notes how long the hold lasts, and reports whether that is still
	// ahead. It takes no notice of a loss: what was promised must be kept.
	promised := func() bool {
		at := now()
		if until := h.Until(); !until.IsZero() {
			if end := at + time.Until(until); end > max(r.End+time.Millisecond, r.Start) {
				r.End = end
				tell(r)
			}
		}
		return at < r.End
	}
	if !promised() {
		return
	}
	switch n := w.rng.IntN(20); {
	case n == 0:
		failed("extend", h.Extend(ctx, longestLease), leasehold.ErrLost)
	case n == 1 && r.Size != permits:
		_, inner, err := try(ctx, 0, leasehold.AutoRenew)
		if err == nil {
			err = inner.Unlock()
		}
		failed("re-entry", err, leasehold.ErrLost)
	}
	for done := r.Start + work; promised() && now() < done && running.Err() == nil; {
		time.Sleep(min(done-now(), 50*time.Millisecond))
	}
	r.End = min(r.End, now())
	tell(r)
}

// latch checks that a count goes down once a call, however often that is sent.
func (w *worker) latch(ctx context.Context) {
	l := w.locks.Latch("latch-" + strconv.FormatUint(w.rng.Uint64(), 36))
	set, err := l.TrySet(ctx, 2, time.Minute)
	if err != nil {
		failed("latch", err)
		return
	}
	failed("latch", l.CountDown(ctx), leasehold.ErrNotSet)
	count, err := l.Count(ctx)
	if !set || err == nil && count < 1 {
		tell(report{Flaw: fmt.Sprintf("a new latch of 2 was set: %v, and one CountDown left %d", set, count)})
	}
	failed("latch", err, leasehold.ErrNotSet)
	tell(report{Outcome: "latch: checked"})
}
