package contract

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
)

type observeFunc func(context.Context, leasehold.Event)

func (f observeFunc) Observe(ctx context.Context, e leasehold.Event) { f(ctx, e) }

// An eventLog is an Observer that keeps what it is told.
type eventLog struct{ syncList[leasehold.Event] }

func (l *eventLog) Observe(_ context.Context, e leasehold.Event) { l.add(e) }

// story is the types of the events so far, without the renewals.
func (l *eventLog) story() (story string) {
	for _, e := range l.all() {
		if e.Type != leasehold.EventRenewed {
			story += " " + string(e.Type)
		}
	}
	return story[min(1, len(story)):]
}

func (l *eventLog) of(typ leasehold.EventType) []leasehold.Event {
	return slices.DeleteFunc(l.all(), func(e leasehold.Event) bool { return e.Type != typ })
}

func (l *eventLog) await(t *testing.T, typ leasehold.EventType) leasehold.Event {
	t.Helper()
	eventually(t, "it is "+string(typ), func() bool { return len(l.of(typ)) > 0 })
	return l.of(typ)[0]
}

func TestObserverFollowsAHoldToItsLoss(t *testing.T) {
	onEachNamedKind(t, []topology{onMiniredis, onRedis, onRedisson, onQuorum}, func(t *testing.T, e *env, k namedKind) {
		var log eventLog
		c := e.client(leasehold.WithObserver(&log), leasehold.WithLease(3*time.Second))
		began := time.Now()
		_, h := k.hold(t, c, "a", leasehold.AutoRenew, leasehold.Label("job"))
		log.await(t, leasehold.EventRenewed)
		_, err := c.Break(t.Context(), "a", inspectedHolder(t, c, "a").Owner)
		require.NoError(t, err)
		lost := log.await(t, leasehold.EventLost)
		assert.ErrorIs(t, lost.Err, leasehold.ErrLost)
		require.ErrorIs(t, h.Unlock(), leasehold.ErrLost)
		require.ErrorIs(t, h.Unlock(), leasehold.ErrNotHeld)
		require.NoError(t, c.Close())

		assert.Equal(t, "acquired lost released", log.story())
		released := log.await(t, leasehold.EventReleased)
		assert.ErrorIs(t, released.Err, leasehold.ErrLost)
		assert.IsIncreasing(t, []time.Duration{500 * time.Millisecond, lost.Duration, released.Duration, time.Since(began)})
		want := leasehold.Event{Kind: k.kind, Name: "a", Label: "job"}
		if k.name == "multi" {
			want.Name = "a, ~a"
		}
		for _, got := range log.all() {
			assert.Equal(t, want, leasehold.Event{Kind: got.Kind, Name: got.Name, Label: got.Label})
		}
	})
}

func TestObserverSeesOneOutcomeForEachCall(t *testing.T) {
	onEach(t, allTopologies, func(t *testing.T, e *env) {
		_, rival := namedKinds[0].hold(t, e.client(), "a", time.Hour)
		// call makes one call, does meanwhile once it waits, and returns what was observed.
		call := func(wait, lease time.Duration, meanwhile func(cancel func())) *eventLog {
			var log eventLog
			c := e.client(leasehold.WithObserver(&log), withPatience)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			done := make(chan error, 1)
			go func() { done <- c.Mutex("a").Do(ctx, wait, lease, func(context.Context) error { return nil }) }()
			if meanwhile != nil {
				log.await(t, leasehold.EventWaited)
				meanwhile(cancel)
			}
			err := receive(t, done)
			assert.Equal(t, err, log.all()[len(log.all())-1].Err)
			return &log
		}
		assert.Equal(t, "busy", call(0, time.Hour, nil).story())
		assert.Equal(t, "failed", call(0, 10, nil).story())
		assert.Equal(t, "waited failed", call(patience, time.Hour, func(cancel func()) { cancel() }).story())
		log := call(1500*time.Millisecond, time.Hour, nil)
		assert.Equal(t, "waited busy", log.story())
		assert.GreaterOrEqual(t, log.await(t, leasehold.EventBusy).Duration, 1500*time.Millisecond)
		assert.Equal(t, "waited acquired released", call(patience, time.Hour, func(func()) { rival.Unlock() }).story())
	})
}

