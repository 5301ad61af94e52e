package wake

import (
	"container/heap"
	"slices"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

const (
	// A Client's lines share this many places at their fronts, so most Clients have
	// nobody at the back. Each line has at least leastFront.
	frontBudget, leastFront = 256, 2
	// A line that moves has a longer front, by as many as have left it in this period
	// and the last. So a waiter has checked in by the time that its turn comes.
	pacePeriod = 100 * time.Millisecond
)

// A line is the waiters of one Client for one lock, in order of arrival.
//
// Only those at the front check in by themselves. Those at the back cannot be next,
// so they rest until they move up or are called. The front keeps their places for
// them (see vouched in lua/waiter.lua), and the cost of a line does not grow with its length.
type line struct {
	id    lineID
	front []*listener // It is sorted, and empty only if the line is.
	back  byArrival
	// outage is why the front's latest attempt has failed, if Redis is in trouble.
	outage error

	period        clock.Instant
	left, earlier int // How many have left the front in this period, and in the last.
}

// A lineID tells a topic's lines apart. Without a queue, a reader need not wait for
// the writers that came before it, so readers have a line of their own.
type lineID struct {
	key     string
	readers bool
}

func (n *line) add(l *listener) {
	if l.line = n; len(n.back) > 0 && l.arrival >= n.back[0].arrival {
		heap.Push(&n.back, l)
		return
	}
	at := len(n.front)
	for at > 0 && n.front[at-1].arrival > l.arrival {
		at--
	}
	n.front = slices.Insert(n.front, at, l)
}

func (n *line) remove(l *listener, now clock.Instant) {
	if l.line = nil; l.resting() {
		heap.Remove(&n.back, l.place-1)
		return
	}
	at := slices.Index(n.front, l)
	n.front = slices.Delete(n.front, at, at+1)
	n.advance(now)
	n.left++
}

// balance moves waiters between the back and the front, which has that share of the budget.
func (n *line) balance(share int, now clock.Instant) {
	n.advance(now)
	size := min(max(share, leastFront)+n.left+n.earlier, frontBudget)
	for last := len(n.front) - 1; last >= size; last-- {
		heap.Push(&n.back, n.front[last])
		n.front = slices.Delete(n.front, last, last+1)
	}
	for len(n.front) < size && len(n.back) > 0 {
		l := heap.Pop(&n.back).(*listener)
		n.front = append(n.front, l)
		clock.Ring(l.bell.C) // It checks in if that is overdue.
	}
}

// advance starts a new period if one is due.
func (n *line) advance(now clock.Instant) {
	switch age := now.Sub(n.period); {
	case age >= 2*pacePeriod:
		n.period, n.left, n.earlier = now, 0, 0
	case age >= pacePeriod:
		n.period, n.left, n.earlier = now, 0, n.left
	}
}

func (l *listener) resting() bool { return l.place > 0 }

// byArrival is a heap of listeners, the oldest first.
type byArrival []*listener

func (h byArrival) Len() int           { return len(h) }
func (h byArrival) Less(i, j int) bool { return h[i].arrival < h[j].arrival }

func (h byArrival) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].place, h[j].place = i+1, j+1
}

func (h *byArrival) Push(x any) {
	l := x.(*listener)
	*h = append(*h, l)
	l.place = len(*h)
}

func (h *byArrival) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	l.place, (*h)[last], *h = 0, nil, (*h)[:last]
	return l
}
