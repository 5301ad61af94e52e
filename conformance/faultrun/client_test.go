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
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"golang.org/x/sys/unix"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
)

const (
	// clientEnv holds a job, and makes the test binary a client.
	clientEnv = "LEASEHOLD_FAULTRUN_CLIENT"
	// shortLease is the shortest with which a waiter starts work on an offer.
	shortLease   = 3 * time.Second
	defaultLease = 30 * time.Second
	// A client's quick goroutines make the operations. Its slow ones have names
	// of their own, and hold them through renewals and faults. Its lasting ones
	// do that with the default lease.
	quickWorkers, slowWorkers, lastingWorkers = 10, 4, 8
	// A killed client's default leases block their names for long, so the
	// lasting goroutines move on to new names this often.
	era = 15 * time.Second

	readers, permits = 1000, 3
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
	Hold         int64    `json:",omitempty"`
	Names        []string `json:",omitempty"`
	Weight, Size int      `json:",omitempty"`
	Token        int64    `json:",omitempty"`
	// End is the end of the lease, or the call of Unlock if that came first.
	// Alive is when the hold's context was last seen alive.
	Start, End, Alive time.Duration `json:",omitempty"`

	Outcome, Flaw string `json:",omitempty"` // to count; to fail the run
	Error         string `json:",omitempty"`

	Probe string   `json:",omitempty"`
	Down  downtime `json:",omitzero"`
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
	rdb   redis.UniversalClient // of a quorum, the first
	locks *leasehold.Client
	pulse pulse
	holds atomic.Int64
}

func runClient(text string) error {
	logging.Disable()
	var c client
	err := json.Unmarshal([]byte(text), &c.job)
	if err != nil {
		return err
	}
	var opts []leasehold.Option
	if c.NoReplicas {
		opts = append(opts, leasehold.WithReplicas(0))
	}
	rdbs := c.Access.Redis()
	c.rdb = rdbs[0]
	if c.locks, err = rig.Open(rdbs, opts...); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	var workers sync.WaitGroup
	for i, pace := range slices.Concat(
		slices.Repeat([]string{"quick"}, quickWorkers), slices.Repeat([]string{"slow"}, slowWorkers), slices.Repeat([]string{"lasting"}, lastingWorkers),
	) {
		w := worker{client: &c, rng: rand.New(rand.NewPCG(c.Seed, uint64(i+1))), pace: pace}
		workers.Go(func() { w.run(ctx) })
	}
	for _, job := range []func(context.Context){c.pulse.beat, c.probeLock, c.probeSetNX} {
		workers.Go(func() { job(ctx) })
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
	pace string
}

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

func upTo(rng *rand.Rand, d time.Duration) time.Duration { return time.Duration(rng.Int64N(int64(d))) }

func (w *worker) run(ctx context.Context) {
	for ctx.Err() == nil {
		names, pause := targets(w.Access.Topology, w.pace), 100*time.Millisecond
		lease := pick(w.rng, shortLease, shortLease, time.Second)
		switch w.pace {
		case "lasting":
			w.turn(ctx, targets(w.Access.Topology, fmt.Sprint(w.pace, int64(now()/era))), leasehold.AutoRenew, upTo(w.rng, era))
		case "slow":
			w.turn(ctx, names, lease, upTo(w.rng, 4*time.Second))
		default:
			if pause = 2 * w.Pause; w.Access.Topology != rig.Quorum && w.rng.IntN(50) == 0 {
				w.latch(ctx)
			} else {
				w.turn(ctx, names, lease, upTo(w.rng, 2*time.Millisecond))
			}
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
func (w *worker) turn(running context.Context, names []target, lease, work time.Duration) {
	var opts []leasehold.LockOption
	if w.rng.IntN(4) > 0 {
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
	ctx, h, err := try(ctx, wait, lease)
	if err != nil {
		failed("lock", err, leasehold.ErrBusy)
		return
	}
	defer func() { failed("unlock", h.Unlock(), leasehold.ErrLost) }()

	r.Hold, r.Token, r.Start = w.holds.Add(1), h.Token(), now()
	// promised notes how long the hold lasts, and reports whether that is still
	// ahead. What was promised must be kept until the holder is told otherwise, or
	// until a server loses it, which only the run knows.
	var told report
	promised := func() bool {
		at := now()
		if ctx.Err() == nil && w.pulse.awakeSince(at) {
			r.Alive = at
		}
		if h.Err() != nil {
			// The Client may have given the lock back before this goroutine ran.
			r.End = min(r.End, max(r.Alive, at-missedPulse))
		} else if until := h.Until(); !until.IsZero() {
			r.End = max(r.End, at+time.Until(until))
		}
		if r.End > r.Start && ((r.End-told.End).Abs() > time.Millisecond || r.Alive > told.Alive+250*time.Millisecond) {
			told = r
			tell(r)
		}
		return at < r.End
	}
	if !promised() {
		return
	}
	switch n := w.rng.IntN(20); {
	case n == 0:
		failed("extend", h.Extend(ctx, shortLease), leasehold.ErrLost)
	case n == 1 && r.Size != permits:
		_, inner, err := try(ctx, 0, lease)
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
