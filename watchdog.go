package leasehold

import (
	"container/heap"
	"errors"
	"slices"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

const (
	// checkEvery is how often a lease is looked for in Redis, to notice that it has
	// vanished. With many leases it stretches, to checkRate checks a second.
	checkEvery = 900 * time.Millisecond
	checkRate  = 2000
	// A lease that was granted without its record gets one if it lasts this long.
	recordWithin = clock.Grid
	// sendTogether bounds how long one tick keeps Client.mu.
	sendTogether = 256
)

// The watchdog keeps every lease's deadlines on one timer. It never waits for
// Redis, so a hold ends on time whatever the network does. Its state is guarded
// by Client.mu.
type watchdog struct {
	client    *Client
	leases    leaseHeap
	timer     *time.Timer
	armed     clock.Instant
	stretched bool // Some checks were put off because of the number of leases.
}

// schedule starts watching a lease, or takes in a change to its times.
func (w *watchdog) schedule(l *lease, now clock.Instant) {
	if l.state >= lost || w.client.isClosed() {
		return
	}
	if l.checkAt == 0 {
		l.checkAt = w.nextCheck(l, now)
	}
	l.due = min(l.deadline(), l.checkAt)
	if l.renewed || l.state == reserved {
		l.due = min(l.due, l.renewAt)
	}
	if l.index < 0 {
		heap.Push(&w.leases, l)
	} else {
		heap.Fix(&w.leases, int(l.index))
	}
	w.arm(now)
}

func (w *watchdog) nextCheck(l *lease, now clock.Instant) clock.Instant {
	every := checkEvery
	if l.bare && l.checkAt == 0 {
		return now.Add(recordWithin).Floor(clock.Grid / 2)
	}
	if cut := l.cut(); cut < clock.Longest {
		return now.Add(min(every, cut/3))
	}
	if spread := time.Duration(len(w.leases)) * (time.Second / checkRate); spread > every {
		every, w.stretched = max(every, min(spread, l.length/3+clock.Grid)), true
	}
	return now.Add(every).Floor(clock.Grid)
}

func (w *watchdog) arm(now clock.Instant) {
	if len(w.leases) == 0 || w.leases[0].due >= w.armed {
		return
	}
	w.armed = w.leases[0].due
	if w.timer == nil {
		w.timer = time.AfterFunc(w.armed.Sub(now), w.tick)
	} else {
		w.timer.Reset(w.armed.Sub(now))
	}
}

func (w *watchdog) remove(l *lease) {
	if l.index < 0 {
		return
	}
	heap.Remove(&w.leases, int(l.index))
	if w.stretched && len(w.leases) <= checkRate/2 {
		w.stretched = false
		now := w.client.now()
		for _, other := range slices.Clone(w.leases) {
			other.checkAt = min(other.checkAt, w.nextCheck(other, now))
			w.schedule(other, now)
		}
	}
}

// checkAll has every lease looked for in Redis now. The check of a lease that has only
// just begun is put off for a moment, if its deadline allows, since most holds end by then.
func (w *watchdog) checkAll(now clock.Instant) {
	for _, l := range slices.Clone(w.leases) {
		l.checkAt = min(l.checkAt, max(now, min(l.root.since.Add(checkEvery/2), l.deadline().Add(-checkEvery))))
		w.schedule(l, now)
	}
}

// holds returns the holds whose leases are watched.
func (w *watchdog) holds() (holds []*Hold) {
	for _, l := range w.leases {
		holds = l.appendHolds(holds)
	}
	return holds
}

// stop ends all watching. Afterwards nothing will confirm a reservation or vouch for a
// server. So it returns the Ops that confirm each reservation now, and that have the
// replicas acknowledge each lease which they may lack.
func (w *watchdog) stop() (ops []*store.Op) {
	if w.timer != nil {
		w.timer.Stop()
	}
	for _, l := range w.leases {
		l.index = -1
		var op *store.Op
		if ttl := l.restatement(w.client.now()); l.state == reserved {
			op = l.confirmOp()
		} else if ttl > 0 {
			op = l.op(wire.Renew, ttl)
		} else {
			continue
		}
		op.Awaited = true
		ops = append(ops, w.follow(l, op))
	}
	w.leases = nil
	return ops
}

// tick ends the leases that have run out, and sends what is due for the others.
func (w *watchdog) tick() {
	c := w.client
	for more := true; more; {
		var (
			ops  []*store.Op
			over losses
		)
		c.mu.Lock()
		now := c.now()
		for n := 0; ; n++ {
			if more = len(w.leases) > 0 && w.leases[0].due <= now; !more || n == sendTogether {
				break
			}
			l := w.leases[0]
			if err := l.failure(now); err != nil {
				over.add(l, err)
				continue
			}
			if op := w.visit(l, now); op != nil {
				ops = append(ops, w.follow(l, op))
			}
			w.schedule(l, now)
		}
		if !more {
			w.armed = clock.Never
			w.arm(now)
		}
		c.mu.Unlock()
		over.tell()
		c.store.Send(ops)
	}
}

// visit returns the renewal or the check that is due, if any.
func (w *watchdog) visit(l *lease, now clock.Instant) *store.Op {
	l.downgrade(now) // MinHold may have put it off.
	op := l.renewal(now)
	if op == nil && now >= l.checkAt {
		op = l.check(now)
	}
	// A renewal is a check too, but it writes no record.
	if op != nil && (!l.bare || op.Verb == wire.Depth) {
		l.checkAt = w.nextCheck(l, now)
	}
	return op
}

// renewal returns the Op that confirms a reservation or renews the lease, if one is
// due. One that is not answered in good time is made again, on another connection.
func (l *lease) renewal(now clock.Instant) (op *store.Op) {
	patience := min(l.length/8, time.Second)
	switch {
	case now < l.renewAt:
		return nil
	case l.state == reserved:
		op, patience = l.confirmOp(), min(patience, reservationMargin/8)
	case l.renewed && now < l.renewUntil && (l.pins > 0 || l.root.ctx.Err() == nil):
		op = l.op(wire.Renew, l.length)
	default:
		l.renewAt = now.Add(l.length / 3)
		return nil
	}
	l.renewAt = now.Add(patience)
	op.Patience, op.Deadline = patience, l.renewAt
	return op
}

// check returns the Op that looks whether Redis still has the lease.
func (l *lease) check(now clock.Instant) (op *store.Op) {
	switch ttl := l.restatement(now); {
	case l.bare:
		op = l.depthOp(ttl)
	case l.cut() < clock.Longest:
		// The script repairs a cut. This TTL changes no lease, and has replicas acknowledge that.
		op = l.op(wire.Renew, max(ttl, time.Millisecond))
	default:
		op = l.op(wire.Renew, ttl)
	}
	op.Deadline = now.Add(checkEvery)
	return op
}

// follow has the Op's reply taken in when it comes.
func (w *watchdog) follow(l *lease, op *store.Op) *store.Op {
	c, verb, renewal := w.client, op.Verb, op.Verb == wire.Renew && op.Patience > 0
	var ttl time.Duration // A check adds nothing to the lease.
	if renewal || verb == wire.Confirm {
		ttl = op.TTL
	}
	op.Then = func(op *store.Op) {
		reply := op.Outcome()
		if reply.Err != nil {
			return // The watchdog asks again while there is time.
		}
		if c.hear(l, ttl, &reply) != nil {
			return
		}
		if renewal && c.observers != nil {
			c.reporter.post(false, func() { l.root.lock.emit(&l.root.ctx, Event{Type: EventRenewed}) })
		}
		c.mu.Lock()
		l.bare = l.bare && verb != wire.Depth
		trim := l.trimOp(reply.Found, c.now())
		c.mu.Unlock()
		if trim != nil {
			c.store.Send(store.Append(nil, trim))
		}
	}
	return op
}

var errOvertaken = &fault.Outage{Cause: errors.New("the request was overtaken by the downgrade of its lock")}

// hear takes in the reply to a request that was to leave the lease at least ttl.
// It returns an error if the lease is over.
func (c *Client) hear(l *lease, ttl time.Duration, reply *store.Reply) error {
	var over losses
	defer over.tell()
	c.mu.Lock()
	defer c.mu.Unlock()
	if l.state == released {
		return errReleased
	}
	now := c.now()
	err := l.failure(now)
	if err == nil && reply.Code != wire.OK {
		if reply.Weight != l.weight {
			return errOvertaken
		}
		err = l.error(errVanished)
	}
	if err != nil {
		over.add(l, err)
		return err
	}
	l.confirm(reply.Sent, ttl)
	if ttl >= l.length {
		l.state, l.renewAt = held, l.renewalAfter(reply.Sent)
	}
	c.watchdog.schedule(l, now)
	return nil
}

// leaseHeap orders leases by when they are due.
type leaseHeap []*lease

func (h leaseHeap) Len() int           { return len(h) }
func (h leaseHeap) Less(i, j int) bool { return h[i].due < h[j].due }

func (h leaseHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = int32(i), int32(j)
}

func (h *leaseHeap) Push(x any) {
	l := x.(*lease)
	l.index = int32(len(*h))
	*h = append(*h, l)
}

func (h *leaseHeap) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	l.index, (*h)[last] = -1, nil
	if *h = (*h)[:last]; cap(*h) > 4096 && last < cap(*h)/4 {
		*h = slices.Clone(*h)
	}
	return l
}
