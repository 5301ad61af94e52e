package contract

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

type (
	wrapped  struct{ redis.UniversalClient }
	ownAlias interface{ redis.UniversalClient }
)

// wrappers are the ways in which programs embed a go-redis client in a type of their own.
var wrappers = map[string]func(redis.UniversalClient) redis.UniversalClient{
	"by value":   func(rdb redis.UniversalClient) redis.UniversalClient { return wrapped{rdb} },
	"by pointer": func(rdb redis.UniversalClient) redis.UniversalClient { return &wrapped{rdb} },
	"nested":     func(rdb redis.UniversalClient) redis.UniversalClient { return &wrapped{wrapped{&wrapped{rdb}}} },
	"in an unexported struct": func(rdb redis.UniversalClient) redis.UniversalClient {
		return &struct {
			_ int
			*wrapped
		}{wrapped: &wrapped{rdb}}
	},
	"in an unexported interface": func(rdb redis.UniversalClient) redis.UniversalClient {
		return struct{ ownAlias }{wrapped{rdb}}
	},
}

func TestAWrappedRingIsRefused(t *testing.T) {
	onEach(t, []topology{onQuorum}, func(t *testing.T, e *env) {
		ring := redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": e.addrs[0], "b": e.addrs[1]}})
		defer ring.Close()
		for name, wrap := range wrappers {
			for _, rdb := range []redis.UniversalClient{wrap(ring), wrap(struct{ *redis.Ring }{ring})} {
				_, alone := leasehold.New(rdb)
				_, among := leasehold.NewQuorum([]redis.UniversalClient{e.rdbs[1], rdb, e.rdbs[2]})
				for _, err := range []error{alone, among} {
					assert.ErrorIs(t, err, leasehold.ErrInvalid, name)
					assert.ErrorContains(t, err, "Ring", name)
				}
			}
			_, err := leasehold.New(wrap(nil))
			assert.ErrorContains(t, err, "nil", name)
			_, err = leasehold.NewQuorum([]redis.UniversalClient{e.rdbs[0], wrap(e.rdbs[0]), e.rdbs[2]})
			assert.ErrorIs(t, err, leasehold.ErrInvalid, "one server twice, %s", name)
		}
	})
}

func TestAWrappedClientLocksAndListsEverything(t *testing.T) {
	onEach(t, []topology{onRedis, onSentinel, onCluster}, func(t *testing.T, e *env) {
		for name, wrap := range wrappers {
			c := e.clientOn([]redis.UniversalClient{wrap(e.rdb)}, withPatience, leasehold.WithPrefix(e.prefix+name))
			names := numbered(30)
			require.Equal(t, len(names), takeAtOnce(t, c, names), name)
			assert.Zero(t, takeAtOnce(t, e.client(withPatience, leasehold.WithPrefix(e.prefix+name)), names), name)
			assert.ElementsMatch(t, names, listedNames(t, c, ""), name)
		}
	})
}

// A oneNodeCluster serves every slot from one node, which a test can replace.
type oneNodeCluster struct {
	redis.UniversalClient
	node atomic.Pointer[redis.Client]
}

func (c *oneNodeCluster) MasterForKey(context.Context, string) (*redis.Client, error) {
	return c.node.Load(), nil
}

func (c *oneNodeCluster) ForEachMaster(ctx context.Context, f func(context.Context, *redis.Client) error) error {
	return f(ctx, c.node.Load())
}

func (*oneNodeCluster) ReloadState(context.Context) {}

// go-redis keeps a node that has left for a minute, so the cluster here is a stand-in.
func TestNothingIsKeptForANodeThatHasLeft(t *testing.T) {
	contract(t, []lockKind{asMutex}, []topology{onRedis}, func(t *testing.T, s scene) {
		cluster := &oneNodeCluster{UniversalClient: s.rdb}
		l := s.lock(s.clientOn([]redis.UniversalClient{cluster}, signalWaits))
		var left []weak.Pointer[redis.Client]
		for range 3 {
			if old := cluster.node.Swap(redis.NewClient(&redis.Options{Addr: s.addrs[0], Protocol: protocol()})); old != nil {
				left = append(left, weak.Make(old))
				require.NoError(t, old.Close())
			}
			_, h := l.hold(longLease)
			next := l.queue()
			s.awaitListener()
			l.release(h)
			next.granted().release()
		}
		defer cluster.node.Load().Close()
		eventually(t, "the clients of the nodes that have left are collected", func() bool {
			time.Sleep(time.Second) // A collection is costly for the other tests.
			runtime.GC()
			return left[0].Value() == nil && left[1].Value() == nil
		})
		assert.Len(t, s.matching((*redis.Client).PubSubChannels), 1, "the node that serves keeps its subscription")
	})
}

// A printer is a hook that prints commands, as those for tracing and logging do.
type printer struct{ lines syncList[string] }

func (p *printer) print(cmds ...redis.Cmder) {
	for _, cmd := range cmds {
		p.lines.add(cmd.String())
		for _, arg := range cmd.Args() {
			p.lines.add(fmt.Sprint(arg))
		}
	}
}

func (p *printer) DialHook(next redis.DialHook) redis.DialHook { return next }

func (p *printer) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		p.print(cmd)
		return next(ctx, cmd)
	}
}

func (p *printer) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		p.print(cmds...)
		return next(ctx, cmds)
	}
}

func TestHooksSeeNoNameLabelOrLua(t *testing.T) {
	contract(t, allKinds, []topology{onRedis, onSentinel, onCluster, onRedisson, onQuorum}, func(t *testing.T, s scene) {
		var p printer
		rdbs := s.connect()
		for _, rdb := range rdbs {
			rdb.AddHook(&p)
			if cluster, ok := rdb.(*redis.ClusterClient); ok {
				cluster.OnNewNode(func(node *redis.Client) { node.AddHook(&p) })
			}
		}
		c := s.clientOn(rdbs, signalWaits, withPatience)
		const name = "private-name"
		l := s.named(c, name, leasehold.Label("private-label"))
		ctx, h := l.hold(longLease)
		next := s.exclusive().named(c, name, leasehold.Label("private-label")).queue()
		require.NoError(t, h.Extend(ctx, 2*longLease))
		assert.NotEmpty(t, inspected(t, c, name).Holders)
		assert.Contains(t, listedNames(t, c, ""), name)
		l.release(h)
		next.granted().release()

		printed := strings.Join(p.lines.all(), "\n")
		assert.Contains(t, printed, "evalsha")
		assert.NotRegexp(t, `private-|redis\.p?call`, printed)
	})
}
