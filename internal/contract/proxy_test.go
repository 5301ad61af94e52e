package contract

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/mockproxy"
)

// onShards has two independent servers behind a proxy that routes a script by its first key.
var onShards = topology{name: "shards", start: func(t *testing.T) []string {
	return addrOf(mockproxy.New(t, mockproxy.ByFirstKey(onQuorum.start(t)[:2]...)))
}}

// proxied returns the options of a client that reaches the env's server through a proxy.
// The proxy lets intercept answer the scripts, and pass runs one on the server.
func (e *env) proxied(intercept func(args []string, pass func() mockproxy.Reply) mockproxy.Reply) redis.UniversalOptions {
	return redis.UniversalOptions{Addrs: addrOf(mockproxy.New(e.t, func(c *mockproxy.Conn, args []string) mockproxy.Reply {
		pass := func() mockproxy.Reply { return c.Do(e.addrs[0], args...) }
		if !mockproxy.IsScript(args) {
			return pass()
		}
		return intercept(args, pass)
	}))}
}

// carries reports whether a script call has the operation.
func carries(args []string, op string) bool { return carried(args, op) > 0 }

// carried counts the operation in a script call.
func carried(args []string, op string) int {
	return strings.Count(strings.Join(args[2:], "\r\n"), opText(op))
}

// exercise checks that the lock under test is granted, renewed, exclusive and handed on.
func (s scene) exercise(ours, theirs *leasehold.Client) {
	s.t.Helper()
	a, b := s.lock(ours), s.exclusive().lock(theirs)
	ctx, h := a.hold(leasehold.AutoRenew)
	b.isBusy()
	next := b.queue()
	outlasts(s.t, ctx, h, shortLease*4/3)
	next.stillWaits()
	a.release(h)
	next.granted().release()
	a.isFree()
}

// takeAtOnce asks for each name in a goroutine of its own, and counts the grants.
func takeAtOnce(t *testing.T, c *leasehold.Client, names []string) int {
	var granted atomic.Int64
	inParallel(t, len(names), len(names), func(i int) error {
		if _, _, err := c.Mutex(names[i]).TryLock(t.Context(), 0, longLease); err == nil {
			granted.Add(1)
		} else {
			assert.ErrorIs(t, err, leasehold.ErrBusy)
		}
		return nil
	})
	return int(granted.Load())
}

func TestAProxyThatRoutesByFirstKeyGrantsNothingTwice(t *testing.T) {
	onEach(t, []topology{onShards}, func(t *testing.T, e *env) {
		ours, theirs := e.client(withPatience), e.client(withPatience)
		shards := newEnv(t, onQuorum).rdbs
		// The first round comes before anything is known of the address, and the second after.
		for _, names := range slices.Collect(slices.Chunk(numbered(400), 200)) {
			require.Equal(t, len(names), takeAtOnce(t, ours, names))
			assert.Zero(t, takeAtOnce(t, theirs, names))
			for _, name := range names {
				key := ours.Mutex(name).Key()
				require.EqualValues(t, 1, shards[mockproxy.ShardOf(key, 2)].Exists(t.Context(), key).Val(), "%s is not on its own shard", name)
			}
		}
	})
}

func TestEveryKindWorksOverShards(t *testing.T) {
	contract(t, allKindsAndMany, []topology{onShards}, func(t *testing.T, s scene) {
		s.exercise(s.client(withShortLease), s.client())
		assert.Empty(t, s.logs.String())
	})
}

func TestAProxyThatRefusesMixedSlotsInItsOwnWords(t *testing.T) {
	onEach(t, []topology{onRedis}, func(t *testing.T, e *env) {
		tag := regexp.MustCompile(`\{.*?\}`)
		o := e.proxied(func(args []string, pass func() mockproxy.Reply) mockproxy.Reply {
			if tags := tag.FindAllString(strings.Join(keysOf(args), ""), -1); len(slices.Compact(tags)) > 1 {
				return mockproxy.Error("ERR eval/evalsha command keys must be in same slot")
			}
			return pass()
		})
		c := e.clientWith(o, withPatience)
		for names := range slices.Chunk(numbered(200), 100) {
			assert.Equal(t, len(names), takeAtOnce(t, c, names))
		}
	})
}

