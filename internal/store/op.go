package store

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/sender"
	"github.com/leasehold/leasehold/internal/wire"
)

// An Op is one verb on one key, with its re-sends. Its exported fields are set
// before it is sent.
type Op struct {
	sender.Message
	// Owner is set if the Op speaks for an owner of this Client.
	Owner *Owner
	// Deadline is when re-sends stop. If it is zero, they stop after the timeout.
	Deadline clock.Instant
	// Persist is how long after its start a release is re-sent in the background.
	Persist time.Duration
	// Until is how long the caller of a take would go on asking if refused, and
	// Backoff is what the last refusal gave it to pass on.
	Until   clock.Instant
	Backoff int
	// Waited is set if an earlier attempt of that caller has failed.
	Waited bool
	// Tidy marks the release of an owner that was refused, which nobody needs to hear of.
	Tidy bool
	// Then receives the Op once it has its reply, and must not block. If it is nil,
	// the reply is waited for.
	Then func(*Op)

	session *Session
	whole   *Op // It is set if this Op is one server's part of another.
	alone   [1]*Op
	bell    clock.Bell
	transit transit

	mu      sync.Mutex    // It guards cause and reply, and the changes of state.
	state   atomic.Uint32 // It holds an opState.
	cleared atomic.Bool   // Enough servers are rid of the owner, so a release need not persist.
	cause   error         // The latest failure.
	reply   Reply
}

type opState = uint32

const (
	pending  opState = iota
	answered         // The reply is final.
	dropped          // The caller has stopped waiting, and the reply says why.
)

// A Reply is the outcome of an Op: what the script said, and what the Store adds.
type Reply struct {
	wire.Reply
	// Sent is when the transmission that it answers was sent. Leases count from then.
	Sent clock.Instant
	// Server identifies the data set that answered, or is empty if that is unknown.
	Server string
	From   *primary.Server
	// Weight is that of the request.
	Weight int64
	// Queued is set if a refused owner has a place in the queue.
	Queued bool
	// Twinned is set if another server may have the request too: one that got an earlier
	// transmission, or a replica where only acknowledgements protect.
	Twinned bool
	// Unexplained is set if the server knew the owner before any request of it could
	// have got there.
	Unexplained bool
	// Unsent is set if a release needed no sending, as the server was never reached.
	Unsent bool
	// RetryAt is set if a refusal is tentative. Nobody will announce its end, so the
	// caller asks again at that time, and passes Backoff on.
	RetryAt clock.Instant
	Backoff int
}

// Failed returns the Reply that is only an error.
func Failed(err error) Reply { return Reply{Reply: wire.Reply{Err: err}} }

// ErrSilent is the outcome of an Op that is not answered by its deadline.
var ErrSilent error = &fault.Outage{Cause: sender.ErrTimeout}

// Findable reports whether an attempt that failed with err may have left a place
// or a grant that the same owner's next request can find and use.
func Findable(err error) bool {
	return fault.Passing(err) && !errors.Is(err, sender.ErrUnacked) && !errors.Is(err, sender.ErrOverloaded) && !errors.Is(err, primary.ErrGrace)
}

// Append adds op to a list. A list of one lives in the Op, so that the commonest
// call allocates none.
func Append(ops []*Op, op *Op) []*Op {
	if len(ops) > 0 {
		return append(ops, op)
	}
	op.alone[0] = op
	return op.alone[:]
}

// Wait returns nil once the Op has its reply, and otherwise why it stopped waiting.
func (op *Op) Wait(ctx context.Context, stop <-chan struct{}, deadline clock.Instant) error {
	for op.state.Load() == pending {
		now := op.session.Clock.Now()
		if now >= deadline {
			return ErrSilent
		}
		op.bell.RingBy(deadline, now)
		select {
		case <-op.bell.C:
		case <-ctx.Done():
			return fault.Ended(ctx)
		case <-stop:
			return fault.ErrClosed
		}
	}
	return nil
}

// Reply gives a Store the reply of an Op that it has waited for, to read or amend.
func (op *Op) Reply() *Reply { return &op.reply }

// Outcome returns the reply, and ends the Op's use.
func (op *Op) Outcome() Reply {
	op.mu.Lock()
	// An Op that was dropped or divided may still be on its way to a server.
	reply, reusable := op.reply, op.state.Load() == answered && op.transit.server != nil
	op.mu.Unlock()
	if s := op.session; reusable {
		*op = Op{bell: op.bell}
		s.ops.Put(op)
	} else {
		op.bell.Silence()
	}
	return reply
}

// Settle gives the Op its reply, unless it has one.
func (op *Op) Settle(reply *Reply) {
	op.mu.Lock()
	if op.state.Load() != pending {
		op.mu.Unlock()
		return
	}
	op.reply = *reply
	op.state.Store(answered)
	then, bell := op.Then, op.bell.C // The Op may be reused as soon as it is unlocked.
	op.mu.Unlock()
	if then != nil {
		then(op)
	} else {
		clock.Ring(bell)
	}
}

// drop notes that the caller has stopped waiting, and gives err as the reply if
// there is none yet.
func (op *Op) drop(err error) {
	op.mu.Lock()
	defer op.mu.Unlock()
	if op.state.Swap(dropped) != pending {
		return
	}
	if errors.Is(err, ErrSilent) && op.cause != nil {
		err = op.cause
	}
	op.reply = Failed(err)
}

// blame notes a failure, and returns the one to report. Any other cause says more
// than that time is up.
func (op *Op) blame(err error) error {
	op.mu.Lock()
	defer op.mu.Unlock()
	if op.cause == nil || !errors.Is(err, sender.ErrTimeout) {
		op.cause = err
	}
	return op.cause
}

// Divide returns a copy of the Op for each of n servers. The parts stop being
// re-sent when the whole is settled.
func (op *Op) Divide(n int, then func(server int, part *Op)) []Op {
	parts := make([]Op, n)
	for i := range parts {
		p := &parts[i]
		p.Message, p.Deadline, p.Persist = op.Message, op.Deadline, op.Persist
		p.session, p.whole, p.Then = op.session, op, func(part *Op) { then(i, part) }
		if op.Owner != nil {
			p.Owner = op.Owner.part(i, n)
		}
	}
	return parts
}

// Clear tells the parts of a release that what they have missed keeps nobody out.
func (op *Op) Clear() { op.cleared.Store(true) }

// root returns the Op that the caller knows.
func (op *Op) root() *Op {
	if op.whole != nil {
		return op.whole
	}
	return op
}
