package leasehold

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// A leaseState is a step in an owner's life, as docs/protocol.md draws it.
type leaseState uint8

const (
	asking   leaseState = iota // Its first request has not been answered.
	queued                     // It has a place in the queue.
	reserved                   // It works on a reservation that is still to be confirmed.
	held
	lost
	released
)

// An upkeep says for how long a lease is renewed.
type upkeep uint8

const (
	fixed             upkeep = iota // It is never renewed.
	whileContextLasts               // It is renewed until its hold is released or its context ends.
	untilReleased                   // The release is certain, so renewal outlasts the context.
)

// A lease is one owner's right to one key, for a time. The outermost hold of a
// name and those that re-enter it share one. Once it has been started, it is
// guarded by Client.mu.
type lease struct {
	store.Owner
	root   *Hold
	inner  map[*Hold]struct{} // The unreleased holds that re-enter it.
	target *target
	token  int64
	weight int64 // It is that of the root, until a downgrade.
	length time.Duration
	err    error // Why it was lost.

	state      leaseState
	renewed    bool
	bare       bool // Redis has no record of it yet; see lua/first.lua.
	trimmed    bool // A request that lowers its time left has been sent.
	twinned    bool // A second server or a second key may be involved, so work must not start on a reservation alone.
	depth, seq int32
	bareDepths atomic.Int32 // How many writes of its depth were answered at their first transmission and left no record.
	exclusive  int32        // How many of its holds are not readers'.
	pins       int32        // How many of its holds are renewed until they are released.
	index      int32        // Its place in the watchdog's heap, or -1.

	heard      clock.Instant // When the latest confirmed request was sent.
	expiry     clock.Instant // The server keeps the lease at least until this time.
	end        clock.Instant // The expiry, less the margin for clock drift and late timers.
	asked      clock.Instant // No request of its owner can have made it last longer than this.
	renewAt    clock.Instant
	renewUntil clock.Instant // The end of MaxHold.
	keepUntil  clock.Instant // The end of MinHold.
	checkAt    clock.Instant
	due        clock.Instant // When the watchdog next looks.
}

func newLease(h *Hold, t *target) *lease {
	l := &lease{root: h, target: t, weight: h.lock.weight, index: -1, renewUntil: clock.Never}
	l.ID = h.lock.client.session.NewID()
	return l
}

// renewalAfter is when to renew a lease that was given its whole length at that time.
func (l *lease) renewalAfter(sent clock.Instant) clock.Instant {
	return sent.Add(l.length / 3).Floor(min(l.length/30, clock.Grid))
}

// shared reports whether the lease is a reader's.
func (l *lease) shared() bool { return lock{l.root.lock.spec, l.weight}.shared() }

// downgrade makes a writer a reader once only read holds are left. Each Op tells Redis
// from then on, so it does not matter which of them arrives first.
func (l *lease) downgrade(now clock.Instant) {
	if l.exclusive == 0 && now >= l.keepUntil {
		l.weight = 1
	}
}

// cut is the length to which others may cut the lease at any time.
func (l *lease) cut() time.Duration {
	if l.shared() {
		return l.root.lock.client.layout.ReaderCut()
	}
	return clock.Longest
}

// confirm takes in that a request which was sent at that time has left at least ttl.
func (l *lease) confirm(sent clock.Instant, ttl time.Duration) {
	l.heard, l.end = max(l.heard, sent), max(l.end, clock.SafeUntil(sent, ttl))
	l.expiry = max(l.expiry, sent.Add(ttl))
}

// promised is the time up to which the server has given the lease.
func (l *lease) promised() clock.Instant { return min(l.end, clock.SafeUntil(l.heard, l.cut())) }

// deadline is the time up to which the lease can be relied on, even through a failover.
func (l *lease) deadline() clock.Instant { return min(l.promised(), l.BackedUntil()) }

// restatement is the TTL that asks for the lease again as it stands, or 0 if the
// replicas have all of it. A new primary may have only an earlier, shorter one.
func (l *lease) restatement(now clock.Instant) time.Duration {
	if l.BackedUntil() >= l.end {
		return 0
	}
	return max(l.expiry.Sub(now), time.Millisecond)
}

// failure says why the lease cannot be relied on at now. A deadline that has
// passed is final: no later answer revives it.
func (l *lease) failure(now clock.Instant) error {
	switch {
	case l.err != nil:
		return l.err
	case now >= l.promised():
		return l.error(fmt.Errorf("%w: %s", errExpired, l.whyNotRenewed(now)))
	case now >= l.BackedUntil():
		return l.error(errUnbacked)
	}
	return nil
}

