package conformance

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/history"
	"github.com/leasehold/leasehold/conformance/internal/rig"
)

const (
	// grace is how long a new primary grants nothing.
	grace = 5 * time.Second
	// unnoticed bounds a call that is promised to take under 1 s. The rest is for
	// a busy machine, and stays well short of a grace.
	unnoticed = grace / 2
	// failoverDelay bounds a call that is promised to take under 8 s.
	failoverDelay = 10 * time.Second

	// A long hold outlasts a failover and its grace, so a rival that enters by mistake meets it.
	longHold = 14 * time.Second
)

// A load is steady use of every kind of lock by several Clients, and a record
// of what they were told.
//
// About 15 times a second, one Client takes a new name with no wait, and the
// next Client waits for it. So whenever a server loses a grant or a release, a
// rival is there to show it. All the Clients also take turns on one name of each kind.
type load struct {
	t       *testing.T
	clients []*leasehold.Client
	kinds   []kind
	began   time.Time

	ctx      context.Context // of every call
	cancel   context.CancelFunc
	stopping chan struct{}
	stopOnce sync.Once
	workers  sync.WaitGroup

	mu       sync.Mutex // guards the rest
	calls    []call
	tenures  []tenure
	granted  map[int]time.Duration    // by Client, when it last asked for a new name and got it
	refused  map[int]error            // by Client, why it last did not
	released map[string]time.Duration // the names that nobody uses any more, and since when
}

// A call is one for a lock or an Unlock. Its delay leaves out the time for which
// it rightly waited behind a holder.
type call struct {
	what      string
	at, delay time.Duration
	err       error
}

func (c call) String() string {
	return fmt.Sprintf("%s at %v, delayed by %v: %v", c.what, c.at.Round(time.Millisecond), c.delay.Round(time.Millisecond), c.err)
}

// A tenure lasts from a grant until its context ends or Unlock is called.
type tenure struct {
	history.Hold
	lost error
}

var loads atomic.Int64 // keeps apart the names of two loads on one deployment

// startLoad returns once the load has run for long enough to have holds of every age.
func startLoad(t *testing.T, kinds []kind, clients ...*leasehold.Client) *load {
	t.Helper()
	l := &load{
		t: t, clients: clients, kinds: kinds, began: time.Now(), stopping: make(chan struct{}),
		granted: map[int]time.Duration{}, refused: map[int]error{}, released: map[string]time.Duration{},
	}
	l.ctx, l.cancel = context.WithCancel(t.Context())
	t.Cleanup(l.stop)
	for _, c := range clients {
		require.NoError(t, take(t, mutex, c, "warm").Unlock())
	}
	stem := fmt.Sprint(loads.Add(1), ":")
	for i, k := range kinds {
		l.workers.Go(func() { l.contest(i%len(clients), k, stem+"standing "+k.name, time.Hour) })
		for who := range clients {
			l.workers.Go(func() { l.takeTurns(who, k, stem+"hot "+k.name) })
		}
	}
	l.workers.Go(func() {
		rng := rand.New(rand.NewPCG(1, 2))
		spans := []time.Duration{10 * time.Millisecond, time.Second, longHold}
		for i := 0; l.pause(65 * time.Millisecond); i++ {
			k, span := kinds[rng.IntN(len(kinds))], spans[rng.IntN(len(spans))]
			l.workers.Go(func() { l.contest(i%len(clients), k, fmt.Sprint(stem, k.name, i), span) })
		}
	})
	time.Sleep(2 * time.Second)
	return l
}

func (l *load) now() time.Duration { return time.Since(l.began) }

// pause reports whether the load still runs after d.
func (l *load) pause(d time.Duration) bool {
	select {
	case <-l.stopping:
		return false
	case <-time.After(d):
		return true
	}
}