func TestObserverBalancesAcquiredAndReleased(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		var log eventLog
		c, link := e.linked(leasehold.WithObserver(&log), leasehold.WithTimeout(time.Second))
		ctx, h := namedKinds[0].hold(t, c, "a", time.Hour)
		_, inner, err := c.Mutex("a").Lock(ctx)
		require.NoError(t, err)
		require.NoError(t, inner.Unlock())
		assert.Equal(t, "acquired acquired released", log.story())
		_, h = resumed(t, c, ticketFor(t, h))
		link.Silence(faultlink.Both)
		require.ErrorIs(t, h.Unlock(), leasehold.ErrUnavailable)
		assert.Equal(t, "acquired acquired released released acquired released", log.story())
		assert.ErrorIs(t, log.of(leasehold.EventReleased)[2].Err, leasehold.ErrUnavailable)
		assert.Empty(t, log.of(leasehold.EventRenewed), "a fixed lease is only checked")
	})
}

func TestObserverHearsOfALossThatUnlockFinds(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		var log eventLog
		c := e.client(leasehold.WithObserver(&log))
		_, h := namedKinds[0].hold(t, c, "a", time.Hour)
		require.NoError(t, e.rdb.Del(t.Context(), c.Mutex("a").Key()).Err())
		require.ErrorIs(t, h.Unlock(), leasehold.ErrLost)
		require.NoError(t, c.Close())
		assert.Len(t, log.of(leasehold.EventLost), 1)
	})
}

func TestObserverGetsTheCallersContextAndMayUseTheClient(t *testing.T) {
	t.Parallel()
	type key struct{}
	var (
		c   *leasehold.Client
		log eventLog
	)
	c = newEnv(t, onMiniredis).client(leasehold.WithLease(3*time.Second), leasehold.WithObserver(observeFunc(func(ctx context.Context, e leasehold.Event) {
		assert.Equal(t, "request", ctx.Value(key{}), e.Type)
		_, err := c.Inspect(context.WithoutCancel(ctx), e.Name)
		assert.NoError(t, err)
		log.add(e)
	})))
	_, h, err := c.Mutex("a").Lock(context.WithValue(t.Context(), key{}, "request"))
	require.NoError(t, err)
	log.await(t, leasehold.EventRenewed)
	_, err = c.Mutex("a").ForceUnlock(t.Context())
	require.NoError(t, err)
	log.await(t, leasehold.EventLost)
	require.ErrorIs(t, h.Unlock(), leasehold.ErrLost)
	assert.Equal(t, "acquired lost released", log.story())
}

func TestObserverThatBlocksDelaysNeitherRenewalNorLoss(t *testing.T) {
	onEach(t, oneServer, func(t *testing.T, e *env) {
		const lease = 2 * time.Second
		var log eventLog
		blocked, unblock := context.WithCancel(t.Context())
		defer unblock()
		held := make(chan context.Context, 1)
		c, link := e.linked(leasehold.WithLease(lease), leasehold.WithObserver(observeFunc(func(_ context.Context, e leasehold.Event) {
			if e.Type != leasehold.EventAcquired || e.Name == "stuck" {
				<-blocked.Done()
			}
			log.add(e)
		})))
		go func() {
			ctx, _, err := c.Mutex("stuck").Lock(t.Context())
			assert.NoError(t, err)
			held <- ctx
		}()
		broken, _ := namedKinds[0].hold(t, c, "broken", leasehold.AutoRenew)
		cutOff, _ := namedKinds[0].hold(t, c, "cut off", leasehold.AutoRenew)

		onCall := e.client()
		eventually(t, "the first lease is over", func() bool { return inspectedHolder(t, onCall, "broken").Age > lease+lease/4 })
		inspectedHolder(t, onCall, "stuck")
		_, err := onCall.Mutex("broken").ForceUnlock(t.Context())
		require.NoError(t, err)
		assert.ErrorIs(t, causeOf(t, broken), leasehold.ErrLost)
		require.NoError(t, cutOff.Err())
		link.Silence(faultlink.Both)
		assert.ErrorIs(t, causeOf(t, cutOff), leasehold.ErrLost)

		assert.Equal(t, "acquired acquired", log.story())
		unblock()
		assert.ErrorIs(t, causeOf(t, receive(t, held)), leasehold.ErrLost)
		eventually(t, "no loss was dropped", func() bool { return len(log.of(leasehold.EventLost)) == 3 })
	})
}
