package sender

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// Cluster is the part of redis.ClusterClient that reaches single nodes. A WAIT
// pipelined on the ClusterClient itself would go to an unrelated one.
type Cluster interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
	ReloadState(ctx context.Context)
}

// A router gives each node a lane, so that a slow one holds up no other.
type router[O Op] struct {
	sender *Sender[O]
	rdb    Cluster
	// Once go-redis has a slot map, it refreshes it in the background and
	// MasterForKey never blocks.
	mapped atomic.Bool
	lanes  sync.Map // *redis.Client to *lane[O]

	mu      sync.Mutex // guards the rest
	pending []O        // waiting for the first map
	targets map[string]*lane[O]
	closed  bool
}

func newRouter[O Op](s *Sender[O], rdb Cluster) *router[O] {
	return &router[O]{sender: s, rdb: rdb, targets: map[string]*lane[O]{}}
}

func (r *router[O]) submit(ops []O) {
	if !r.mapped.Load() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.pending == nil {
			r.sender.spawn(r.loadMap)
		}
		r.pending = append(r.pending, ops...)
		return
	}
	var groups map[*lane[O]][]O
	for i, op := range ops {
		node, err := r.rdb.MasterForKey(context.Background(), op.Traits().Key)
		switch {
		case err != nil:
			op.Done(&Answer{Err: err})
		case len(ops) == 1:
			r.lane(node).submit(ops[i:])
		default:
			if groups == nil {
				groups = map[*lane[O]][]O{}
			}
			l := r.lane(node)
			groups[l] = append(groups[l], op)
		}
	}
	for l, group := range groups {
		l.submit(group)
	}
}

func (r *router[O]) loadMap() {
	ctx, cancel := context.WithTimeout(context.Background(), r.sender.cfg.Timeout)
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
		return
	}
	for _, op := range ops {
		op.Done(&Answer{Err: err})
	}
}

func (r *router[O]) lane(node *redis.Client) *lane[O] {
	l, ok := r.lanes.Load(node)
	if !ok {
		fresh := newLane(r.sender, node)
		fresh.split.Store(true)
		l, _ = r.lanes.LoadOrStore(node, fresh)
	}
	return l.(*lane[O])
}

// ask sends operations on to the node that is importing their slot. go-redis
// offers no client for a node that has no slots yet, so the router opens its
// own, with the settings of the node that redirected.
func (r *router[O]) ask(from *lane[O], addr string, ops []O) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	source, ok := from.rdb.(*redis.Client)
	if !ok || from.asking || r.closed {
		return false
	}
	target := r.targets[addr]
	if target == nil {
		o := source.Options()
		target = newLane(r.sender, redis.NewClient(&redis.Options{
			Addr: addr, Dialer: o.Dialer, OnConnect: o.OnConnect, TLSConfig: o.TLSConfig,
			Protocol: o.Protocol, ClientName: o.ClientName, Username: o.Username, Password: o.Password,
			CredentialsProvider: o.CredentialsProvider, CredentialsProviderContext: o.CredentialsProviderContext,
			StreamingCredentialsProvider: o.StreamingCredentialsProvider,
		}))
		target.asking = true
		target.split.Store(true)
		r.targets[addr] = target
	}
	target.submit(ops)
	return true
}

func (r *router[O]) close() {
	r.mu.Lock()
	targets := r.targets
	r.targets, r.closed = nil, true
	r.mu.Unlock()
	for _, target := range targets {
		_ = target.rdb.Close() // nothing depends on it any more
	}
}
