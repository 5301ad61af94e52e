package leasehold

import (
	"context"
	"errors"
	"fmt"
)

// Match these with [errors.Is]. The errors that calls return also name the lock
// and wrap their cause.
var (
	// ErrBusy means that another owner has the lock, or is ahead in its queue.
	ErrBusy = errors.New("busy: another owner has it")
	// ErrLost means that a lock ran out or vanished before it was released.
	ErrLost = errors.New("lost")
	// ErrNotHeld means that a hold is nil, released already, or another lock's.
	ErrNotHeld = errors.New("not held")
	// ErrUnavailable means that Redis did not answer, or refused the request.
	ErrUnavailable = errors.New("redis unavailable")
	// ErrInvalid means that the call cannot succeed as written. The message
	// says what to change.
	ErrInvalid = errors.New("invalid")
	// ErrClosed means that the [Client] has been closed.
	ErrClosed = errors.New("client closed")
	// ErrNotSet means that a [Latch] has expired or was never set.
	ErrNotSet = errors.New("not set: it has expired or never had a count")
)

var (
	errExpired  = fmt.Errorf("%w: its lease ran out", ErrLost)
	errVanished = fmt.Errorf("%w: it is no longer in Redis", ErrLost)
	errReleased = fmt.Errorf("%w: it has been released", ErrNotHeld)
	errNotALock = invalid("its key holds something that is not a lock; use another name or prefix")
)

// A lockError names the lock that an error is about.
type lockError struct {
	kind Kind
	name string
	err  error
}

func (e *lockError) Error() string {
	return fmt.Sprintf("leasehold: %s %.256q: %v", e.kind, e.name, e.err)
}

func (e *lockError) Unwrap() error { return e.err }

// An outage is ErrUnavailable with its cause.
type outage struct {
	cause error
	// lasting is set if waiting cannot mend it.
	lasting bool
}

func (o *outage) Error() string   { return ErrUnavailable.Error() + ": " + o.cause.Error() }
func (o *outage) Unwrap() []error { return []error{ErrUnavailable, o.cause} }

// passing reports whether err is an outage that may end by itself.
func passing(err error) bool {
	o, ok := errors.AsType[*outage](err)
	return ok && !o.lasting
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrInvalid, fmt.Errorf(format, args...))
}

// ended returns the error of a context that has ended, with its cause.
func ended(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	switch {
	case errors.Is(cause, ErrBusy), errors.Is(cause, ErrUnavailable), errors.Is(cause, ErrInvalid):
		// Another call's outcome, as an errgroup passes it on, is not this one's.
		return fmt.Errorf("%w: %s", err, cause.Error())
	case errors.Is(cause, err):
		return cause
	}
	return fmt.Errorf("%w: %w", err, cause)
}