// keysOf returns the keys that a script call declares.
func keysOf(args []string) []string {
	n, _ := strconv.Atoi(args[2])
	return args[3 : 3+n]
}

func TestOneDataSetBehindAProxyGetsManyNamesToACall(t *testing.T) {
	onEach(t, []topology{onRedis}, func(t *testing.T, e *env) {
		var most atomic.Int64
		s := scene{e, asMany}
		l := s.lock(e.clientWith(e.proxied(func(args []string, pass func() mockproxy.Reply) mockproxy.Reply {
			most.Store(max(most.Load(), int64(carried(args, "take"))))
			return pass()
		}), withPatience))
		l.isFree()
		require.EqualValues(t, 1, most.Load(), "before the proof")
		l.isFree()
		assert.EqualValues(t, len(l.keys), most.Load())
	})
}

// failOnce returns the options of a client whose first such operation runs, and is
// then answered with a proxy's error.
func (e *env) failOnce(op string) redis.UniversalOptions {
	var failed atomic.Bool
	return e.proxied(func(args []string, pass func() mockproxy.Reply) mockproxy.Reply {
		reply := pass()
		if carries(args, op) && reply[0] != '-' && !failed.Swap(true) {
			return mockproxy.UpstreamFailure
		}
		return reply
	})
}

func TestAProxysErrorDoesNotMakeForceUnlockBreakTheSuccessor(t *testing.T) {
	contract(t, overseerKinds, []topology{onRedis}, func(t *testing.T, s scene) {
		b := s.rival()
		b.hold(longLease)
		next := b.queue()
		_, err := s.lock(s.clientWith(s.failOnce("force"))).locker.(overseer).ForceUnlock(t.Context())
		requireOnly(t, err, leasehold.ErrUnavailable)
		assert.ErrorContains(t, err, "upstream failure")
		next.granted().release()
	})
}

func TestAProxysErrorAfterATakeOrAReleaseChangesNothing(t *testing.T) {
	contract(t, allKinds, []topology{onRedis}, func(_ *testing.T, s scene) {
		for _, op := range []string{"take", "release"} {
			a := s.lock(s.clientWith(s.failOnce(op), withPatience))
			_, h := a.hold(longLease)
			a.hasDepths("1")
			a.release(h)
			a.hasDepths()
		}
	})
}

func TestAProxysRefusalThatWaitingCannotMendEndsTheCall(t *testing.T) {
	onEach(t, []topology{onRedis}, func(t *testing.T, e *env) {
		for _, cause := range []string{
			"ERR unknown command 'evalsha'",
			"ERR unsupported command 'evalsha'",
			"ERR This instance has Lua scripting support disabled",
			"ERR script tried accessing undeclared key, key: a",
			"ERR bad lua script for redis cluster, all the keys that the script uses should be passed using the KEYS array",
		} {
			var refusing atomic.Bool
			l := scene{e, asMutex}.lock(e.clientWith(e.proxied(func(_ []string, pass func() mockproxy.Reply) mockproxy.Reply {
				if refusing.Load() {
					return mockproxy.Error(cause)
				}
				return pass()
			})))
			l.isFree() // A call waits out an outage only on a server that has been reached.
			refusing.Store(true)
			call := l.start(t.Context(), leasehold.Forever, longLease)
			if assert.True(t, call.overWithin(patience/4), "still waiting after %q", cause) {
				assert.ErrorContains(t, call.failed(leasehold.ErrUnavailable).err, cause)
			}
		}
	})
}

