package leasehold

import (
	"errors"
	"fmt"

	"github.com/leasehold/leasehold/internal/fault"
)

// Match these with [errors.Is]. The errors that calls return also name the lock
// and wrap their cause.
var (
	// ErrBusy means that another owner has the lock, or is ahead in its queue.
	ErrBusy = fault.ErrBusy
	// ErrLost means that a lock ran out or vanished before it was released.
	ErrLost = errors.New("lost")
	// ErrNotHeld means that a hold is nil, released already, or another lock's.
	ErrNotHeld = errors.New("not held")
	// ErrUnavailable means that Redis did not answer, refused the request, or may no
	// longer be the primary. It can also mean that the [Client] is overloaded.
	ErrUnavailable = fault.ErrUnavailable
	// ErrInvalid means that the call cannot succeed as written. The message
	// says what to change.
	ErrInvalid = fault.ErrInvalid
	// ErrClosed means that the [Client] has been closed, or is shutting down.
	ErrClosed = fault.ErrClosed
	// ErrNotSet means that a [Latch] has expired or was never set.
	ErrNotSet = errors.New("not set: it has expired or never had a count")
)

var (
	errExpired   = fmt.Errorf("%w: its lease ran out", ErrLost)
	errSibling   = fmt.Errorf("%w: a sibling goroutine has re-entered it through the same context, and only one may at a time", ErrBusy)
	errOwnClient = fmt.Errorf("%w: it is another goroutine of this Client; to re-enter, pass the context that its call returned", ErrBusy)
	errVanished  = fmt.Errorf("%w: it is no longer in Redis", ErrLost)
	errUnbacked  = fmt.Errorf("%w: no replica has it, and its server may no longer be the primary", ErrLost)
	errReleased  = fmt.Errorf("%w: it has been released", ErrNotHeld)
)

// A LockError is the error of a call on a lock, and says which lock it is about. Use
// [errors.As] to tell the [ErrBusy] of a lock that was taken inside another from the
// outer one's.
type LockError struct {
	Kind Kind
	// Name is the lock's name. For a [MultiMutex] it is the name that failed if there is
	// one, and otherwise lists the first few.
	Name string
	Err  error
}

func (e *LockError) Error() string {
	return fmt.Sprintf("leasehold: %s %.256q: %v", e.Kind, e.Name, e.Err)
}

func (e *LockError) Unwrap() error { return e.Err }

func invalid(format string, args ...any) error { return fault.Invalid(format, args...) }
