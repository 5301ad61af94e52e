package plainkey

import (
	"cmp"
	"hash/maphash"
	"sync/atomic"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

const (
	// longestPause outlasts the pause between two tries of each of the other libraries.
	longestPause = 300 * time.Millisecond
	// firstPause stands in until the Client knows how long its holds last.
	firstPause = 100 * time.Millisecond
)

// turns gives the other libraries their share of a busy lock. They poll, and leave
// no sign of waiting, so they would never find a key that leasehold passes on at once.
// A caller that waits therefore leaves the plain key free for half as long as the last
// hold lasted, which is a third of the time.
type turns struct {
	latest atomic.Int64 // The pause after the latest release, of any key.
	// Keys share entries. A key whose entry has been taken over goes by latest.
	keys [1024]struct {
		hash         atomic.Uint64
		pause, until atomic.Int64
	}
}

var seed = maphash.MakeSeed()

// released takes in a hold that has lasted from since until now.
func (t *turns) released(key string, since, now clock.Instant) {
	pause := min(now.Sub(since)/2, longestPause) + 1
	if pause < time.Millisecond/2 { // The round trip to the next take leaves as much.
		pause = 1
	}
	hash := maphash.String(seed, key)
	entry := &t.keys[hash%uint64(len(t.keys))]
	entry.hash.Store(hash)
	entry.pause.Store(int64(pause))
	entry.until.Store(int64(now.Add(pause)))
	if t.latest.Load() != int64(pause) {
		t.latest.Store(int64(pause))
	}
}

// next returns when a key may be taken. A caller that has waited comes right after
// some holder, and one that has not may come right after this Client's own.
func (t *turns) next(key string, waited bool, now clock.Instant) clock.Instant {
	hash := maphash.String(seed, key)
	entry := &t.keys[hash%uint64(len(t.keys))]
	switch known := entry.hash.Load() == hash; {
	case waited && known:
		return now.Add(time.Duration(entry.pause.Load() - 1))
	case waited:
		return now.Add(cmp.Or(time.Duration(t.latest.Load()), firstPause) - 1)
	case known:
		return clock.Instant(entry.until.Load() - 1)
	}
	return 0
}
