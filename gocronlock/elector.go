package gocronlock

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold/election"
)

// ErrNotLeader says that this process does not lead at the moment.
var ErrNotLeader = errors.New("gocronlock: not the leader")

// An Elector is a gocron Elector. It stands in an election until it is closed.
type Elector struct {
	term   atomic.Pointer[context.Context]
	resign context.CancelFunc
	done   chan struct{}
	err    error // why the campaign ended; set before done is closed
}

// NewElector returns an Elector to pass to gocron's WithDistributedElector.
//
// A new leader runs nothing for the time settle, so that it does not repeat the last
// tick of the old one. Choose more than the schedulers' timers differ by.
func NewElector(e *election.Election, identity string, settle time.Duration) (*Elector, error) {
	if e == nil {
		return nil, invalid("the Election is nil")
	}
	if settle <= 0 {
		return nil, invalid("settle must be positive")
	}
	ctx, resign := context.WithCancel(context.Background())
	el := &Elector{resign: resign, done: make(chan struct{})}
	go func() {
		defer close(el.done)
		el.err = e.Campaign(ctx, identity, func(term context.Context) error {
			select {
			case <-time.After(settle):
				el.term.Store(&term)
			case <-term.Done():
			}
			<-term.Done()
			return nil
		})
	}()
	return el, nil
}

// IsLeader returns nil while this process leads, and otherwise [ErrNotLeader]. If the
// campaign has ended, the error also matches the reason.
func (e *Elector) IsLeader(context.Context) error {
	select {
	case <-e.done:
		return errors.Join(ErrNotLeader, e.err)
	default:
	}
	if term := e.term.Load(); term == nil || (*term).Err() != nil {
		return ErrNotLeader
	}
	return nil
}

// Close resigns, and returns the error that ended the campaign earlier, if any. Call it
// after the scheduler's Shutdown, so that no other process leads while a job drains.
func (e *Elector) Close() error {
	e.resign()
	<-e.done
	if errors.Is(e.err, context.Canceled) {
		return nil
	}
	return e.err
}
