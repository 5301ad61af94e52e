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
	// A grant made in a crowded batch gets its record if it lasts this long.
	recordWithin = grid
	// sendTogether bounds how long one tick keeps the lock.
	sendTogether = 256
)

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
	if g.bare && g.checkAt == 0 {
		return now.add(recordWithin).floor(grid / 2)
	}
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

// stop ends all watching. It returns the holds that were watched, and the claims
// that some of them still need to have their lease.
func (w *watchdog) stop() (holds []*Hold, claims []*call) {
	if w.timer != nil {
		w.timer.Stop()
	}
	for _, g := range w.grants {
		g.index = -1
		holds = g.appendHolds(holds)
		if !g.claimed {
			k := g.claimCall()
			k.then = func(k *call) { w.answered(g, k) }
			claims = append(claims, k)
		}
	}
	w.grants = nil
	return holds, claims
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
		k = g.claimCall()
	case g.renewed && now >= g.renewAt && now < g.renewUntil && (g.pins > 0 || g.root.ctx.Err() == nil):
		k = g.call(verbRenew, g.lease)
	case now >= g.renewAt && g.renewed:
		g.renewAt = now.add(g.lease / 3)
	}
	switch {
	case k != nil:
		k.patience, g.renewAt = again, now.add(again)
	case now >= g.checkAt && g.bare:
		k, again = g.depthCall(0), checkEvery
	case now >= g.checkAt:
		k, again = g.call(verbRenew, 0), checkEvery
		if g.trust() < longest {
			k.ttl = time.Millisecond // changes no lease, and has the repair acknowledged
		}
	default:
		return nil
	}
	if !g.bare || k.patience == 0 { // a renewal is a check too, but writes no record
		g.checkAt = w.nextCheck(g, now)
	}
	k.deadline = now.add(again)
	k.then = func(k *call) { w.answered(g, k) }
	return k
}

func (w *watchdog) answered(g *grant, k *call) {
	c, ttl, renewal := w.client, k.ttl, k.verb == verbRenew && k.patience > 0
	recorded := k.verb == verbDepth
	r := k.outcome()
	if recorded && r.err == nil {
		c.mu.Lock()
		g.bare = false
		c.mu.Unlock()
	}
	if r.err == nil && c.hear(g, ttl, r) == nil && renewal && c.observer != nil {
		c.reporter.post(false, func() { g.root.claim.emit(&g.root.ctx, EventRenewed, 0, nil) })
	}
}

// hear takes in the answer to a request that was to leave the grant at least
// lease. It returns an error if the grant is over.
func (c *Client) hear(g *grant, lease time.Duration, r reply) error {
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
	g.confirm(r.sent, lease)
	if lease >= g.lease {
		g.claimed, g.renewAt = true, g.renewalAfter(r.sent)
	}
	c.watchdog.schedule(g, now)
	return nil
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
