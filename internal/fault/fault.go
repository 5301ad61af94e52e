// Package fault has the errors that the layers share. The root package exports
// and documents the sentinels.
package fault

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
)

// The sentinels.
var (
	ErrBusy        = errors.New("busy: another owner has it")
	ErrUnavailable = errors.New("redis unavailable")
	ErrInvalid     = errors.New("invalid")
	ErrClosed      = errors.New("client closed")
)

// An Outage is ErrUnavailable with its cause.
type Outage struct {
	Cause error
	// Lasting is set if waiting cannot mend it.
	Lasting bool
	// RetryAt is set if the server cannot grant yet, but soon should. The call then
	// asks again at that time even if its wait is over, for up to Limit in all.
	RetryAt clock.Instant
	Limit   time.Duration
}

func (o *Outage) Error() string   { return ErrUnavailable.Error() + ": " + o.Cause.Error() }
func (o *Outage) Unwrap() []error { return []error{ErrUnavailable, o.Cause} }

// lastingSigns mark the refusals that waiting cannot mend, as the supported
// servers word them.
var lastingSigns = []string{
	"NOAUTH", "unauthenticated", "WRONGPASS", "NOPERM", "ERR AUTH", "invalid password", "DENIED", "DB index",
	"ACL failure", "user executing the script", "unknown command", "Error compiling script", "user_script",
	"undeclared key", "bad lua script", "not supported", "unsupported", "not allowed", "disabled",
}

// Unavailable returns the Outage that an error of Redis or go-redis stands for.
func Unavailable(cause error) error {
	if o, ok := cause.(*Outage); ok { //nolint:errorlint // It has been judged already.
		return o
	}
	text := cause.Error()
	lasting := slices.ContainsFunc(lastingSigns, func(sign string) bool { return strings.Contains(text, sign) })
	return &Outage{Cause: cause, Lasting: lasting || errors.Is(cause, redis.ErrClosed)}
}

// Passing reports whether err is an outage that may end by itself.
func Passing(err error) bool {
	if err == nil {
		return false
	}
	var o *Outage
	return errors.As(err, &o) && !o.Lasting
}

// Deferred returns the Outage in err if it has a RetryAt, and otherwise nil.
func Deferred(err error) *Outage {
	var o *Outage
	if errors.As(err, &o) && o.RetryAt != 0 {
		return o
	}
	return nil
}

// Invalid returns ErrInvalid with a message that says what to change.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", ErrInvalid, fmt.Errorf(format, args...))
}

// Ended returns the error of a context that has ended, with its cause.
func Ended(ctx context.Context) error {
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

// Stopped says why a call should not go on: its context has ended, or stop is closed.
func Stopped(ctx context.Context, stop <-chan struct{}) error {
	if ctx.Err() != nil {
		return Ended(ctx)
	}
	select {
	case <-stop:
		return ErrClosed
	default:
		return nil
	}
}
