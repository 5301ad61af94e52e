package store

import (
	"errors"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/sender"
	"github.com/leasehold/leasehold/internal/wire"
)

// persistEvery is the pause between re-sends that nobody waits for.
const persistEvery = time.Second

// A request is an Op as the sender sees it.
type request Op

// A transit is an Op's way to one server. It belongs to whoever is sending the Op.
type transit struct {
	server   *Server
	began    clock.Instant
	sent     clock.Instant // The time of the latest transmission.
	deadline clock.Instant
	tries    int
	effect   effect
	known    bool // The server may know the owner from an earlier Op.
}

// An effect is what the transmissions so far may have done on the server.
type effect uint8

const (
	none  effect = iota // They were refused, or never sent.
	ran                 // One ran, and all were answered.
	maybe               // One went unanswered. It may have run, and it may yet.
)

// Traits implements sender.Op.
func (r *request) Traits() sender.Traits {
	return sender.Traits{Key: r.Key, Patience: r.Patience, Ack: r.Promises(), OneKey: r.Verb.OneKey}
}

// Wanted implements sender.Op.
func (r *request) Wanted(now clock.Instant) bool {
	return now < r.transit.deadline && (r.Verb.Resend == wire.UntilDone || (*Op)(r).root().state.Load() != dropped)
}

// Done implements sender.Op.
func (r *request) Done(a *sender.Answer) {
	t := &r.transit
	if a.Err != nil {
		if a.InDoubt {
			t.effect = maybe
		}
		r.fail(fault.Unavailable(a.Err))
		return
	}
	reply := Reply{Sent: t.sent, Server: a.Server, Twinned: a.Replicated || t.effect != none}
	reply.Decode(r.Verb, a.Value)
	reply.Queued = reply.Code == wire.Busy && r.Flags.Has(wire.Queue)
	reply.Bare = reply.Bare && t.server.cfg.Bare // Elsewhere a holder with no record will never have one.
	reply.Unexplained = reply.Repeated && r.Flags.Has(wire.First) && !t.known && t.effect == none
	if r.Verb == wire.Release && reply.Code == wire.Gone && t.effect == maybe {
		reply.Code = wire.OK // The earlier transmission did it.
	}
	if refused := reply.Code == wire.Busy && !reply.Queued || errors.Is(reply.Err, fault.ErrInvalid); !refused {
		t.effect = max(t.effect, ran)
	}
	if !fault.Passing(reply.Err) {
		t.server.silence.answered()
	}
	if reply.Code == wire.OK && a.Unacked != nil && r.Promises() {
		reply.Err = fault.Unavailable(a.Unacked)
	}
	if reply.Err != nil {
		r.fail(reply.Err)
	} else {
		r.finish(&reply)
	}
}

// fail sends the request again if that can help, and finishes it if not.
func (r *request) fail(err error) {
	op, t := (*Op)(r), &r.transit
	if op.whole != nil {
		_ = op.whole.blame(err)
	}
	err = op.blame(err)
	pause, again := r.retry(err)
	if !again {
		reply := Failed(err)
		r.finish(&reply)
		return
	}
	t.tries++
	time.AfterFunc(pause, func() {
		t.sent = r.session.Clock.Now()
		t.server.sender.Submit(r)
	})
}

// retry reports whether to send the request again after a failure, and when.
func (r *request) retry(err error) (pause time.Duration, again bool) {
	root, t := (*Op)(r).root(), &r.transit
	now, timeout := r.session.Clock.Now(), r.session.Timeout
	again = root.state.Load() == pending
	pause = min(time.Duration(t.tries*t.tries)*5*time.Millisecond, 200*time.Millisecond)
	switch r.Verb.Resend {
	case wire.OnlyIfUnsent:
		again = again && t.effect != maybe
	case wire.UntilDone:
		again = true
		if !root.cleared.Load() {
			t.deadline = max(t.deadline, min(t.began.Add(min(r.Persist, time.Minute)), now.Add(persistEvery+timeout)))
		}
	}
	if now.Sub(t.began) > timeout { // Nobody waits for this one any more.
		pause, again = persistEvery, again && !t.server.closed.Load()
	}
	return pause, again && Findable(err) && now.Add(pause) < t.deadline
}

// finish ends the request's dealings with the server.
func (r *request) finish(reply *Reply) {
	if r.Verb == wire.Release {
		defer r.transit.server.releases.Add(-1)
	} else if r.Flags.Has(wire.First) {
		r.Owner.arrive(r, reply.Err == nil)
	}
	(*Op)(r).Settle(reply)
}
