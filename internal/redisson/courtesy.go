package redisson

import (
	"context"
	"hash/maphash"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/wire"
)

const (
	standBack    = 2 * time.Millisecond
	recess       = 20 * time.Millisecond
	recessPeriod = 250 * time.Millisecond
)

// courtesy gives Java its turns. A Go process that releases a lock and asks again
// would win every race, so it stands back briefly when others were waiting.
//
// A rival that is further from Redis needs longer, and needs all Go processes to
// stand back at once. So they take a recess in every other period of the wall
// clock. In the periods between, they race even against turns that outlast a period.
type courtesy struct {
	clock   clock.Clock
	listens func(channel string) bool
	// Names share entries, which at worst makes one of them stand back too.
	names [256]turn
}

type turn struct {
	rivals atomic.Bool  // Others were waiting at the latest release.
	until  atomic.Int64 // The instant at which standing back ends.
	period atomic.Int64 // The period of the latest recess.
	recess atomic.Int64 // The instant at which that ends.
}

var seed = maphash.MakeSeed()

func (y *courtesy) turn(key string) *turn {
	return &y.names[maphash.String(seed, key)%uint64(len(y.names))]
}

// releasing stands back until the release is answered, since our own waiters may
// be woken before that.
func (y *courtesy) releasing(key string) {
	if t := y.turn(key); t.rivals.Load() {
		t.until.Store(int64(y.clock.Now().Add(recess)))
	}
}

// released takes in how many connections were waiting for the lock.
func (y *courtesy) released(key, kind string, listeners int64) {
	if listeners > 0 && y.listens(channel(key, kind)) {
		listeners--
	}
	t, until := y.turn(key), clock.Instant(0)
	if listeners > 0 {
		until = y.clock.Now().Add(standBack)
	}
	t.rivals.Store(listeners > 0)
	t.until.Store(int64(until))
}

// yield stands back before an attempt, for one recess at most.
func (y *courtesy) yield(ctx context.Context, stop <-chan struct{}, key string, deadline clock.Instant) {
	t, now := y.turn(key), y.clock.Now()
	if t.rivals.Load() {
		// Rivals that were seen long ago count only while this Client waits too.
		contended := now < clock.Instant(t.until.Load()).Add(recess) ||
			y.listens(channel(key, wire.Mutex)) || y.listens(channel(key, wire.RWMutex))
		if p := time.Now().UnixNano() / int64(recessPeriod); contended && p%2 == 0 && t.period.Swap(p) != p {
			t.recess.Store(int64(now.Add(recess)))
		}
	}
	limit := min(now.Add(recess), deadline.Add(-standBack))
	for y.clock.Now() < min(clock.Instant(max(t.until.Load(), t.recess.Load())), limit) && fault.Stopped(ctx, stop) == nil {
		time.Sleep(standBack / 4)
	}
}