// whyNotRenewed says why the lease has run out, and what to do about it.
func (l *lease) whyNotRenewed(now clock.Instant) string {
	switch {
	case !l.renewed:
		return "it was fixed at " + l.length.String() + "; give a longer one, or AutoRenew, or add Renewed()"
	case now >= l.renewUntil:
		return "MaxHold had stopped its renewal; finish sooner, or raise MaxHold"
	case l.root.lock.client.isClosed():
		return "Close had stopped its renewal; use Shutdown to let work finish"
	case l.pins == 0 && l.root.ctx.Err() != nil:
		return "renewal stopped when the context given to Lock ended; if that was only to bound the wait, add UntilUnlock()"
	}
	return "Redis did not answer its renewals in time; use a longer lease to outlast such an outage"
}

func (l *lease) error(err error) error { return &LockError{l.root.lock.kind, l.target.name, err} }

// op returns an Op in the name of the lease's owner.
func (l *lease) op(verb *wire.Verb, ttl time.Duration) *store.Op {
	op := l.root.lock.op(verb, l.target.key, l.ID)
	op.Owner, op.TTL = &l.Owner, ttl
	if l.weight != op.Weight {
		op.Weight, op.Flags = l.weight, wire.Downgraded
	}
	return op
}

// confirmOp turns a reservation into the lease. In Redis it is a check-in.
func (l *lease) confirmOp() *store.Op { return l.op(wire.Confirm, l.length) }

// depthOp writes the depth to Redis, and the record if there is none.
func (l *lease) depthOp(ttl time.Duration) *store.Op {
	op := l.op(wire.Depth, ttl)
	l.seq++
	op.Seq, op.Depth, op.Label = l.seq, l.depth, l.root.lock.label
	return op
}

// reentryOp is depthOp for a hold that comes or goes inside another. It leaves a bare
// lease bare, since the watchdog writes the record soon enough.
func (l *lease) reentryOp(ttl time.Duration) *store.Op {
	bare := l.unrecorded() && ttl == 0
	op := l.depthOp(ttl)
	if bare {
		op.Flags |= wire.NoRecord
	}
	return op
}

// unrecorded reports whether Redis has no record of the lease, and no write of its
// depth is on its way. If one may be, the next write must create the record, because
// only the record's sequence number can refuse a write that arrives late.
func (l *lease) unrecorded() bool { return l.bare && l.seq == l.bareDepths.Load() }

// wroteDepth takes in the reply to any Op that may have been a reentryOp.
func (l *lease) wroteDepth(reply *store.Reply) {
	if reply.Bare && !reply.Twinned {
		l.bareDepths.Add(1)
	}
}

// extendOp makes the lease last at least ttl, for a caller that will rely on it.
func (l *lease) extendOp(ttl time.Duration, now clock.Instant) *store.Op {
	l.ask(ttl, now)
	if l.trimmed {
		return l.depthOp(ttl) // Its sequence number keeps a late trim from undoing it.
	}
	return l.op(wire.Renew, ttl)
}

// ask notes that ttl is about to be asked for. Re-sends may go on for a timeout.
func (l *lease) ask(ttl time.Duration, now clock.Instant) {
	l.asked = max(l.asked, now.Add(ttl).Add(l.root.lock.client.timeout))
}

// trimOp brings down a time left that no request explains, as there is after the
// server's clock has stepped back. Otherwise a dead holder would keep the lock for
// all of that time. It returns nil if found is as it should be.
func (l *lease) trimOp(found time.Duration, now clock.Instant) *store.Op {
	const slack = 5 * time.Second
	due := max(l.asked, l.expiry, l.keepUntil).Sub(now)
	if l.renewed {
		due = max(due, l.length) // A renewal may be on its way.
	}
	if l.state != held || found <= due+slack+found/50 {
		return nil
	}
	op := l.depthOp(max(due, time.Millisecond))
	op.Flags, l.trimmed = op.Flags|wire.Exact, true
	return op
}

// releaseOp ends the owner, and keeps others out for what is left of MinHold. It
// returns nil if no server can know the owner.
func (l *lease) releaseOp(now clock.Instant) *store.Op {
	if !l.Known() {
		return nil
	}
	op := l.op(wire.Release, max(l.keepUntil.Sub(now), 0))
	op.Persist = max(l.expiry.Sub(now), l.length, op.TTL)
	if l.unrecorded() {
		op.Flags |= wire.NoRecord
	}
	if op.TTL > 0 {
		op.Label = l.root.lock.label
	}
	return op
}

func (l *lease) appendHolds(holds []*Hold) []*Hold {
	holds = append(holds, l.root)
	for h := range l.inner {
		holds = append(holds, h)
	}
	return holds
}

// losses are holds that are to be told, once Client.mu is released.
type losses []*Hold

// add marks a lease and its holds as lost. Client.mu is held.
func (all *losses) add(l *lease, err error) {
	if l.state >= lost {
		return
	}
	l.state, l.err = lost, err
	l.root.lock.client.watchdog.remove(l)
	for _, h := range l.appendHolds(nil) {
		if h.lost == nil && !h.released {
			h.lost = err
			*all = append(*all, h)
		}
	}
}

func (all *losses) tell() {
	for _, h := range *all {
		h.cancel(h.lost)
		h.reportLoss(h.lost)
	}
}
