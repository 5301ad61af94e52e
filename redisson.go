package leasehold

import (
	"hash/maphash"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

// redissonChannel is where Redisson announces that a lock is free.
func redissonChannel(key string, kind Kind) string {
	stem := "redisson_lock__channel:"
	if kind == KindRWMutex {
		stem = "redisson_rwlock:"
	}
	if strings.Contains(key, "{") {
		return stem + key
	}
	return stem + "{" + key + "}"
}

// redissonBase is the stem of our own keys beside a lock of Redisson's, in the
// lock's cluster slot. It is empty for any other Client.
func (c *Client) redissonBase(key string) string {
	if !c.redisson {
		return ""
	}
	_, rest, _ := strings.Cut(key, "{")
	switch {
	case strings.Index(rest, "}") > 0: // the key has a hash tag
		return key + ":leasehold"
	case !strings.Contains(key, "}"):
		return "{" + key + "}:leasehold"
	}
	// No tag can spell this key, so find one that hashes alike.
	want := slot(key)
	for n := 0; ; n++ {
		if tag := strconv.Itoa(n); slot(tag) == want {
			return "{" + tag + "}" + key + ":leasehold"
		}
	}
}

// slot is the cluster slot of a key that has no hash tag: CRC-16/XMODEM, 14 bits.
func slot(key string) uint16 {
	var crc uint16
	for i := range len(key) {
		crc ^= uint16(key[i]) << 8
		for range 8 {
			crc = crc<<1 ^ (crc>>15)*0x1021
		}
	}
	return crc % 16384
}

// courtesy gives Java its turns. A Go process that releases a lock and asks
// again would win every race, so it stands back briefly when others were waiting.
// A rival that is further from Redis needs longer, and needs all Go processes to
// stand back at once: they take a recess in every other period of the wall clock.
// In the periods between, they race even against turns that outlast a period.
// Names share entries, which at worst makes one of them stand back too.
type courtesy struct {
	names [256]struct {
		rivals atomic.Bool  // others were waiting at the latest release
		until  atomic.Int64 // an instant
		period atomic.Int64 // of the latest recess
		recess atomic.Int64 // the instant at which it ends
	}
}

const (
	standBack    = 2 * time.Millisecond
	recess       = 20 * time.Millisecond
	recessPeriod = 250 * time.Millisecond
)

var courtesySeed = maphash.MakeSeed()

func (y *courtesy) index(key string) uint64 {
	return maphash.String(courtesySeed, key) % uint64(len(y.names))
}

// releasing covers the time until the reply, which our own waiters' wake-up may beat.
func (y *courtesy) releasing(c *Client, calls []*call) {
	if !c.redisson {
		return
	}
	for _, k := range calls {
		if n := &y.names[y.index(k.key)]; k.verb == verbRelease && n.rivals.Load() {
			n.until.Store(int64(c.now().add(recess)))
		}
	}
}

func (y *courtesy) released(c *Client, g *grant, listeners int64) {
	if !c.redisson {
		return
	}
	key := g.target.key
	if listeners > 0 && c.hub.listens(redissonChannel(key, g.root.claim.kind)) {
		listeners--
	}
	n, until := &y.names[y.index(key)], instant(0)
	if listeners > 0 {
		until = c.now().add(standBack)
	}
	n.rivals.Store(listeners > 0)
	n.until.Store(int64(until))
}

// yield stands back before an attempt, for one recess at most.
func (y *courtesy) yield(c *Client, key string, deadline instant) {
	n, now := &y.names[y.index(key)], c.now()
	if n.rivals.Load() {
		// Rivals that were seen long ago count only while this Client waits too.
		contended := now < instant(n.until.Load()).add(recess) ||
			c.hub.listens(redissonChannel(key, KindMutex)) || c.hub.listens(redissonChannel(key, KindRWMutex))
		if p := time.Now().UnixNano() / int64(recessPeriod); contended && p%2 == 0 && n.period.Swap(p) != p {
			n.recess.Store(int64(now.add(recess)))
		}
	}
	limit := min(now.add(recess), deadline.add(-standBack))
	for c.now() < min(instant(max(n.until.Load(), n.recess.Load())), limit) {
		time.Sleep(standBack / 4)
	}
}
