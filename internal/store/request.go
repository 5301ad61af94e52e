package store

import (
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/primary"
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

// Outgoing implements sender.Op.
func (r *request) Outgoing() *sender.Message { return &r.Message }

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
	reply := Reply{Sent: t.sent, Weight: r.Weight, Server: a.Standing.ID, From: a.Standing.Server, Twinned: a.NeedsAcks || t.effect != none}
	reply.Decode(r.Verb, a.Value)
	reply.Queued = reply.Code == wire.Busy && r.Flags.Has(wire.Queue)
	reply.Bare = reply.Bare && t.server.cfg.Bare // Elsewhere a holder with no record will never have one.
	reply.Unexplained = reply.Repeated && r.Flags.Has(wire.First) && !t.known && t.effect == none
	if r.Verb == wire.Release && reply.Err == nil {
		r.released(&reply, &a.Standing)
	}
	if reply.Notice != "" {
		t.server.cfg.Notice(reply.Notice)
	}
	if refused := reply.Code == wire.Busy && !reply.Queued || errors.Is(reply.Err, fault.ErrInvalid); !refused {
		t.effect = max(t.effect, ran)
	}
	if !fault.Passing(reply.Err) {
		t.server.silence.answered()
	}

	switch d := a.Standing.Deferral; {
	case reply.Err != nil:
		r.fail(reply.Err)
	case d != nil && r.putOffBy(d, reply.Code == wire.OK && !a.Acked):
		reply.Err = &fault.Outage{Cause: d.Err, RetryAt: d.RetryAt, Limit: d.Limit}
		r.finish(&reply)
	case reply.Code == wire.OK && a.Unacked != nil:
		r.fail(fault.Unavailable(a.Unacked))
	default:
		r.credit(&reply, a)
		r.finish(&reply)
	}
}

// putOffBy reports whether the reply cannot count while its server is in that state.
// trusted is set if the reply is a success that would rest on trust.
func (r *request) putOffBy(d *primary.Deferral, trusted bool) bool {
	if errors.Is(d.Err, primary.ErrGrace) {
		// Not even a refusal is final, since a lock that has come back is about to go.
		return r.Verb.Admits
	}
	return trusted && (r.Verb.Admits || r.Flags.Has(wire.First))
}

// released takes in the reply to a release, and keeps the release for a new primary.
func (r *request) released(reply *Reply, s *primary.Standing) {
	// A release that finds no owner still succeeds in two cases. An earlier transmission
	// may have removed the owner, even if it then failed on a key of a migrating slot.
	// Or a failover has lost the grant, and the grace has kept others out.
	if reply.Code == wire.Gone && (r.transit.effect != none || r.Owner != nil && r.Owner.outlived(s.Server)) {
		reply.Code = wire.OK
	}
	if server := r.transit.server; s.Server != nil && s.At >= s.Server.Durable() && server.log.add(s, (*Op)(r)) {
		server.tendAt(s.At.Add(clock.Grid))
	}
}

// credit gives the owner the lease or the place that a reply confirms.
func (r *request) credit(reply *Reply, a *sender.Answer) {
	switch {
	case r.Owner == nil:
	case reply.Queued:
		r.Owner.queuedAt(&a.Standing)
	case reply.Code == wire.OK && r.Promises():
		server := a.Standing.Server
		if a.Acked {
			server = nil
		}
		r.Owner.back(server, promise{a.Standing.At, clock.SafeUntil(reply.Sent, max(r.TTL, reply.Left))})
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
		now := r.session.Clock.Now()
		if r.Verb == wire.Release {
			r.TTL = max(r.TTL-now.Sub(t.sent), 0) // MinHold runs on meanwhile.
		}
		t.sent = now
		t.server.sender.Submit(r)
	})
}

// retry reports whether to send the request again after a failure, and when.
func (r *request) retry(err error) (pause time.Duration, again bool) {
	root, t := (*Op)(r).root(), &r.transit
	now, timeout := r.session.Clock.Now(), r.session.Timeout
	again = root.state.Load() == pending && Findable(err)
	pause = min(time.Duration(t.tries*t.tries)*5*time.Millisecond, 200*time.Millisecond)
	switch r.Verb.Resend {
	case wire.OnlyIfUnsent:
		again = again && t.effect != maybe
	case wire.UntilDone:
		// Even a wrong password may be mended while the lock is still keeping others out.
		again = !errors.Is(err, redis.ErrClosed)
		if !root.cleared.Load() {
			t.deadline = max(t.deadline, min(t.began.Add(r.Persist), now.Add(persistEvery+timeout)))
		}
	}
	if now.Sub(t.began) > timeout { // Nobody waits for this one any more.
		pause, again = persistEvery, again && t.server.ctx.Err() == nil
	}
	return pause, again && now.Add(pause) < t.deadline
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
