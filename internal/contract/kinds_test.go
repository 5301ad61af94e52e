package contract

import (
	"context"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

const (
	// shortLease is short enough to wait out, and long enough to renew on a busy machine.
	shortLease = 1500 * time.Millisecond
	// longLease outlasts any test.
	longLease = 10 * time.Minute
	// leeway is how late a busy machine may make anything. Tighter bounds use atBest.
	leeway = 2 * time.Second

	lockName = "order:42"
)

var (
	withShortLease = leasehold.WithLease(shortLease)
	// withPatience is for tests in which no request is meant to time out.
	withPatience = leasehold.WithTimeout(patience)
)

// A locker is what every kind of lock can do.
type locker interface {
	Lock(ctx context.Context) (context.Context, *leasehold.Hold, error)
	TryLock(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error)
	Unlock(h *leasehold.Hold) error
}

// permits is a locker that takes n of a semaphore's permits.
type permits struct {
	*leasehold.Semaphore
	n int
}

func (p permits) Lock(ctx context.Context) (context.Context, *leasehold.Hold, error) {
	return p.Acquire(ctx, p.n)
}

func (p permits) TryLock(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error) {
	return p.TryAcquire(ctx, p.n, wait, lease)
}

func (p permits) Unlock(h *leasehold.Hold) error { return p.Release(h) }

// readSide is a locker that reads.
type readSide struct{ *leasehold.RWMutex }

func (r readSide) Lock(ctx context.Context) (context.Context, *leasehold.Hold, error) {
	return r.RLock(ctx)
}

func (r readSide) TryLock(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error) {
	return r.TryRLock(ctx, wait, lease)
}

func (r readSide) Unlock(h *leasehold.Hold) error { return r.RUnlock(h) }

// A lockKind is one way to hold a name.
type lockKind string

const (
	asMutex  lockKind = "mutex"
	asWriter lockKind = "writer"
	asReader lockKind = "reader"
	asPermit lockKind = "semaphore" // of one
	asMulti  lockKind = "multi"     // of the name, and of one that sorts after it
	asMany   lockKind = "many"      // enough names for the shortcuts that large batches take
)

var (
	allKinds        = []lockKind{asMutex, asWriter, asReader, asPermit, asMulti}
	exclusiveKinds  = []lockKind{asMutex, asWriter, asPermit, asMulti}
	reentrantKinds  = []lockKind{asMutex, asWriter, asReader, asMulti}
	allKindsAndMany = append([]lockKind{asMany}, allKinds...)
	// layoutKinds has a kind for each way in which Redis keeps holders.
	layoutKinds = []lockKind{asMutex, asReader}
)

// of returns the lock, and the keys of its hashes.
func (k lockKind) of(c *leasehold.Client, name string, opts ...leasehold.LockOption) (locker, []string) {
	keys := []string{c.Mutex(name).Key()}
	switch k {
	case asWriter:
		return c.RWMutex(name, opts...), keys
	case asReader:
		return readSide{c.RWMutex(name, opts...)}, keys
	case asPermit:
		return permits{c.Semaphore(name, 1, opts...), 1}, keys
	case asMulti, asMany:
		names := []string{name}
		for len(names) < map[lockKind]int{asMulti: 2, asMany: 20}[k] {
			name += "+"
			names, keys = append(names, name), append(keys, c.Mutex(name).Key())
		}
		return c.MultiMutex(names, opts...), keys
	default:
		return c.Mutex(name, opts...), keys
	}
}

func (k lockKind) offeredOn(tp topology) bool {
	return tp.queued() || k == asMutex || k == asMulti || k == asMany || tp.redisson && k != asPermit
}

// A scene is one kind of lock on one topology.
type scene struct {
	*env
	kind lockKind
}

// contract runs test for each kind on each topology that offers it, in parallel
// with all other tests.
func contract(t *testing.T, kinds []lockKind, topologies []topology, test func(t *testing.T, s scene)) {
	t.Parallel()
	runScenes(t, "", kinds, topologies, test)
}

func runScenes(t *testing.T, suffix string, kinds []lockKind, topologies []topology, test func(t *testing.T, s scene)) {
	for _, tp := range topologies {
		for _, k := range kinds {
			if k.offeredOn(tp) {
				t.Run(tp.name+"/"+string(k)+suffix, func(t *testing.T) {
					t.Parallel()
					test(t, scene{newEnv(t, tp), k})
				})
			}
		}
	}
}

// client and linked are those of the env, for Clients whose locks can queue.
func (s scene) client(opts ...leasehold.Option) *leasehold.Client {
	return s.env.client(append(opts, signalWaits)...)
}

func (s scene) linked(opts ...leasehold.Option) (*leasehold.Client, *faultlink.Link) {
	return s.env.linked(append(opts, signalWaits)...)
}

// as returns the same scene with another kind.
func (s scene) as(k lockKind) scene { return scene{s.env, k} }

// lock returns the lock under test.
func (s scene) lock(c *leasehold.Client, opts ...leasehold.LockOption) subject {
	return s.named(c, lockName, opts...)
}

func (s scene) named(c *leasehold.Client, name string, opts ...leasehold.LockOption) subject {
	l, keys := s.kind.of(c, name, opts...)
	return subject{l, s.env, keys}
}

// exclusive returns the scene of the kind that excludes this one, and itself.
func (s scene) exclusive() scene {
	if s.kind == asReader {
		return s.as(asWriter)
	}
	return s
}

// rival returns a lock of another Client that the lock under test excludes.
func (s scene) rival(opts ...leasehold.Option) subject { return s.exclusive().lock(s.client(opts...)) }

// A subject is a lock whose methods fail the test unless they do as they say.
type subject struct {
	locker
	e    *env
	keys []string
}

// hold takes a lock that is free.
func (l subject) hold(lease time.Duration) (context.Context, *leasehold.Hold) {
	l.e.t.Helper()
	return l.holdIn(l.e.t.Context(), lease)
}

func (l subject) holdIn(ctx context.Context, lease time.Duration) (context.Context, *leasehold.Hold) {
	l.e.t.Helper()
	ctx, h, err := l.TryLock(ctx, 0, lease)
	require.NoError(l.e.t, err)
	return ctx, h
}

func (l subject) release(h *leasehold.Hold) {
	l.e.t.Helper()
	require.NoError(l.e.t, l.Unlock(h))
}

// fails checks that a call is refused with want, and returns as a failed call must.
func (l subject) fails(ctx context.Context, wait, lease time.Duration, want error) error {
	l.e.t.Helper()
	got, h, err := l.TryLock(ctx, wait, lease)
	requireOnly(l.e.t, err, want)
	require.Nil(l.e.t, h)
	require.Same(l.e.t, ctx, got)
	return err
}

func (l subject) isBusy() {
	l.e.t.Helper()
	_ = l.fails(l.e.t.Context(), 0, longLease, leasehold.ErrBusy)
}

func (l subject) isFree() {
	l.e.t.Helper()
	_, h := l.hold(longLease)
	l.release(h)
}

// requireOnly checks that err matches want, and no other of the package's errors.
func requireOnly(t *testing.T, err, want error) {
	t.Helper()
	require.ErrorIs(t, err, want)
	for _, other := range []error{
		leasehold.ErrBusy, leasehold.ErrLost, leasehold.ErrNotHeld, leasehold.ErrUnavailable,
		leasehold.ErrInvalid, leasehold.ErrClosed, leasehold.ErrNotSet,
	} {
		if other != want { //nolint:errorlint // both are sentinels
			require.NotErrorIs(t, err, other)
		}
	}
}

// An attempt is a TryLock that runs beside the test. Its results are set once done is closed.
type attempt struct {
	t            *testing.T
	waits, done  chan struct{}
	ctx          context.Context
	hold         *leasehold.Hold
	err          error
	began, ended time.Time
}

type waitsKey struct{}

// signalWaits tells an attempt that its call has begun to wait.
var signalWaits = leasehold.WithObserver(waitSignal{})

type waitSignal struct{}

func (waitSignal) Observe(ctx context.Context, e leasehold.Event) {
	if waits, ok := ctx.Value(waitsKey{}).(chan struct{}); ok && e.Type == leasehold.EventWaited {
		select {
		case waits <- struct{}{}:
		default:
		}
	}
}

func (l subject) start(ctx context.Context, wait, lease time.Duration) *attempt {
	a := &attempt{t: l.e.t, waits: make(chan struct{}, 1), done: make(chan struct{}), began: time.Now()}
	go func() {
		defer close(a.done)
		a.ctx, a.hold, a.err = l.TryLock(context.WithValue(ctx, waitsKey{}, a.waits), wait, lease)
		a.ended = time.Now()
	}()
	return a
}

// queue returns once a call for the lock has been refused, and waits.
func (l subject) queue() *attempt {
	l.e.t.Helper()
	return l.queueIn(l.e.t.Context(), leasehold.AutoRenew)
}

func (l subject) queueIn(ctx context.Context, lease time.Duration) *attempt {
	l.e.t.Helper()
	a := l.start(ctx, leasehold.Forever, lease)
	eventually(a.t, "the call waits", func() bool { return len(a.waits) > 0 || a.over() })
	a.stillWaits()
	return a
}

// enter waits for the lock, which may be free already.
func (l subject) enter() *attempt {
	l.e.t.Helper()
	return l.start(l.e.t.Context(), leasehold.Forever, leasehold.AutoRenew).granted()
}

func (a *attempt) over() bool { return a.overWithin(0) }

func (a *attempt) overWithin(d time.Duration) bool {
	select {
	case <-a.done:
		return true
	case <-time.After(d):
	}
	select {
	case <-a.done:
		return true
	default:
		return false
	}
}

func (a *attempt) stillWaits() {
	a.t.Helper()
	if a.over() {
		require.FailNow(a.t, "the call should still be waiting", "it returned %v", a.err)
	}
}

func (a *attempt) granted() *attempt {
	a.t.Helper()
	receive(a.t, a.done)
	require.NoError(a.t, a.err)
	return a
}

func (a *attempt) failed(want error) *attempt {
	a.t.Helper()
	receive(a.t, a.done)
	requireOnly(a.t, a.err, want)
	require.Nil(a.t, a.hold)
	return a
}

func (a *attempt) release() {
	a.t.Helper()
	require.NoError(a.t, a.hold.Unlock())
}

// atBest checks a bound that is tighter than a busy machine can always keep.
// Noise only ever adds time, so one try that is within it shows that the code is.
func atBest(t *testing.T, limit time.Duration, try func() time.Duration) {
	t.Helper()
	var took []time.Duration
	for range 8 {
		if took = append(took, try()); slices.Min(took) <= limit {
			return
		}
	}
	require.FailNow(t, "too slow every time", "the limit is %v, and it took %v", limit, took)
}

// ttl returns the time that Redis gives the lock: on a quorum what a majority
// gives, and of several names the least.
func (l subject) ttl() time.Duration {
	l.e.t.Helper()
	ttls := make([]time.Duration, len(l.keys))
	for i, key := range l.keys {
		var each []time.Duration
		for _, rdb := range l.e.rdbs {
			ttl, err := rdb.PTTL(l.e.t.Context(), key).Result()
			require.NoError(l.e.t, err)
			each = append(each, max(ttl, 0))
		}
		slices.Sort(each)
		ttls[i] = each[len(each)/2]
	}
	return slices.Min(ttls)
}

// hasLease checks that the lock was given exactly lease, at some time after since.
func (l subject) hasLease(lease time.Duration, since time.Time) {
	l.e.t.Helper()
	ttl := l.ttl()
	require.LessOrEqual(l.e.t, ttl, lease+l.surplus())
	require.GreaterOrEqual(l.e.t, ttl, lease-time.Since(since)-2*time.Millisecond)
}

// surplus is by how much the hash of a reader that Java can see outlasts its lease.
func (l subject) surplus() time.Duration {
	if _, reads := l.locker.(readSide); reads && l.e.redisson {
		return 300 * time.Millisecond
	}
	return 0
}

// owners returns the fields of the lock's first hash, with their depths, as a
// majority of the servers has them.
func (l subject) owners() map[string]string {
	l.e.t.Helper()
	all, votes := map[string]string{}, map[[2]string]int{}
	for _, rdb := range l.e.rdbs {
		fields, err := rdb.HGetAll(l.e.t.Context(), l.keys[0]).Result()
		require.NoError(l.e.t, err)
		for owner, depth := range fields {
			field := [2]string{owner, depth}
			if votes[field]++; votes[field] > len(l.e.rdbs)/2 {
				all[owner] = depth
			}
		}
	}
	if l.e.redisson {
		delete(all, "mode")
	}
	return all
}

// hasDepths checks the depth of each owner.
func (l subject) hasDepths(want ...string) {
	l.e.t.Helper()
	require.Equal(l.e.t, want, slices.Sorted(maps.Values(l.owners())))
}

// vanish deletes the lock's last hash behind its holder's back.
func (l subject) vanish() {
	l.e.t.Helper()
	for _, rdb := range l.e.rdbs {
		require.NoError(l.e.t, rdb.Del(l.e.t.Context(), l.keys[len(l.keys)-1]).Err())
	}
}

// storedKeys returns every key that the env's Clients have in Redis, but for the
// record that a primary with replicas keeps of itself.
func (e *env) storedKeys() []string {
	e.t.Helper()
	return slices.DeleteFunc(e.matching((*redis.Client).Keys), func(key string) bool {
		return strings.HasPrefix(key, e.prefix+"leasehold-primary:")
	})
}

// matching returns what each primary lists for the env's prefix.
func (e *env) matching(command func(*redis.Client, context.Context, string) *redis.StringSliceCmd) []string {
	e.t.Helper()
	var all syncList[[]string]
	list := func(ctx context.Context, rdb *redis.Client) error {
		names, err := command(rdb, ctx, "*"+e.prefix+"*").Result()
		all.add(names)
		return err
	}
	for _, rdb := range e.rdbs {
		switch rdb := rdb.(type) {
		case *redis.ClusterClient:
			require.NoError(e.t, rdb.ForEachMaster(e.t.Context(), list))
		case *redis.Client:
			require.NoError(e.t, list(e.t.Context(), rdb))
		}
	}
	return slices.Concat(all.all()...)
}

// drains waits until the env's Clients have no key in Redis.
func (e *env) drains() {
	e.t.Helper()
	eventually(e.t, "no key is left", func() bool { return len(e.storedKeys()) == 0 })
}

// awaitListener waits until a Client of the env has subscribed to hear of its turn.
func (e *env) awaitListener() {
	e.t.Helper()
	eventually(e.t, "a waiter listens", func() bool { return len(e.matching((*redis.Client).PubSubChannels)) > 0 })
}
