package plainkey

import (
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

func (c call) inspectTwin(op *store.Op) *store.Op {
	return c.twin(wire.Inspect, op, c.keyOf(op.Key), nil)
}

// look reports the plain key's holder for a lock whose hash is free.
func (c call) look(ops []*store.Op) {
	c.do(ops...)
	for _, op := range ops {
		if reply := op.Reply(); reply.Err == nil && reply.Code == wire.Gone {
			twin := c.inspectTwin(op)
			c.do(twin)
			// The value lets anyone release that library's lock, so it is not shown.
			if *reply = twin.Outcome(); reply.Lock != nil {
				reply.Lock.Owners[0].Owner, reply.Bare = "", false
			}
		}
	}
}

// force frees both keys. It looks at the plain key first and then names its value, so
// that it cannot remove a successor. Break frees only the plain key of a leasehold
// owner whose hash it has freed.
func (c call) force(op *store.Op) {
	look := c.inspectTwin(op)
	c.do(look)
	seen := look.Outcome()
	if seen.Err != nil {
		op.Settle(&seen)
		return
	}
	c.do(op)
	reply := op.Reply()
	if reply.Err != nil || seen.Code != wire.OK || op.Verb == wire.Break && (reply.Code != wire.OK || !wire.IsOwner(seen.Holder)) {
		return
	}
	twin := c.twin(wire.Break, op, c.keyOf(op.Key), nil)
	twin.ID = seen.Holder
	c.do(twin)
	broken := twin.Outcome()
	reply.Code, reply.Err = min(reply.Code, broken.Code), broken.Err
}
