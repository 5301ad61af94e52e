package leasehold

import "time"

// A grant is an owner's seat in one key. The outermost hold of a name and those
// that re-enter it share one. Once started, it is guarded by Client.mu.
type grant struct {
	owner
	root   *Hold
	inner  map[*Hold]struct{} // unreleased holds that re-enter it
	target *target
	token  int64
	lease  time.Duration

	depth, seq int32
	pins       int32 // holds whose release is certain
	index      int32 // in the watchdog's heap, or -1
	renewed    bool
	claimed    bool // false while it rests on a reservation
	bare       bool // Redis has no record of it yet; see lua/plain.lua
	twinned    bool // two servers may know it, so an offer may be a deposed one's
	lost       error

	heard      instant // when the latest confirmed request was sent
	end        instant // the lease is good until here
	deadline   instant // and can be relied on until here
	renewAt    instant
	renewUntil instant // MaxHold
	keepUntil  instant // MinHold
	checkAt    instant
	due        instant // when the watchdog next looks
}

func newGrant(h *Hold, t *target) *grant {
	g := &grant{root: h, target: t, index: -1, renewUntil: never}
	g.init(h.claim.client)
	return g
}

func (g *grant) start(p *part, lease time.Duration, renewed bool) {
	g.lease, g.renewed, g.depth, p.counted = lease, renewed, 1, true
	if g.claimed {
		g.renewAt = g.renewalAfter(g.heard)
	}
}

func (g *grant) renewalAfter(sent instant) instant {
	return sent.add(g.lease / 3).floor(min(g.lease/30, grid))
}

// trust is how long after a confirmation the grant can be relied on, whatever
// its lease. A Java reader's renewal resets every reader's expiry to its own lease.
func (g *grant) trust() time.Duration {
	if cl := g.root.claim; cl.client.redisson && cl.shared() {
		return cl.client.lease
	}
	return longest
}

// confirm takes in that a request sent at that time left at least lease.
func (g *grant) confirm(sent instant, lease time.Duration) {
	g.heard, g.end = max(g.heard, sent), max(g.end, safeUntil(sent, lease))
	g.deadline = min(g.end, safeUntil(g.heard, g.trust()))
}

// failure says why the grant cannot be relied on at now. A deadline that has
// passed is final: no later answer revives it.
func (g *grant) failure(now instant) error {
	if g.lost == nil && now >= g.deadline {
		return g.error(errExpired)
	}
	return g.lost
}

func (g *grant) error(err error) error { return &lockError{g.root.claim.kind, g.target.name, err} }

func (g *grant) call(v verb, ttl time.Duration) *call {
	k := newCall(v, g.root.claim, g.target.key, g.id)
	k.ttl = ttl
	return k
}

// claimCall turns a reservation into the lease.
func (g *grant) claimCall() *call { return g.call(verbTake, g.lease) }

// releaseCall ends the owner, and keeps its seat from others for what is left
// of MinHold. It returns nil if no server can know the owner.
func (g *grant) releaseCall(now instant) *call {
	keep := max(g.keepUntil.sub(now), 0)
	if !g.traced(func(t trace) bool { return t.present || t.flying > 0 }) {
		return nil
	}
	k := g.call(verbRelease, keep)
	k.owner = &g.owner
	if g.bare && g.seq == 0 {
		k.flags |= flagBare
	}
	if keep > 0 {
		k.label = g.root.claim.label
	}
	if !k.client.queued {
		k.flags |= flagAnnounce
	}
	return k
}

func (g *grant) appendHolds(holds []*Hold) []*Hold {
	holds = append(holds, g.root)
	for h := range g.inner {
		holds = append(holds, h)
	}
	return holds
}

// losses are holds that are to be told, once Client.mu is released.
type losses []*Hold

// add marks a grant and its holds as lost. Client.mu is held.
func (l *losses) add(g *grant, err error) {
	if g.lost != nil {
		return
	}
	g.lost = err
	g.root.claim.client.watchdog.remove(g)
	for _, h := range g.appendHolds(nil) {
		if h.lost == nil && !h.released {
			h.lost = err
			*l = append(*l, h)
		}
	}
}

func (l *losses) tell() {
	for _, h := range *l {
		h.cancel(h.lost)
		h.reportLoss(h.lost)
	}
}
