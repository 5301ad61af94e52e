package wire

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
)

// A Code is the script's answer to an operation that did not fail.
type Code uint8

// The codes.
const (
	OK   Code = 1 + iota
	Gone      // There is no such owner, lock or latch.
	Busy      // Another owner has the lock, or is ahead in its queue.
	bare      // OK, for a grant whose record is still to be written.
	// Elsewhere is for an undeclared key that its node cannot serve. The operation has not run.
	Elsewhere
)

// A Reply is what the script says of one operation. Fields that its verb does
// not give are zero.
type Reply struct {
	Code Code
	Err  error

	// A grant gives these.
	Token    int64
	Left     time.Duration // What is left of a lease that was taken over.
	Repeated bool          // The owner had the lock before this request.

	// A refusal gives these.
	Due  time.Duration // When a lease ends that may free the lock; negative if none does.
	Rank int64         // How many waiters are ahead.
	// Arrival is the score of the place that a first request has taken or found.
	Arrival int64

	// Bare is set if the holder has no record yet after a take, a depth or an inspection; see lua/first.lua.
	Bare bool
	// Holder is the owner that a refusal, a peek or an inspection names.
	Holder string
	// Found is the time left that a renewal found, if that is more than it asked for.
	Found time.Duration
	// Listeners is how many connections heard a release's announcement.
	Listeners int64
	// Notice is for a waiter of the same client, to which a release has handed the lock.
	Notice string

	Lock  *LockState
	Latch *LatchState
}

// A LatchState is what LatchRead found.
type LatchState struct {
	Count int64
	// Origin is the id that created the latch, and Round is how often it has been set since.
	Origin string
	Round  int64
}

// ErrNotALock is the error for a key that the library must leave alone.
var ErrNotALock = fault.Invalid("its key holds something that is not a lock; use another name or prefix")

// ErrShape is the error for a name that is in use as another kind.
func ErrShape(inUse Shape) error {
	return fault.Invalid("the name is in use as a %s; use that kind, or another name", inUse.Kind)
}

// Decode reads the script's reply to a verb: a code, an array that starts with
// one, or the text of an error.
func (r *Reply) Decode(verb *Verb, value any) {
	switch v := value.(type) {
	case int64:
		if r.Code = Code(v); r.Code == bare {
			r.Code, r.Bare = OK, true
		}
	case []any:
		if r.Code = Code(Fields(v).Number(0)); verb.read != nil {
			*r = verb.read(*r, v)
		}
	case string:
		r.Err = scriptError(v)
	}
	switch {
	case verb.Owned && errors.Is(r.Err, ErrNotALock):
		r.Code, r.Err = Gone, nil
	case r.Err == nil && (r.Code < OK || r.Code > Busy):
		r.Err = &fault.Outage{Cause: fmt.Errorf("unexpected reply %v", value), Lasting: true}
	}
}

func scriptError(text string) error {
	if shape, ok := strings.CutPrefix(text, "SHAPE "); ok {
		return ErrShape(parseShape(shape))
	}
	if strings.Contains(text, "WRONGTYPE") {
		return ErrNotALock
	}
	passing := slices.ContainsFunc(passingSigns, func(sign string) bool { return strings.Contains(text, sign) })
	return &fault.Outage{Cause: errors.New(text), Lasting: !passing}
}

// passingSigns mark the states in which a server refuses a script's commands for a
// time. Any other failure inside the script would only come again.
var passingSigns = []string{
	"OOM", "READONLY", "NOREPLICAS", "MISCONF", "MASTERDOWN", "LOADING", "BUSY", "TRYAGAIN", "CLUSTERDOWN",
	"non local key", "cluster is down", "slot", "migrat",
}

// Fields is a reply in the form of an array. What it lacks reads as zero.
type Fields []any

// Number returns the number at i.
func (f Fields) Number(i int) (n int64) {
	if i < len(f) {
		n, _ = f[i].(int64)
	}
	return n
}

// Text returns the string at i.
func (f Fields) Text(i int) (s string) {
	if i < len(f) {
		s, _ = f[i].(string)
	}
	return s
}

func readTake(r Reply, f Fields) Reply {
	if r.Code == OK {
		r.Token, r.Repeated = f.Number(1), f.Number(2) == 1
	} else {
		r.Due, r.Rank, r.Holder, r.Arrival = clock.Millis(f.Number(1)), f.Number(2), f.Text(3), f.Number(4)
	}
	return r
}

func readResume(r Reply, f Fields) Reply {
	r.Left, r.Token, r.Repeated = clock.Millis(f.Number(1)), number(f.Text(2)), f.Number(3) == 1
	return r
}

func readRenew(r Reply, f Fields) Reply {
	r.Found = clock.Millis(f.Number(1))
	return r
}

func readRelease(r Reply, f Fields) Reply {
	r.Listeners, r.Notice = f.Number(1), f.Text(2)
	return r
}

func readPeek(r Reply, f Fields) Reply {
	r.Lock, r.Holder = &LockState{Used: f.Number(1), Shape: parseShape(f.Text(2))}, f.Text(3)
	return r
}

func readLatch(r Reply, f Fields) Reply {
	r.Latch = &LatchState{Count: f.Number(1), Round: f.Number(2), Origin: f.Text(3)}
	return r
}
