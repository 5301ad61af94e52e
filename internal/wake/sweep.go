package wake

import (
	"slices"
	"time"

	"github.com/leasehold/leasehold/internal/inbox"
	"github.com/leasehold/leasehold/internal/wire"
)

// sweepEvery is several check-ins long, so each waiter uses its inbox between two sweeps.
const sweepEvery = 5 * time.Second

// sweep frees the unused inboxes of cluster nodes that no longer serve the key which
// they were last used for. If a waiter comes to such a node again, it gets a new one.
// It also leaves the sharded channels of locks that nobody has waited for lately.
func (h *Hub) sweep() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return
	}
	h.leaving = slices.DeleteFunc(h.leaving, (*inbox.Inbox).Idle)
	for at, p := range h.inboxes {
		if at.node != nil && !p.used {
			if rdb, _ := h.servers[at.server].Home(p.key); rdb != at.node {
				delete(h.inboxes, at)
				p.Close()
				h.leaving = append(h.leaving, p.Inbox)
			}
		}
		used := map[string]bool{}
		for key, lately := range p.shards {
			if lately {
				used[key] = false
			} else {
				p.Leave(wire.ShardInbox(key, h.cfg.Inbox))
			}
		}
		p.used, p.shards = false, used
	}
	h.sweeper.Reset(sweepEvery)
}
