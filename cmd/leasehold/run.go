package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"

	"github.com/leasehold/leasehold"
)

// tokenVariable is where the job finds its fencing token.
const tokenVariable = "LEASEHOLD_TOKEN"

func (s *session) run(ctx context.Context) error {
	// Looking first keeps a job that cannot start from making a sound host skip its turn.
	path, err := exec.LookPath(s.command[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return cannotRun(s.command[0], err)
	}
	if e := checkScript(path); e != nil {
		return e
	}
	if !s.given["label"] {
		s.label = filepath.Base(s.command[0]) // its arguments may be secret
	}
	signals, stop := relaySignals()
	defer stop()

	// A signal ends the wait. Once the lock is held it must not end renewal.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var hold *leasehold.Hold
	acquired := make(chan error)
	go func() {
		var err error
		ctx, hold, err = s.acquire(ctx)
		acquired <- err
	}()
	select {
	case err = <-acquired:
	case sig := <-signals:
		cancel()
		if <-acquired == nil {
			hold.Unlock()
		}
		return &exit{status: exitSignal + int(sig.Number), interrupted: sig.isCtrlC()}
	}
	if err != nil {
		return err
	}
	if s.fenced {
		_ = os.Setenv(tokenVariable, strconv.FormatInt(hold.Token(), 10)) // it refuses only a malformed name or value
	}

	started, settle := s.keepOnceStarted(ctx)
	result := s.attend(ctx, hold, signals, started, job{Path: path, Args: s.command, Notice: min(grace, s.lease/6), Deadline: hold.Until()})
	return s.release(hold, result, settle())
}

// release ends a run. notKept is why --min-hold could not be added to the lock, if so.
func (s *session) release(hold *leasehold.Hold, result result, notKept error) error {
	var err error
	if errors.Is(notKept, leasehold.ErrUnavailable) && hold.Err() == nil {
		// What is left of the lease is the nearest thing to the minimum.
		err = fmt.Errorf("--min-hold may not be in force: %w", notKept)
	} else {
		err = cmp.Or(hold.Unlock(), notKept)
	}
	switch {
	case result.Stopped && !errors.Is(err, leasehold.ErrLost):
		return exitf(exitLost, "lost %q: its lease was not renewed in time; the command was stopped", s.name)
	case result.Stopped:
		return exitf(exitLost, "%v; the command was stopped", err)
	case errors.Is(err, leasehold.ErrLost):
		return exitf(exitLost, "%v; the command had ended with status %d", err, result.Status)
	case err != nil:
		say(fmt.Sprintf("%v; the lock will lapse with its lease", err))
	}
	return &exit{result.Status, result.Message, result.Interrupted}
}

// take asks for the kind of lock that the flags choose.
func (s *session) take(ctx context.Context, wait time.Duration, opts ...leasehold.LockOption) (context.Context, *leasehold.Hold, error) {
	if opts = append(opts, leasehold.Label(s.label)); s.fenced {
		opts = append(opts, leasehold.Fenced())
	}
	switch {
	case s.limit > 0:
		return s.locks.Semaphore(s.name, s.limit, opts...).TryAcquire(ctx, s.permits, wait, leasehold.AutoRenew)
	case s.shared:
		return s.locks.RWMutex(s.name, opts...).TryRLock(ctx, wait, leasehold.AutoRenew)
	case s.exclusive:
		return s.locks.RWMutex(s.name, opts...).TryLock(ctx, wait, leasehold.AutoRenew)
	}
	return s.locks.Mutex(s.name, opts...).TryLock(ctx, wait, leasehold.AutoRenew)
}

func (s *session) acquire(ctx context.Context) (context.Context, *leasehold.Hold, error) {
	ctx, hold, err := s.take(ctx, s.wait)
	switch {
	case errors.Is(err, leasehold.ErrBusy) && s.quiet:
		return ctx, nil, &exit{status: s.busyStatus}
	case errors.Is(err, leasehold.ErrBusy):
		return ctx, nil, exitf(s.busyStatus, "%q is busy: it is held by %s", s.name, s.holder(ctx))
	case errors.Is(err, leasehold.ErrInvalid):
		return ctx, nil, fmt.Errorf("%w%s", err, s.kindAdvice(ctx))
	}
	// A waiter may be let in on a short reservation, which would look like a
	// lease that is about to run out.
	if err == nil && time.Until(hold.Until()) < s.lease/2 {
		if err = hold.Extend(ctx, leasehold.AutoRenew); err != nil {
			hold.Unlock()
		}
	}
	return ctx, hold, err
}

// attend runs the job, and keeps its supervisor told of signals and of the lease.
func (s *session) attend(held context.Context, hold *leasehold.Hold, signals <-chan received, started func(), j job) result {
	orders, ended := make(chan order), make(chan result)
	defer close(orders)
	go func() { ended <- launch(j, orders, started) }()
	ticker := time.NewTicker(min(s.lease/20, time.Second))
	defer ticker.Stop()
	for lost := held.Done(); ; {
		var o order
		select {
		case r := <-ended:
			return r
		case o.Signal = <-signals:
		case <-ticker.C:
			o.Deadline = hold.Until()
		case <-lost:
			o.Lost, lost = true, nil
		}
		select {
		case r := <-ended:
			return r
		case orders <- o:
		}
	}
}

// Observe tells a person at a terminal whom the run is waiting for.
func (s *session) Observe(ctx context.Context, e leasehold.Event) {
	if e.Type == leasehold.EventWaited {
		say(fmt.Sprintf("waiting for %q, held by %s", s.name, s.holder(ctx)))
	}
}

// glance returns what Redis tells of the lock in a moment, which may be nothing.
func (s *session) glance(ctx context.Context) leasehold.LockInfo {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	info, _ := s.locks.Inspect(ctx, s.name)
	return info
}

// holder says who has the lock.
func (s *session) holder(ctx context.Context) string {
	switch holders := s.glance(ctx).Holders; len(holders) {
	case 0:
		return "another owner"
	case 1:
		return whose(holders[0])
	default:
		return fmt.Sprintf("%s and %d more", whose(holders[0]), len(holders)-1)
	}
}

// kindAdvice names the flags that match those who use the name now. Under flock,
// a plain lock is the counterpart of a shared one, so this mistake is a likely one.
func (s *session) kindAdvice(ctx context.Context) string {
	switch info := s.glance(ctx); info.Kind {
	case leasehold.KindMutex:
		return " (its holder gave none of --shared, --exclusive and --limit; the counterpart of --shared is --exclusive)"
	case leasehold.KindRWMutex:
		return " (to join its holders, give --shared or --exclusive)"
	case leasehold.KindSemaphore:
		return fmt.Sprintf(" (to join its holders, give --limit %d)", info.Size)
	}
	return ""
}

func cannotRun(command string, err error) *exit {
	status := exitCannotRun
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		status = exitNotFound
	}
	return exitf(status, "cannot run %q: %v", withoutPasswords(command), rootCause(err))
}

// rootCause leaves out the wrappers, which repeat a file's name.
func rootCause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}
