package store

import (
	"slices"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/wire"
)

// A backing is how much of an owner's lease would outlast a failover.
type backing struct {
	// sure is the end of what the replicas have, or of the trust in an earlier server.
	sure clock.Instant
	// server has made promises that its replicas may not have yet. Of those, the oldest
	// becomes durable first, and the newest lasts longest.
	server         *primary.Server
	oldest, newest promise
	// durable is set once any promise has been.
	durable bool
}

// A promise is a lease that a server has confirmed.
type promise struct{ at, end clock.Instant }

// add takes in a promise. s is nil if it needs no trust.
func (b *backing) add(s *primary.Server, p promise) {
	until := b.until()
	switch {
	case s == nil || p.at < s.Durable():
		b.sure, b.durable = max(b.sure, p.end), true
	case s != b.server:
		b.sure, b.server, b.oldest, b.newest = until, s, p, p
	case p.end > b.newest.end:
		b.newest = p
	}
}

// until returns the time up to which no other owner can be given the lock.
func (b *backing) until() clock.Instant {
	for b.server != nil && b.oldest.at < b.server.Durable() {
		if b.sure, b.durable = max(b.sure, b.oldest.end), true; b.oldest == b.newest {
			b.server = nil
		}
		b.oldest = b.newest
	}
	if b.server == nil {
		return b.sure
	}
	return max(b.sure, min(b.newest.end, b.server.Trusted()))
}

// BackedUntil returns the time up to which the owner's lease holds even if there is
// a failover. It rises by itself while its server is vouched for. On a quorum it is
// what a majority backs.
func (o *Owner) BackedUntil() clock.Instant {
	if companion := o.companion(); companion != nil {
		return min(o.backedUntil(), companion.backedUntil())
	}
	return o.backedUntil()
}

func (o *Owner) backedUntil() clock.Instant {
	if len(o.parts) == 0 {
		o.mu.Lock()
		defer o.mu.Unlock()
		return o.backing.until()
	}
	each := make([]clock.Instant, 0, 7)
	for i := range o.parts {
		each = append(each, o.parts[i].backedUntil())
	}
	slices.Sort(each)
	return each[(len(each)-1)/2]
}

// back takes in a lease that a server has confirmed.
func (o *Owner) back(s *primary.Server, p promise) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.backing.add(s, p)
}

// outlived reports whether the owner's grant was made by another server than s, and
// may never have reached s.
func (o *Owner) outlived(s *primary.Server) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.backing.until()
	return o.backing.server != nil && o.backing.server != s && !o.backing.durable
}

// queuedAt notes which server has the owner in its queue.
func (o *Owner) queuedAt(s *primary.Standing) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue, o.queueID = s.Server, s.ID
}

// Accept takes in a reservation as a lease, and reports whether work may start on
// it. It is a grant like any other, so it must come from the server that last
// answered the owner, and that server must be able to grant.
func (o *Owner) Accept(r *wire.Reservation, now clock.Instant) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	// An older client names no server. That will do where no other can have the queue.
	alone := r.Server == "" && o.queue != nil && o.queue.Durable() == clock.Never
	if r.Owner != o.ID || r.Server != o.queueID && !alone || o.queue != nil && !o.queue.Usable(now) {
		return false
	}
	o.backing.add(o.queue, promise{now, clock.SafeUntil(r.Sent, wire.Place)})
	return true
}
