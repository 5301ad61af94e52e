// Package election picks one leader among the replicas of a service.
//
//	e := election.New(locks, "controller", 10*time.Second)
//	err := e.Campaign(ctx, hostname, reconcile)
//
// The leader is the holder of a [leasehold.Mutex], and the other candidates are its
// queue. So an election promises what that lock does, and no more: a leader that is
// paused past its lease, or ignores its context, can overlap the next one. Where
// that must do no harm, use [leasehold.Fenced].
package election

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync"
	"time"

	"github.com/leasehold/leasehold"
)

// checkEvery is how often a watcher looks for a new leader, and a leader for a shutdown.
const checkEvery = 500 * time.Millisecond

// An Election is the name under which candidates compete. It has no state of its
// own, and is safe for concurrent use.
type Election struct {
	client *leasehold.Client
	name   string
	lease  time.Duration
	opts   []leasehold.LockOption
}

// New returns the election on the Mutex of that name, with those options. It does no I/O.
//
// The lease is how long a leader that has died keeps the others waiting. It is always
// renewed, and [leasehold.AutoRenew] stands for the Client's.
func New(c *leasehold.Client, name string, lease time.Duration, opts ...leasehold.LockOption) *Election {
	return &Election{c, name, lease, slices.Clone(opts)}
}

// Campaign waits its turn under an identity of up to 1 KiB, and then runs lead. To
// resign, return from lead: Campaign frees the lock, and returns what lead did.
//
// lead must return when its context ends, which it does in three cases:
//
//   - The lock is lost. Campaign drops the result of lead, and stands again.
//   - ctx ends. The error matches the cause of ctx, and any error from lead.
//   - The Client shuts down. The error matches [leasehold.ErrClosed], and any from lead.
//
// The lock is renewed until lead returns, unless the Client is closed first. Campaign
// rides out an outage as [leasehold.Mutex.Lock] does, and returns the same errors.
func (e *Election) Campaign(ctx context.Context, identity string, lead func(context.Context) error) error {
	if identity == "" {
		return e.invalid("the identity is empty; pass one that names this replica")
	}
	if lead == nil {
		return e.invalid("the function is nil; pass the leader's work")
	}
	// A candidate that was given a leader's context must queue, and not re-enter.
	ctx = leasehold.WithoutHolds(ctx)
	mu := e.client.Mutex(e.name, slices.Concat(e.opts, []leasehold.LockOption{leasehold.Renewed(), leasehold.Label(identity)})...)
	for {
		var result, interrupted error
		led := false
		err := mu.Do(ctx, leasehold.Forever, e.lease, func(held context.Context) error {
			led = true
			result, interrupted = runTerm(ctx, held, mu, lead)
			return nil
		})
		// Only the term's context tells of a loss. The result of lead may be another lock's error.
		switch {
		case !led:
			return err
		case errors.Is(interrupted, leasehold.ErrLost) && ctx.Err() == nil:
			continue
		case interrupted == nil || errors.Is(result, interrupted):
			return result
		}
		return errors.Join(result, interrupted)
	}
}

// runTerm runs lead under a hold. It returns the result of lead, and why its context
// had ended by then, if it had.
func runTerm(campaign, held context.Context, mu *leasehold.Mutex, lead func(context.Context) error) (result, interrupted error) {
	term, end := context.WithCancelCause(held)
	var lookout sync.WaitGroup
	defer lookout.Wait()
	defer end(nil)

	// With UntilUnlock, the hold's context does not follow the campaign's.
	defer context.AfterFunc(campaign, func() { end(context.Cause(campaign)) })()

	// Shutdown waits for work to finish, and a term never does unless it is told to.
	// The sign of a shutdown is that a call without a hold is refused.
	lookout.Go(func() {
		for pause(term) {
			if _, err := mu.IsLocked(leasehold.WithoutHolds(term)); errors.Is(err, leasehold.ErrClosed) {
				end(err)
			}
		}
	})

	result = lead(term)
	return result, cmp.Or(context.Cause(campaign), context.Cause(term))
}

// Leader asks Redis for the leader's identity. It returns "" if nobody leads.
// The answer may be out of date at once, so do the leader's work only in [Election.Campaign].
func (e *Election) Leader(ctx context.Context) (string, error) {
	info, err := e.client.Inspect(ctx, e.name)
	switch {
	case err != nil:
		return "", err
	case info.Kind != "" && info.Kind != leasehold.KindMutex:
		return "", e.invalid("the name is in use as a " + string(info.Kind) + "; choose another")
	case len(info.Holders) == 0 || info.Holders[0].Kept:
		return "", nil
	}
	// A holder that took the Mutex without campaigning has no identity but its owner id.
	return cmp.Or(info.Holders[0].Label, info.Holders[0].Owner), nil
}

// Watch yields what [Election.Leader] returns, now and at each change, until ctx ends.
// It asks Redis twice a second, so it can miss a shorter term.
//
// An outage is yielded once, as [leasehold.ErrUnavailable], and the leader is yielded
// again when it is over. Any other error is yielded last.
func (e *Election) Watch(ctx context.Context) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		type view struct {
			leader string
			outage bool
		}
		var last *view
		for {
			leader, err := e.Leader(ctx)
			if ctx.Err() != nil {
				return
			}
			now := view{leader, errors.Is(err, leasehold.ErrUnavailable)}
			if err != nil && !now.outage {
				yield("", err)
				return
			}
			changed := last == nil || *last != now
			if changed && !yield(leader, err) || !pause(ctx) {
				return
			}
			last = &now
		}
	}
}

// pause waits until the next check is due, and reports whether ctx has lasted.
func pause(ctx context.Context) bool {
	select {
	case <-time.After(checkEvery):
		return true
	case <-ctx.Done():
		return false
	}
}

func (e *Election) invalid(problem string) error {
	return &leasehold.LockError{Kind: leasehold.KindMutex, Name: e.name, Err: fmt.Errorf("%w: %s", leasehold.ErrInvalid, problem)}
}
