package quorum

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// A call is one use of Do.
type call struct {
	*Quorum
	ctx      context.Context
	stop     <-chan struct{}
	deadline clock.Instant
	// former are the ids that the call has given back. A vote for one of those is a leftover.
	former []string
}

// Do implements store.Store.
func (q *Quorum) Do(ctx context.Context, stop <-chan struct{}, deadline clock.Instant, ops []*store.Op) {
	c := call{Quorum: q, ctx: ctx, stop: stop, deadline: deadline}
	if ops[0].Verb.Vote != wire.LookFirst {
		c.settle(ops)
		return
	}
	for _, op := range ops {
		reply := c.force(op)
		op.Settle(&reply)
	}
}

// ask puts the Ops to the vote once.
func (c *call) ask(ops []*store.Op) []result {
	for _, op := range ops {
		op.Deadline = c.deadline
	}
	ballots := c.send(ops)
	store.Await(c.ctx, c.stop, c.deadline, ops)
	results := make([]result, len(ops))
	for i, b := range ballots {
		results[i] = b.outcome()
	}
	return results
}

// settle puts the Ops to the vote, and repeats each vote that is split until half
// the time to the deadline is used up.
//
// A split mostly shows rivals that are about to give the lock back, or what a
// release has yet to remove. It ends by itself, and wakes nobody when it does.
func (c *call) settle(ops []*store.Op) []result {
	results := c.ask(ops)
	var limit clock.Instant
	for splits := ops[0].Backoff + 1; ; splits++ {
		var unsure []int
		for i, op := range ops {
			if c.unsure(op, results[i]) {
				unsure = append(unsure, i)
			}
		}
		if unsure == nil {
			c.leaveToCaller(ops, results, splits)
			return results
		}
		now := c.session.Clock.Now()
		if limit == 0 {
			limit = now.Add(c.deadline.Sub(now) / 2)
		}
		if now >= limit {
			c.leaveToCaller(ops, results, splits)
			return results
		}

		again := make([]*store.Op, len(unsure))
		for j, i := range unsure {
			again[j] = c.repeat(ops[i], splits)
		}
		c.sleep(min(rand.N(span(splits)), limit.Sub(now)))
		for j, res := range c.ask(again) {
			// A recount that runs out of time leaves the answer before it.
			if i, reply := unsure[j], again[j].Outcome(); fault.Passing(reply.Err) {
				limit = now
			} else {
				*ops[i].Reply(), results[i] = reply, res
			}
		}
	}
}

// unsure reports whether a result is too weak to be the answer. A caller that waits will
// ask again anyway, so it may be refused on a split vote if some owner could have a majority.
func (c *call) unsure(op *store.Op, res result) bool {
	return res.standing == unheld ||
		res.standing == split && c.session.Clock.Now() >= op.Until ||
		c.leftover(res)
}

// leftover reports whether a refusal is for an id that the call itself has given back.
func (c *call) leftover(res result) bool {
	return res.reply.Code == wire.Busy && slices.Contains(c.former, res.reply.Holder)
}

var errLeftover = &fault.Outage{Cause: errors.New("the servers have been too slow to undo this call's own split vote")}

// leaveToCaller tells the callers whose votes are still split when to ask again. One
// that only its own leftover keeps out has met an outage, and no other owner.
func (c *call) leaveToCaller(ops []*store.Op, results []result, splits int) {
	for i, res := range results {
		if reply := ops[i].Reply(); res.standing >= split {
			reply.RetryAt, reply.Backoff = c.session.Clock.Now().Add(rand.N(span(splits))), splits
		} else if c.leftover(res) {
			*reply = store.Failed(errLeftover)
		}
	}
}

// repeat returns an Op that asks the same again. An owner first gives back the
// servers that it has won, so that a rival can have a majority. A release ends an
// owner for good, so it goes on under a new id.
func (c *call) repeat(op *store.Op, splits int) *store.Op {
	id := op.ID
	if op.Owner != nil {
		id = c.session.NewID()
		former := op.Owner.Succeed(id)
		c.former = append(c.former, former.ID)
		release := c.session.NewOp(wire.Terms{Verb: wire.Release, Shape: op.Shape, Weight: op.Weight}, op.Key, former.ID)
		release.Owner, release.Tidy, release.Persist = former, true, op.TTL
		c.Send(store.Append(nil, release))
	}
	again := c.session.NewOp(op.Terms, op.Key, id)
	again.Owner, again.Awaited, again.Until, again.Backoff = op.Owner, op.Awaited, op.Until, splits
	return again
}

// span is the longest pause after so many split votes. It doubles up to a second.
func span(splits int) time.Duration { return time.Millisecond << min(splits, 10) }

func (c *call) sleep(d time.Duration) {
	select {
	case <-time.After(d):
	case <-c.ctx.Done(): // The next vote reports it.
	case <-c.stop:
	}
}

// force looks who holds the lock, and breaks those owners by name.
func (c *call) force(op *store.Op) store.Reply {
	ask := func(verb *wire.Verb, id string) (store.Reply, result) {
		terms := op.Terms
		terms.Verb = verb
		one := c.session.NewOp(terms, op.Key, id)
		c.deadline = c.session.Clock.Now().Add(c.session.Timeout)
		res := c.settle(store.Append(nil, one))[0]
		return one.Outcome(), res
	}
	code := wire.Gone
	// A hand-over, or an Unlock under MinHold, may rename the owner meanwhile.
	for tries := 0; code != wire.OK && tries < 3; tries++ {
		seen, res := ask(wire.Peek, "")
		if seen.Code != wire.OK {
			return seen
		}
		if res.standing == split {
			code = wire.OK // No majority could confirm that these were broken.
		}
		for _, owner := range res.holders {
			broken, _ := ask(wire.Break, owner)
			if broken.Err != nil {
				return broken
			}
			code = min(code, broken.Code)
		}
	}
	return store.Reply{Reply: wire.Reply{Code: code}}
}