func (l *load) note(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

// called records a call that had nobody to wait for since due.
func (l *load) called(who int, verb, name string, due time.Duration, err error) {
	l.note(func() {
		l.calls = append(l.calls, call{fmt.Sprintf("client %d's %s of %q", who, verb, name), due, l.now() - due, err})
	})
}

func (l *load) contest(who int, k kind, name string, span time.Duration) {
	asked := l.now()
	ctx, h, err := k.hold(l.ctx, l.clients[who], name, 0)
	l.called(who, "lock", name, asked, err)
	if err != nil {
		l.note(func() { l.refused[who] = err })
		return
	}
	l.note(func() { l.granted[who] = max(l.granted[who], asked) })

	unlocked := make(chan error, 1)
	var left atomic.Int64
	l.workers.Go(func() {
		unlocked <- l.keep(ctx, who, h, name, k.held, span, func() { left.Store(int64(l.now())) })
	})
	rival := (who + 1) % len(l.clients)
	rivalCtx, next, err := k.rival(l.ctx, l.clients[rival], name, leasehold.Forever)
	due := time.Duration(left.Load())
	if due == 0 { // the holder is still there, which the check for overlaps will judge
		due = l.now()
	}
	l.called(rival, "wait", name, due, err)
	if err == nil && errors.Join(l.keep(rivalCtx, rival, next, name, k.asked, 10*time.Millisecond, func() {}), <-unlocked) == nil {
		l.note(func() { l.released[name] = l.now() })
	}
}

func (l *load) takeTurns(who int, k kind, name string) {
	for turn := who; l.pause(300 * time.Millisecond); turn++ {
		lock, share := k.hold, k.held
		if turn%2 == 0 {
			lock, share = k.rival, k.asked
		}
		asked := l.now()
		ctx, h, err := lock(l.ctx, l.clients[who], name, leasehold.Forever)
		l.called(who, "turn", name, asked, err)
		if err == nil {
			_ = l.keep(ctx, who, h, name, share, 30*time.Millisecond, func() {}) // it has recorded the error
		}
	}
}

// keep holds a lock for span, or until its context or the load ends. It then
// calls leaving, and unlocks.
//
// The tenure ends at the last moment at which the context was seen alive, so a
// goroutine that is slow to hear of a loss makes no overlap.
func (l *load) keep(ctx context.Context, who int, h *leasehold.Hold, name string, share int, span time.Duration, leaving func()) error {
	held := history.Hold{Name: name, Owner: fmt.Sprint("client ", who), Weight: share, Size: whole, Token: h.Token(), Start: l.now()}
	held.End = held.Start
	for at := held.Start; ctx.Err() == nil; at = l.now() {
		held.End = at
		if rest := held.Start + span - at; rest <= 0 || !l.pause(min(rest, 100*time.Millisecond)) {
			break
		}
	}
	leaving()
	asked, err := l.now(), h.Unlock()
	lost := context.Cause(ctx)
	if errors.Is(lost, leasehold.ErrLost) {
		l.called(who, "unlock", name, asked, nil)
	} else {
		lost = nil
		l.called(who, "unlock", name, asked, err)
	}
	l.note(func() { l.tenures = append(l.tenures, tenure{held, lost}) })
	return errors.Join(lost, err)
}

// awaitGrants returns once each of the Clients with these indexes, or each of all, has
// been granted a name that it asked for after this call.
func (l *load) awaitGrants(who ...int) {
	l.t.Helper()
	since := l.now()
	for i := range l.clients {
		if len(who) == 0 || slices.Contains(who, i) {
			rig.Await(l.t, fmt.Sprint("a grant to client ", i), func() (err error) {
				l.note(func() { err = rig.Want(l.granted[i] > since, l.refused[i]) })
				return err
			})
		}
	}
}

// stop has every holder unlock and every waiter take its turn. A call that is
// still waiting after failoverDelay is cancelled, and so counts as failed.
func (l *load) stop() {
	l.stopOnce.Do(func() {
		close(l.stopping)
		defer time.AfterFunc(failoverDelay, l.cancel).Stop()
		l.workers.Wait()
	})
}

// assertNone fails the test if any of all is bad, and shows the first few.
func assertNone[T any](t *testing.T, what string, all []T, bad func(T) bool) {
	t.Helper()
	if found := slices.DeleteFunc(slices.Clone(all), func(one T) bool { return !bad(one) }); len(found) > 0 {
		t.Errorf("%d of %d %s, such as", len(found), len(all), what)
		for _, one := range found[:min(3, len(found))] {
			t.Log(one)
		}
	}
}

// assertExclusive stops the load, and checks that no holds overlapped and that tokens rose.
func (l *load) assertExclusive() {
	l.t.Helper()
	l.stop()
	var holds []history.Hold
	for _, held := range l.tenures {
		if held.End > held.Start {
			holds = append(holds, held.Hold)
		}
	}
	require.NotEmpty(l.t, holds)
	violations := history.Check(holds)
	assertNone(l.t, "violations are two holders at once", violations, history.Violation.Overlap)
	assertNone(l.t, "violations are a token that did not rise", violations, func(v history.Violation) bool { return !v.Overlap() })
}

// assertServed stops the load, and checks that no call failed or was delayed beyond limit.
func (l *load) assertServed(limit time.Duration) {
	l.t.Helper()
	l.stop()
	assertNone(l.t, "calls failed", l.calls, func(c call) bool { return c.err != nil })
	assertNone(l.t, fmt.Sprint("calls were delayed by over ", limit), l.calls, func(c call) bool { return c.delay > limit })
	l.t.Log("the slowest call was", slices.MaxFunc(l.calls, func(a, b call) int { return int(a.delay - b.delay) }))
}

func (h tenure) String() string { return fmt.Sprintf("%q: %v: %v", h.Name, h.Hold, h.lost) }

// assertKept stops the load, and checks that no hold was lost that began before a time.
func (l *load) assertKept(before time.Duration) {
	l.t.Helper()
	l.stop()
	assertNone(l.t, "holds were lost", l.tenures, func(h tenure) bool { return h.lost != nil && h.Start < before })
}

// assertSomeLost stops the load, and checks that the fault was one that loses grants.
func (l *load) assertSomeLost() {
	l.t.Helper()
	l.stop()
	assert.True(l.t, slices.ContainsFunc(l.tenures, func(h tenure) bool { return h.lost != nil }), "no holder was told of a loss")
}

// assertUnnoticed stops the load, and checks that nothing showed of what was done meanwhile.
func (l *load) assertUnnoticed() {
	l.t.Helper()
	l.assertExclusive()
	l.assertServed(unnoticed)
	l.assertKept(l.now())
}

// assertNoneCameBack checks that c sees no holder of a lock that was released a grace ago or more.
func (l *load) assertNoneCameBack(c *leasehold.Client) {
	l.t.Helper()
	var names []string
	l.note(func() {
		for name, since := range l.released {
			if l.now()-since >= grace {
				names = append(names, name)
			}
		}
	})
	require.NotEmpty(l.t, names)
	assertNone(l.t, "released locks have come back", names, func(name string) bool {
		info, err := c.Inspect(l.t.Context(), name)
		require.NoError(l.t, err)
		return len(info.Holders) > 0
	})
}
