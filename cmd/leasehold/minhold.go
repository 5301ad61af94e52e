package main

import (
	"context"
	"errors"
	"time"

	"github.com/leasehold/leasehold"
)

const (
	// shortestMinHold is the least that the library takes.
	shortestMinHold = 10 * time.Millisecond
	retryMinHold    = 100 * time.Millisecond
)

// keepOnceStarted adds --min-hold to the lock when started is called. Had the
// lock been taken with it, a job that never started would keep every host from
// running it, and a leasehold that was killed could not take that back.
//
// Call settle before the release. It waits for the outcome, so that a job which
// ends at once has its minimum too.
func (s *session) keepOnceStarted(held context.Context) (started func(), settle func() error) {
	begun, over, outcome := make(chan time.Time, 1), make(chan struct{}), make(chan error, 1)
	go func() {
		if start, ok := <-begun; ok {
			outcome <- s.keepUntil(held, start.Add(s.minHold), over)
		}
		close(outcome)
	}()
	return func() { begun <- time.Now() }, func() error {
		close(begun)
		close(over)
		return <-outcome
	}
}

// keepUntil re-enters the lock with a MinHold, which outlasts the inner hold.
// Through an outage it goes on trying until the job is over.
func (s *session) keepUntil(held context.Context, end time.Time, over <-chan struct{}) error {
	for left := time.Until(end); left > 0; left = time.Until(end) {
		_, inner, err := s.take(held, 0, leasehold.MinHold(max(left, shortestMinHold)))
		if err == nil {
			inner.Unlock() // if this fails, only the depth that status shows is wrong
		}
		if !errors.Is(err, leasehold.ErrUnavailable) {
			return err
		}
		select {
		case <-over:
			return err
		case <-time.After(retryMinHold):
		}
	}
	return nil
}
