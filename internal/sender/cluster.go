package sender

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// retireAfter is how long a lane must have been idle before it can be freed.
const retireAfter = 5 * time.Second

// Cluster is the part of redis.ClusterClient that reaches single nodes. A WAIT
// pipelined on the ClusterClient itself would go to an unrelated one.
type Cluster interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
	ReloadState(ctx context.Context)
}

// A router gives each node a lane, so that a slow one holds up no other.
type router struct {
	sender *Sender
	rdb    Cluster
	// Once go-redis has a slot map, it refreshes it in the background and
	// MasterForKey never blocks.
	mapped atomic.Bool
	lanes  sync.Map // It maps a *redis.Client to its *lane.

	mu        sync.Mutex       // It guards the rest, and additions to lanes.
	pending   []Op             // They wait for the first map.
	importers map[string]*lane // They are kept by address; see migration.go.
	sweeper   *time.Timer
	closed    bool
}

func newRouter(s *Sender, rdb Cluster) *router {
	return &router{sender: s, rdb: rdb, importers: map[string]*lane{}}
}

func (r *router) submit(ops []Op) {
	if !r.mapped.Load() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.pending == nil {
			r.sender.Go(r.loadMap)
		}
		r.pending = append(r.pending, ops...)
		return
	}
	var groups map[*lane][]Op
	for i, op := range ops {
		node, err := r.rdb.MasterForKey(context.Background(), op.Outgoing().Key)
		switch {
		case err != nil:
			op.Done(&Answer{Err: err})
		case len(ops) == 1:
			r.lane(node).submit(ops[i:])
		default:
			if groups == nil {
				groups = map[*lane][]Op{}
			}
			l := r.lane(node)
			groups[l] = append(groups[l], op)
		}
	}
	for l, group := range groups {
		l.submit(group)
	}
}

func (r *router) loadMap() {
	ctx, cancel := context.WithTimeout(r.sender.cfg.Context, r.sender.cfg.Timeout)
	defer cancel()
	_, err := r.rdb.MasterForKey(ctx, "")
	if err == nil {
		r.mapped.Store(true)
	} else if ctx.Err() != nil {
		err = ErrTimeout
	}
	r.mu.Lock()
	ops := r.pending
	r.pending = nil
	r.mu.Unlock()
	if err == nil {
		r.submit(ops)
	} else {
		finish(ops, withoutArguments(err), false)
	}
}

func (r *router) lane(node *redis.Client) *lane {
	if l, ok := r.lanes.Load(node); ok {
		return l.(*lane)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	found, _ := r.lanes.LoadOrStore(node, newLane(r.sender, node, onNode))
	l := found.(*lane)
	if r.closed {
		l.close()
	} else if r.sweeper == nil {
		r.sweeper = time.AfterFunc(retireAfter, r.sweep)
	}
	return l
}

// sweep frees the idle lanes of nodes that no longer serve the key which they were
// last asked about. If such a node is asked again, it gets a new lane.
func (r *router) sweep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return
	}
	for node, found := range r.lanes.Range {
		l := found.(*lane)
		if key, idle := l.idle(); idle && r.sender.Node(key) != node {
			r.lanes.Delete(node)
			l.close()
		}
	}
	for addr, l := range r.importers {
		if _, idle := l.idle(); idle {
			r.dismiss(addr)
		}
	}
	r.sweeper.Reset(retireAfter)
}

// idle reports whether the lane has had nothing to do for a while, and the key that it last sent.
func (l *lane) idle() (lastKey string, idle bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lastKey, l.slots == 0 && l.sender.cfg.Clock.Now().Sub(l.lastStart) >= retireAfter
}

func (r *router) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed = true; r.sweeper != nil {
		r.sweeper.Stop()
	}
	for _, l := range r.lanes.Range {
		l.(*lane).close()
	}
	for addr := range r.importers {
		r.dismiss(addr)
	}
}
