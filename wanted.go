package leasehold

import (
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// wantedEvery leaves half of Wanted's 100 ms for the round trip.
const wantedEvery = clock.Grid / 2

// Wanted returns a channel that is closed within about 100 ms of someone waiting for
// the lock, in any process, so that the holder can give way. It stays open if the hold
// ends first, so select on the hold's context too. A call with no wait does not count.
//
// From the first call on, the Client asks Redis 20 times a second, in one batch for
// all such holds. A hold on which it is never called costs nothing.
func (h *Hold) Wanted() <-chan struct{} {
	if h.empty() {
		return nil
	}
	c := h.lock.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if h.wanted == nil {
		h.wanted = make(chan struct{})
		c.lookout.add(h)
	}
	return h.wanted
}

// A lookout asks Redis whether anyone waits for the holds that want to know. Asking
// also finds waiters of older releases and of Redisson, which would send no message.
// Its state is guarded by Client.mu.
type lookout struct {
	// holds says of each how many of its questions are unanswered.
	holds map[*Hold]int
	armed bool
}

func (o *lookout) add(h *Hold) {
	if o.holds == nil {
		o.holds = map[*Hold]int{}
	}
	if o.holds[h] = 0; !o.armed {
		o.armed = true
		time.AfterFunc(0, func() { o.look(h.lock.client) })
	}
}

func (o *lookout) look(c *Client) {
	var ops []*store.Op
	c.mu.Lock()
	for h, unanswered := range o.holds {
		switch {
		case h.released || h.lost != nil || c.isClosed():
			delete(o.holds, h)
		case unanswered == 0:
			o.holds[h] = len(h.parts)
			for i := range h.parts {
				ops = append(ops, o.ask(h, h.parts[i].target.key))
			}
		}
	}
	if o.armed = len(o.holds) > 0; o.armed {
		time.AfterFunc(wantedEvery, func() { o.look(c) })
	} else {
		o.holds = nil
	}
	c.mu.Unlock()
	c.store.Send(ops)
}

func (o *lookout) ask(h *Hold, key string) *store.Op {
	c, op := h.lock.client, h.lock.op(wire.Wanted, key, "")
	op.Then = func(op *store.Op) {
		reply := op.Outcome()
		c.mu.Lock()
		defer c.mu.Unlock()
		if _, watched := o.holds[h]; !watched {
			return
		}
		if o.holds[h]--; reply.Err == nil && reply.Code == wire.OK {
			delete(o.holds, h)
			close(h.wanted)
		}
	}
	return op
}
