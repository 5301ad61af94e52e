package sender

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/goredis"
	"github.com/leasehold/leasehold/internal/wire"
)

var errMigrating = errors.New("the lock's slot is migrating, and some of its keys have not moved yet")

// follow sends operations on to the node that is importing their slot.
//
// A lock has several keys, and they move one by one. An operation may run on the new
// node once none of those that it depends on is left on the old one. They cannot come
// back there, since the old node creates no key in that slot any more.
func (r *router) follow(from *lane, ops []Op) {
	r.sender.Go(func() {
		ctx, cancel := context.WithTimeout(r.sender.cfg.Context, r.sender.cfg.Timeout)
		defer cancel()
		pipe, looks := from.client.WithTimeout(r.sender.cfg.Timeout).Pipeline(), make([][]*redis.Cmd, len(ops))
		for i, op := range ops {
			for _, key := range op.Outgoing().dependsOn() {
				hidden := private(key)
				looks[i] = append(looks[i], goredis.Queue(ctx, pipe, "exists", &hidden))
			}
		}
		_, _ = pipe.Exec(ctx) // Each command carries its own error.

		for i := range ops {
			if addr, gone := allMoved(looks[i]); !gone || !r.ask(from, addr, ops[i:i+1]) {
				from.suspect() // The migration may have ended meanwhile.
				finish(ops[i:i+1], errMigrating, false)
			}
		}
	})
}

// dependsOn returns the keys that must have left the old node.
func (m *Message) dependsOn() []string {
	keys := m.Keys(m.Key, m.ID)
	if !m.Verb.OneKey && !m.Flags.Has(wire.Fenced) && m.Base == "" {
		// It may reserve the lock for a fenced waiter. A counter on both nodes would stop the migration.
		keys = append(keys, m.Key+":token")
	}
	return keys
}

// allMoved reports whether the old node has redirected each look, and where to.
func allMoved(looks []*redis.Cmd) (addr string, moved bool) {
	for _, look := range looks {
		if addr, moved = redis.IsAskError(look.Err()); !moved {
			break
		}
	}
	return addr, moved
}

// ask submits operations to an importing node. go-redis offers no client for a node
// that has no slots yet, so the router opens its own, like that of the old node.
func (r *router) ask(from *lane, addr string, ops []Op) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return false
	}
	l := r.importers[addr]
	if l == nil {
		l = newLane(r.sender, goredis.Sibling(from.client, addr, r.sender.cfg.Timeout), onNode)
		l.importing, r.importers[addr] = true, l
	}
	l.submit(ops)
	return true
}

// dismiss frees the lane to an importing node. r.mu is held.
func (r *router) dismiss(addr string) {
	l := r.importers[addr]
	delete(r.importers, addr)
	l.close()
	r.sender.Go(func() { _ = l.rdb.Close() }) // In go-redis 9.19 this waits for a read in progress.
}
