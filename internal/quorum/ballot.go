package quorum

import (
	"sync"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// A ballot is one Op, put to every server.
type ballot struct {
	quorum *Quorum
	op     *store.Op
	sent   clock.Instant
	parts  []store.Op

	mu     sync.Mutex // It guards the rest.
	votes  []*store.Reply
	cast   int
	timer  *time.Timer // It ends the wait for slow servers.
	closed bool
	result result
}

func (q *Quorum) newBallot(op *store.Op, now clock.Instant) *ballot {
	// No server keeps a queue, since they would not agree on its order. Waiters are
	// woken by an announcement, and race.
	op.Flags &^= wire.Queue
	if op.Verb.Promise == wire.Nothing && !op.Tidy {
		op.Flags |= wire.Announce
	}
	b := &ballot{quorum: q, op: op, sent: now, votes: make([]*store.Reply, len(q.servers))}
	b.parts = op.Divide(len(q.servers), b.vote)
	return b
}

// vote takes in one server's reply.
func (b *ballot) vote(server int, part *store.Op) {
	vote := part.Reply()
	// A server with no identity that already had the owner may be one that the quorum
	// lists twice. A re-send looks the same, so the vote cannot count.
	if vote.Repeated && vote.Server == "" && !vote.Unexplained && part.Verb == wire.Take && part.Flags.Has(wire.First) {
		vote.Code = wire.Gone
	}
	b.mu.Lock()
	b.votes[server] = vote
	b.cast++
	if b.op.Persist > 0 && b.cleared() {
		b.op.Clear()
	}
	b.decide(b.cast == len(b.votes))
}

// cleared reports whether a majority is up and has answered a release.
func (b *ballot) cleared() bool {
	n := 0
	for _, vote := range b.votes {
		if vote != nil && vote.Err == nil && !vote.Unsent {
			n++
		}
	}
	return n >= b.quorum.majority()
}

// decide settles the Op if the votes so far do, or if there is to be no more
// waiting. It is called with b.mu held, and releases it.
func (b *ballot) decide(lastCall bool) {
	if b.closed || b.cast <= len(b.votes)-b.quorum.majority() { // So few votes settle nothing.
		b.mu.Unlock()
		return
	}
	res := tally(b.op.Verb.Vote, b.votes)
	if res.twice {
		b.quorum.session.Warn("the quorum survives fewer failures than its size suggests", ErrSameServer)
	}
	final := res.standing == settled || res.standing != open && lastCall
	switch {
	case final:
		b.closed, b.result = true, res
	case res.standing != open && b.timer == nil:
		b.timer = time.AfterFunc(b.patience(), func() {
			b.mu.Lock()
			b.decide(true)
		})
	}
	b.mu.Unlock()
	if final {
		b.op.Settle(&res.reply)
	}
}

// patience is how long the servers that could still turn the vote are waited for:
// until each has been silent for half the timeout. A caller that will ask again
// anyway waits less, though longer each time, or a far server would never be heard.
func (b *ballot) patience() (d time.Duration) {
	session := b.quorum.session
	now := session.Clock.Now()
	for i, vote := range b.votes {
		if vote == nil {
			d = max(d, session.Timeout/2-b.quorum.servers[i].Silence(now))
		}
	}
	if b.op.Until > b.sent {
		d = min(d, span(b.op.Backoff))
	}
	d = max(d, now.Sub(b.sent)+10*time.Millisecond)
	if b.op.Deadline != 0 {
		return min(d, b.op.Deadline.Sub(now)/2)
	}
	return min(d, session.Timeout/2)
}

// outcome returns the result, which is open if the Op was dropped before it had one.
func (b *ballot) outcome() result {
	if b.op.Reply().Err != nil {
		return result{}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.result
}
