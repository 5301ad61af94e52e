package leasehold

import (
	"container/heap"
	"slices"
	"time"
)

const (
	// checkEvery is how often a hold is looked for in Redis, to notice that it
	// has vanished. With many holds it stretches, to checkRate checks a second.
	checkEvery = 900 * time.Millisecond
	checkRate  = 2000
	// sendTogether bounds how long one tick keeps the lock.
	sendTogether = 256
)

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

// releaseCall ends the owner, and keeps its seat from others for keep. It
// returns nil if no server can know the owner.
func (g *grant) releaseCall(keep time.Duration) *call {
	g.mu.Lock()
	known := slices.ContainsFunc(g.traces, func(t trace) bool { return t.present || t.flying })
	g.mu.Unlock()
	if !known {
		return nil
	}
	k := g.call(verbRelease, keep)
	k.owner = &g.owner
	if keep > 0 {
		k.label = g.root.claim.label
	}
	if !k.client.queued {
		k.flags |= flagAnnounce
	}
	return k
}

// The watchdog keeps every grant's deadlines on one timer. It never waits for
// Redis, so a hold ends on time whatever the network does. Its state is guarded
// by Client.mu.
type watchdog struct {
	client    *Client
	grants    grantHeap
	timer     *time.Timer
	armed     instant
	stretched bool // some checks were put off because of the number of holds
}

func (w *watchdog) init(c *Client) { w.client, w.armed = c, never }

// schedule starts watching a grant, or takes in a change to its times.
func (w *watchdog) schedule(g *grant, now instant) {
	if g.depth == 0 || g.lost != nil || w.client.isClosed() {
		return
	}
	if g.checkAt == 0 {
		g.checkAt = w.nextCheck(g, now)
	}
	g.due = min(g.deadline, g.checkAt)
	if g.renewed || !g.claimed {
		g.due = min(g.due, g.renewAt)
	}
	if g.index < 0 {
		heap.Push(&w.grants, g)
	} else {
		heap.Fix(&w.grants, int(g.index))
	}
	w.arm(now)
}

func (w *watchdog) nextCheck(g *grant, now instant) instant {
	every := checkEvery
	if trust := g.trust(); trust < longest {
		return now.add(min(every, trust/3))
	}
	if spread := time.Duration(len(w.grants)) * (time.Second / checkRate); spread > every {
		every, w.stretched = max(every, min(spread, g.lease/3+grid)), true
	}
	return now.add(every).floor(grid)
}

func (w *watchdog) arm(now instant) {
	if len(w.grants) == 0 || w.grants[0].due >= w.armed {
		return
	}
	w.armed = w.grants[0].due
	if w.timer == nil {
		w.timer = time.AfterFunc(w.armed.sub(now), w.tick)
	} else {
		w.timer.Reset(w.armed.sub(now))
	}
}

func (w *watchdog) remove(g *grant) {
	if g.index < 0 {
		return
	}
	heap.Remove(&w.grants, int(g.index))
	if w.stretched && len(w.grants) <= checkRate/2 {
		w.stretched = false
		now := w.client.now()
		for _, other := range slices.Clone(w.grants) {
			other.checkAt = min(other.checkAt, w.nextCheck(other, now))
			w.schedule(other, now)
		}
	}
}

// stop ends all watching, and returns the holds that were watched.
func (w *watchdog) stop() (holds []*Hold) {
	if w.timer != nil {
		w.timer.Stop()
	}
	for _, g := range w.grants {
		g.index = -1
		holds = g.appendHolds(holds)
	}
	w.grants = nil
	return holds
}

func (w *watchdog) tick() {
	c := w.client
	for more := true; more; {
		var (
			calls []*call
			lost  losses
		)
		c.mu.Lock()
		now := c.now()
		for n := 0; ; n++ {
			if more = len(w.grants) > 0 && w.grants[0].due <= now; !more || n == sendTogether {
				break
			}
			g := w.grants[0]
			if err := g.failure(now); err != nil {
				lost.add(g, err)
				continue
			}
			if k := w.visit(g, now); k != nil {
				calls = append(calls, k)
			}
			w.schedule(g, now)
		}
		if !more {
			w.armed = never
			w.arm(now)
		}
		c.mu.Unlock()
		lost.tell()
		c.send(calls...)
	}
}

// visit returns the claim, renewal or check that is due, if any. One that is
// not answered in good time is made again, on another connection.
func (w *watchdog) visit(g *grant, now instant) (k *call) {
	again := min(g.lease/8, time.Second)
	switch {
	case !g.claimed && now >= g.renewAt:
		again = min(again, offerMargin/8)
		k = g.call(verbTake, g.lease)
	case g.renewed && now >= g.renewAt && now < g.renewUntil && (g.pins > 0 || g.root.ctx.Err() == nil):
		k = g.call(verbRenew, g.lease)
	case now >= g.renewAt && g.renewed:
		g.renewAt = now.add(g.lease / 3)
	}
	switch {
	case k != nil:
		k.patience, g.renewAt = again, now.add(again)
	case now >= g.checkAt:
		k, again = g.call(verbRenew, 0), checkEvery
		if g.trust() < longest {
			k.ttl = time.Millisecond // changes no lease, and has the repair acknowledged
		}
	default:
		return nil
	}
	g.checkAt = w.nextCheck(g, now)
	k.deadline = now.add(again)
	k.then = func(k *call) { w.answered(g, k) }
	return k
}

func (w *watchdog) answered(g *grant, k *call) {
	c, sent, ttl, renewal := w.client, k.sent, k.ttl, k.verb == verbRenew && k.patience > 0
	if r := k.outcome(); r.err == nil && c.hear(g, sent, ttl, r) == nil && renewal && c.observer != nil {
		c.reporter.post(false, func() { g.root.claim.emit(&g.root.ctx, EventRenewed, 0, nil) })
	}
}

// hear takes in the answer to a request that was to leave the grant at least
// lease. It returns an error if the grant is over.
func (c *Client) hear(g *grant, sent instant, lease time.Duration, r reply) error {
	var lost losses
	defer lost.tell()
	c.mu.Lock()
	defer c.mu.Unlock()
	if g.depth == 0 {
		return errReleased
	}
	now := c.now()
	err := g.failure(now)
	if err == nil && r.code != codeOK {
		err = g.error(errVanished)
	}
	if err != nil {
		lost.add(g, err)
		return err
	}
	g.confirm(sent, lease)
	if lease >= g.lease {
		g.claimed, g.renewAt = true, g.renewalAfter(sent)
	}
	c.watchdog.schedule(g, now)
	return nil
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

// grantHeap orders grants by when they are due.
type grantHeap []*grant

func (h grantHeap) Len() int           { return len(h) }
func (h grantHeap) Less(i, j int) bool { return h[i].due < h[j].due }

func (h grantHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = int32(i), int32(j)
}

func (h *grantHeap) Push(x any) {
	g := x.(*grant)
	g.index = int32(len(*h))
	*h = append(*h, g)
}

func (h *grantHeap) Pop() any {
	last := len(*h) - 1
	g := (*h)[last]
	g.index, (*h)[last] = -1, nil
	if *h = (*h)[:last]; cap(*h) > 4096 && last < cap(*h)/4 {
		*h = slices.Clone(*h)
	}
	return g
}