func TestReplicasInAnUnknownFormGiveWorkingLocksAndOneWarning(t *testing.T) {
	contract(t, allKinds, []topology{onRedis}, func(t *testing.T, s scene) {
		info := regexp.MustCompile(`(?s)\$\d+\r\n# Replication\r\n.*?\r\n\r\n`)
		foreign := mockproxy.Bulk("# Replication\r\nrole:master\r\nconnected_slaves:1\r\n" +
			"slave0:ip=127.0.0.1,port=1,offset=7,lag=0\r\nmaster_replid:abc\r\nmaster_repl_offset:7\r\n")
		proxy := mockproxy.New(t, func(c *mockproxy.Conn, args []string) mockproxy.Reply {
			if args[0] == "wait" {
				return ":1\r\n"
			}
			return mockproxy.Reply(info.ReplaceAllLiteralString(string(c.Do(s.addrs[0], args...)), string(foreign)))
		})
		s.exercise(s.clientWith(redis.UniversalOptions{Addrs: addrOf(proxy)}, withShortLease), s.client())
		s.warned("INFO is denied or of no use")
	})
}

// warned checks that the env's Clients have logged one line with each text, and no other.
func (e *env) warned(texts ...string) {
	e.t.Helper()
	assert.Equal(e.t, len(texts), strings.Count(e.logs.String(), "\n"), e.logs.String())
	for _, text := range texts {
		assert.Contains(e.t, e.logs.String(), text)
	}
}

// A balancer forgets connections without a word. New ones work.
type balancer struct {
	mu        sync.Mutex
	forgotten map[*mockproxy.Conn]bool
	swallowed map[*mockproxy.Conn]bool // A script was sent on these after they were forgotten.
}

// pooled returns the lock under test on a client that has that many connections in
// its pool, all of which the balancer has forgotten. prepare runs before it does.
func (b *balancer) pooled(s scene, n int, o redis.UniversalOptions, prepare func(subject)) subject {
	b.forgotten, b.swallowed = map[*mockproxy.Conn]bool{}, map[*mockproxy.Conn]bool{}
	var together sync.WaitGroup
	together.Add(n)
	o.Addrs = addrOf(mockproxy.New(s.t, func(c *mockproxy.Conn, args []string) mockproxy.Reply {
		if b.swallows(c, args) {
			return ""
		}
		if args[0] == "echo" { // Each keeps its connection busy until all have one.
			together.Done()
			together.Wait()
		}
		return c.Do(s.addrs[0], args...)
	}))
	rdb := s.dial(o)
	l := s.lock(s.clientOn([]redis.UniversalClient{rdb}))
	prepare(l)
	inParallel(s.t, n, n, func(int) error {
		pipe := rdb.Pipeline()
		pipe.Echo(s.t.Context(), "")
		_, err := pipe.Exec(s.t.Context())
		return err
	})
	b.mu.Lock()
	defer b.mu.Unlock()
	for c := range b.forgotten {
		b.forgotten[c] = true
	}
	return l
}

func (b *balancer) swallows(c *mockproxy.Conn, args []string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	forgotten := b.forgotten[c]
	if b.forgotten[c] = forgotten; forgotten && mockproxy.IsScript(args) {
		b.swallowed[c] = true
	}
	return forgotten
}

func (b *balancer) timeouts() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.swallowed)
}

func TestForgottenConnectionsCostOneTimeout(t *testing.T) {
	t.Parallel()
	// Either our timeout or go-redis's may be the first to end the wait.
	for name, o := range map[string]redis.UniversalOptions{"/ours": {}, "/go-redis's": {ReadTimeout: time.Second}} {
		runScenes(t, name+"/lock", []lockKind{asMutex}, []topology{onRedis}, func(t *testing.T, s scene) {
			var b balancer
			b.pooled(s, 8, o, subject.isFree).enter().release()
			assert.Equal(t, 1, b.timeouts())
		})
		runScenes(t, name+"/unlock", []lockKind{asMutex}, []topology{onRedis}, func(t *testing.T, s scene) {
			var (
				b balancer
				h *leasehold.Hold
			)
			l := b.pooled(s, 8, o, func(l subject) { _, h = l.hold(longLease) })
			_ = h.Unlock() // Its time may be up before it is sent again.
			eventually(t, "the release arrives", func() bool { return len(l.owners()) == 0 })
			assert.Equal(t, 1, b.timeouts())
		})
	}
}
