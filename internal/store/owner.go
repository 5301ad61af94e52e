package store

import (
	"sync"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/wire"
)

// An Owner is one id in Redis, and what it may have left there.
//
// Only an owner's first request can create a place or a grant, and a release ends
// the owner for good. So the one danger is a first request that arrives after the
// release. The Owner holds the release back until each first request is finished.
// If one of them went unanswered, the release leaves a tombstone that refuses it
// for a minute.
type Owner struct {
	ID string
	// Companion is set by a Store that has the owner hold a second key.
	Companion *Companion

	parts []Owner // On a quorum there is one for each server, and the rest is unused.

	mu     sync.Mutex // It guards the rest.
	flying int32      // How many first requests are not finished.
	effect effect     // What the finished ones may have done.
	heard  bool       // The server has answered one of them.
	parked *request   // The release, while it is held back.

	backing backing
	queue   *primary.Server // The server that has it in its queue, and that server's id.
	queueID string
}

// A Companion is a second key that an owner holds, under an Owner of its own. It
// changes only until the owner is granted its lock.
type Companion struct {
	Key   string
	Owner *Owner // It is nil while that key is not asked for.
	// Turn is set while the owner has its first key, and Polls counts its tries for
	// the second since then. Since is when it had both.
	Turn  bool
	Polls int
	Since clock.Instant
}

func (o *Owner) companion() *Owner {
	if o.Companion == nil {
		return nil
	}
	return o.Companion.Owner
}

func (o *Owner) part(i, of int) *Owner {
	if o.parts == nil {
		o.parts = make([]Owner, of)
	}
	return &o.parts[i]
}

// Succeed gives an owner on a quorum a new id, and returns the owner that it was.
func (o *Owner) Succeed(id string) *Owner {
	former := &Owner{ID: o.ID, parts: o.parts}
	o.ID, o.parts = id, nil
	return former
}

// Known reports whether any server may know the owner, now or later.
func (o *Owner) Known() bool { return o.worst() > none }

// Stray reports whether a first request may still be on its way to a server.
func (o *Owner) Stray() bool { return o.worst() == maybe }

func (o *Owner) worst() effect {
	o.mu.Lock()
	worst := o.effect
	if o.flying > 0 {
		worst = maybe
	}
	o.mu.Unlock()
	for i := range o.parts {
		worst = max(worst, o.parts[i].worst())
	}
	if companion := o.companion(); companion != nil {
		worst = max(worst, companion.worst())
	}
	return worst
}

// depart notes that a first request is about to be sent.
func (o *Owner) depart(r *request) {
	o.mu.Lock()
	defer o.mu.Unlock()
	r.transit.known = o.effect > none || o.flying > 0
	o.flying++
}

// arrive notes what a finished first request has left, and lets the release go.
func (o *Owner) arrive(r *request, heard bool) {
	o.mu.Lock()
	o.flying--
	o.effect, o.heard = max(o.effect, r.transit.effect), o.heard || heard
	release := o.parked
	o.parked = nil
	o.mu.Unlock()
	if release == nil {
		return
	}
	release.transit.deadline = r.session.Clock.Now().Add(r.session.Timeout)
	if o.end(release) {
		release.transit.server.sender.Submit(release)
	}
}

// end reports whether the owner's release is to be sent now. If not, it has been
// held back, or answered here because the server cannot know the owner.
func (o *Owner) end(release *request) bool {
	o.mu.Lock()
	flying, effect, heard := o.flying, o.effect, o.heard
	if flying > 0 {
		o.parked = release
	}
	o.mu.Unlock()
	switch {
	case flying > 0:
		return false
	case effect == none:
		release.finish(&Reply{Reply: wire.Reply{Code: wire.Gone}, Unsent: !heard})
		return false
	case effect == maybe:
		release.Flags |= wire.Bury
	}
	return true
}
