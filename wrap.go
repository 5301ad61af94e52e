package leasehold

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A Rule says which [Mutex] guards a call with an argument of type T, and how it
// is taken. [Wrap] applies it to a function, and package httplock to a handler.
type Rule[T any] struct {
	// Name is required. The lock is Name + ":" + key: see [Rule.LockName].
	Name string
	// Key picks the lock for an argument; [ValueKey] uses all of it. With nil,
	// every call takes one lock, Name.
	Key func(T) (string, error)
	// Wait and Lease are those of [Mutex.TryLock]. Left zero, they make one
	// attempt, and renew the lease for as long as the call runs.
	Wait, Lease time.Duration
	// Limit, if above zero, lets that many calls run at once for each key. The lock is
	// then a [Semaphore], which is not re-entrant.
	Limit int
	// Busy is what a refused caller is told.
	Busy string
	// Options configure the lock.
	Options []LockOption
}

// With no colon in a key, a lock's name splits into Name and key in one way only.
var escapeKey = strings.NewReplacer("%", "%25", ":", "%3A")

// LockName returns the name of the lock that guards arg, as [Client.Mutex] and
// [Client.Inspect] take it: Name + ":" + key, with any ":" or "%" in the key
// written "%3A" or "%25". If Key fails, or the key is empty or takes the name
// over 4 KiB, the error is [ErrInvalid].
func (r Rule[T]) LockName(arg T) (string, error) {
	if r.Key == nil {
		return r.Name, nil
	}
	key, err := r.Key(arg)
	switch {
	case errors.Is(err, ErrInvalid):
		return "", r.wrap(err)
	case err != nil:
		return "", r.wrap(invalid("no key: %w", err))
	case key == "":
		return "", r.wrap(invalid("the key is empty; have Key return what tells this call from others"))
	}
	name := r.Name + ":" + escapeKey.Replace(key)
	if len(name) > maxName {
		return "", r.wrap(invalid("with its key the name has %d bytes; shorten it to %d, or hash the key", len(name), maxName))
	}
	return name, nil
}

// Wrap returns a function that runs fn as [Mutex.Do] does, under the lock that r
// picks for its argument. It is safe for concurrent use.
//
// Without a key or without the lock, fn does not run. A refused caller's error
// matches [ErrBusy], and its text is r.Busy if that is set. Otherwise the results
// are fn's, and the error is joined with [ErrLost] if the lock was lost meanwhile.
//
// Wrap panics, with an error that matches [ErrInvalid], if c or fn is nil or if
// no call could succeed under r.
func Wrap[In, Out any](c *Client, r Rule[In], fn func(context.Context, In) (Out, error)) func(context.Context, In) (Out, error) {
	if fn == nil {
		panic(r.wrap(invalid("the function is nil; pass the one to guard")))
	}
	if err := r.check(c); err != nil {
		panic(r.wrap(err))
	}
	r.Options = slices.Clone(r.Options)

	return func(ctx context.Context, in In) (out Out, err error) {
		name, err := r.LockName(in)
		if err != nil {
			return out, err
		}
		ran := false
		err = r.lock(c, name).do(ctx, r.Wait, r.Lease, func(ctx context.Context) (err error) {
			ran = true
			out, err = fn(ctx, in)
			return err
		})
		// An ErrBusy from fn, or in the cause of an ended context, is another lock's.
		if !ran && r.Busy != "" && errors.Is(err, ErrBusy) && !errors.Is(err, ctx.Err()) {
			err = &busyError{r.Busy, err}
		}
		return out, err
	}
}

// lock returns what one call takes.
func (r Rule[T]) lock(c *Client, name string) lock {
	if r.Limit != 0 {
		return lock{&c.Semaphore(name, r.Limit, r.Options...).spec, 1}
	}
	return c.Mutex(name, r.Options...).spec.whole()
}

// check says why no call could succeed under the rule.
func (r Rule[T]) check(c *Client) error {
	switch {
	case c == nil:
		return invalid("the Client is nil; pass one from New")
	case r.Key != nil && len(r.Name)+len(":k") > maxName:
		return invalid("the name has %d bytes, which leaves no room for a key within %d; shorten it", len(r.Name), maxName)
	}
	return r.lock(c, r.Name).check(r.Lease)
}

// wrap names the rule in err.
func (r Rule[T]) wrap(err error) error {
	return fmt.Errorf("leasehold: rule %.256q: %w", r.Name, err)
}

// A busyError is ErrBusy in a rule's own words.
type busyError struct {
	message string
	cause   error
}

func (e *busyError) Error() string { return e.message }
func (e *busyError) Unwrap() error { return e.cause }
