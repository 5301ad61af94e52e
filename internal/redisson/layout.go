// Package redisson shares locks with Java's Redisson: its key names, its channels,
// and the turns that Java is given.
package redisson

import (
	"strconv"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/wire"
)

// Layout is Redisson's wire.Layout. The prefix is part of the name as Java sees it.
type Layout struct {
	Prefix string
	// Lease is taken to be that of Java's watchdog.
	Lease time.Duration
}

// Key implements wire.Layout.
func (l Layout) Key(name string) string { return l.Prefix + name }

// Stem implements wire.Layout.
func (l Layout) Stem(prefix string) string { return l.Prefix + prefix }

// Name implements wire.Layout.
func (l Layout) Name(key string) string { return strings.TrimPrefix(key, l.Prefix) }

// Channel implements wire.Layout.
func (Layout) Channel(key, kind string) string { return channel(key, kind) }

// ReaderCut implements wire.Layout. A Java reader's renewal resets every reader's
// expiry to its own lease.
func (l Layout) ReaderCut() time.Duration { return l.Lease }

func channel(key, kind string) string { return channelPattern(key, kind).Of(key) }

func channelPattern(key, kind string) wire.Pattern {
	braced, bare := wire.Pattern("redisson_lock__channel:{*}"), wire.Pattern("redisson_lock__channel:*")
	if kind == wire.RWMutex {
		braced, bare = "redisson_rwlock:{*}", "redisson_rwlock:*"
	}
	if strings.Contains(key, "{") {
		return bare
	}
	return braced
}

// base gives the stem of our own keys beside a lock of Redisson's, in the lock's cluster slot.
func base(key string) wire.Pattern {
	_, rest, _ := strings.Cut(key, "{")
	switch {
	case strings.Index(rest, "}") > 0: // The key has a hash tag.
		return "*:leasehold"
	case !strings.Contains(key, "}"):
		return "{*}:leasehold"
	}
	// No tag can spell this key, so find one that hashes alike.
	want := slot(key)
	for n := 0; ; n++ {
		if tag := strconv.Itoa(n); slot(tag) == want {
			return wire.Pattern("{" + tag + "}*:leasehold")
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
