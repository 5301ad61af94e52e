package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/leasehold/leasehold"
)

func (s *session) run(ctx context.Context) error {
	// Looking first keeps a typo from taking the lock for all of --min-hold.
	path, err := exec.LookPath(s.command[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return cannotRun(s.command[0], err)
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

	result := s.attend(ctx, hold, signals, job{Path: path, Args: s.command, Notice: min(grace, s.lease/6), Deadline: hold.Until()})
	err = hold.Unlock()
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

func (s *session) acquire(ctx context.Context) (context.Context, *leasehold.Hold, error) {
	mu := s.locks.Mutex(s.name, leasehold.Label(s.label), leasehold.MinHold(s.minHold))
	ctx, hold, err := mu.TryLock(ctx, s.wait, leasehold.AutoRenew)
	if errors.Is(err, leasehold.ErrBusy) {
		return ctx, nil, exitf(exitBusy, "%q is busy: it is held by %s", s.name, s.holder(ctx))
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
func (s *session) attend(held context.Context, hold *leasehold.Hold, signals <-chan received, j job) result {
	orders, ended := make(chan order), make(chan result)
	defer close(orders)
	go func() { ended <- launch(j, orders) }()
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

// holder says who has the lock, as far as Redis tells in a moment.
func (s *session) holder(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	info, err := s.locks.Inspect(ctx, s.name)
	if err != nil || len(info.Holders) == 0 {
		return "another owner"
	}
	return whose(info.Holders[0])
}

func cannotRun(command string, err error) *exit {
	status := exitCannotRun
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		status = exitNotFound
	}
	for errors.Unwrap(err) != nil { // the wrappers repeat the name
		err = errors.Unwrap(err)
	}
	return exitf(status, "cannot run %q: %v", withoutPasswords(command), err)
}
