package plainkey

import (
	"math/rand/v2"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

var errNoKey = fault.Invalid("the function given to WithPlainKeys returns no key for this name")

// take asks for the hashes and the plain keys.
//
// The hash comes first: only its holder keeps asking for the plain key, and the rest
// wait in the hash's queue. A first attempt asks for both at once, and gives the plain
// key back if the hash is busy.
func (c call) take(ops []*store.Op) {
	for _, op := range ops {
		if op.Owner.Companion != nil {
			continue
		}
		if op.Owner.Companion = (&store.Companion{Key: c.keyOf(op.Key)}); op.Owner.Companion.Key == "" {
			failAll(ops, errNoKey)
			return
		}
	}
	now := c.session.Clock.Now()
	twins := c.both(ops, func(op *store.Op) *store.Op {
		if companion := op.Owner.Companion; companion.Turn || !op.Waited && c.standBack(op, now) == 0 {
			return c.takeTwin(op)
		}
		return nil
	})
	for i, op := range ops {
		c.conclude(op, twins[i])
	}
}

func failAll(ops []*store.Op, err error) {
	reply := store.Failed(err)
	for _, op := range ops {
		op.Settle(&reply)
	}
}

func (c call) takeTwin(op *store.Op) *store.Op {
	companion := op.Owner.Companion
	if companion.Owner == nil {
		companion.Owner = &store.Owner{ID: c.session.NewID()}
	}
	twin := c.twin(wire.Take, op, companion.Key, companion.Owner)
	twin.Flags, twin.Until = wire.First, op.Until
	return twin
}

// standBack returns until when a caller that waits leaves the plain key to the other
// libraries, or 0.
func (c call) standBack(op *store.Op, now clock.Instant) clock.Instant {
	if until := c.turns.next(op.Owner.Companion.Key, op.Waited, now); until > now && until.Add(clock.Grid) < op.Until {
		return until
	}
	return 0
}

// conclude turns the replies on the hash and on the plain key into one. twin is nil if
// the plain key has not been asked for.
func (c call) conclude(op, twin *store.Op) {
	reply, companion := op.Reply(), op.Owner.Companion
	if reply.Err != nil || reply.Code != wire.OK {
		if twin != nil {
			twin.Outcome()
		}
		if !store.Findable(reply.Err) {
			c.giveBack(op)
		}
		// A reservation of the hash alone is nothing to start work on.
		companion.Turn, reply.Twinned = false, true
		return
	}

	companion.Turn = true
	if twin == nil {
		if until := c.standBack(op, c.session.Clock.Now()); until != 0 {
			c.keepTurn(op, until)
			return
		}
		twin = c.takeTwin(op)
		c.do(twin)
	}
	plain := c.outlastLeftovers(op, twin.Outcome())
	merge(reply, plain)
	switch now := c.session.Clock.Now(); {
	case plain.Err != nil:
		if !store.Findable(plain.Err) {
			c.giveBack(op)
		}
	case plain.Code == wire.OK:
		companion.Since = now
	default:
		c.giveBack(op)
		companion.Polls++
		c.keepTurn(op, now.Add(pollPause(companion.Polls)))
	}
}

// keepTurn makes the reply a refusal after which a caller that waits keeps the hash.
func (c call) keepTurn(op *store.Op, retryAt clock.Instant) {
	*op.Reply() = store.Reply{
		Reply: wire.Reply{Code: wire.Busy, Due: -1}, RetryAt: retryAt, Twinned: true,
		Queued: c.session.Clock.Now() < op.Until,
	}
}

// pollPause is the time to the next look at a plain key, whose release nobody announces.
// It is random, so as not to fall in step with a holder that loops.
func pollPause(polls int) time.Duration {
	return time.Millisecond + rand.N(min(2*time.Millisecond+time.Duration(polls)*50*time.Microsecond, 40*time.Millisecond))
}

// outlastLeftovers asks again, briefly, while the plain key is that of a leasehold
// owner. Since that owner lacks the hash, it is about to give the key back, and a
// caller with no wait must not be refused for it.
func (c call) outlastLeftovers(op *store.Op, plain store.Reply) store.Reply {
	clk := c.session.Clock
	limit := clk.Now().Add(c.deadline.Sub(clk.Now()) / 4)
	for pause := time.Millisecond; plain.Err == nil && plain.Code == wire.Busy && wire.IsOwner(plain.Holder); pause *= 2 {
		if now := clk.Now(); now < op.Until || now.Add(pause) > limit {
			break
		}
		c.giveBack(op)
		select {
		case <-time.After(pause):
		case <-c.ctx.Done(): // The next request reports it.
		}
		twin := c.takeTwin(op)
		c.do(twin)
		plain = twin.Outcome()
	}
	return plain
}

// giveBack ends the owner of the plain key, if any server may know it.
func (c call) giveBack(op *store.Op) {
	companion := op.Owner.Companion
	if owner := companion.Owner; owner != nil && owner.Known() {
		release := c.twin(wire.Release, op, companion.Key, owner)
		release.TTL, release.Deadline, release.Persist = 0, 0, op.TTL
		c.Store.Store.Send(store.Append(nil, release))
	}
	companion.Owner = nil
}
