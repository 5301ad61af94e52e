package wire

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// The kinds of lock.
const (
	Mutex     = "mutex"
	RWMutex   = "rwmutex"
	Semaphore = "semaphore"
	Latch     = "latch"
)

const (
	// Writer is the size of a read-write lock, and the weight of its writer. A
	// reader weighs 1.
	Writer = 1_000_000_000
	// Place is how long a waiter's place, and its reservation, outlast its last check-in.
	Place = 3 * time.Second
	// Tombstone is how long a late copy of a request is recognised and refused.
	Tombstone = time.Minute
	// Grace is how long a new primary grants nothing.
	Grace = 5 * time.Second
)

// Constants returns the Lua that defines what both sides must agree on. The
// script starts with it.
func Constants() string {
	return fmt.Sprintf("local OK, GONE, BUSY, BARE, ELSEWHERE = %d, %d, %d, %d, %d ", OK, Gone, Busy, bare, Elsewhere) +
		fmt.Sprintf("local MUTEX, RWMUTEX, PLAIN, WRITER = '%s', '%s', '%s', %d ", Shape{Mutex, 1}, Shape{RWMutex, Writer}, PlainKey, Writer) +
		fmt.Sprintf("local PLACE, TOMBSTONE, GRACE = %d, %d, %d ", Place.Milliseconds(), Tombstone.Milliseconds(), Grace.Milliseconds()) +
		fmt.Sprintf("local HEADER, PLACE_MS = %d, '%d'\n", HeaderSize, Place.Milliseconds()) // Redis is slow to format a number.
}

// A Shape is a kind and a size.
type Shape struct {
	Kind string
	Size int64
}

// PlainKey is the Shape of the string key that other libraries lock.
var PlainKey = Shape{"plain", 1}

func (s Shape) String() string { return s.Kind + ":" + strconv.FormatInt(s.Size, 10) }

func parseShape(text string) Shape {
	kind, digits, _ := strings.Cut(text, ":")
	return Shape{kind, number(digits)}
}

// number reads a number that the script wrote, or returns 0 for none.
func number(text string) int64 {
	n, _ := strconv.ParseInt(text, 10, 64)
	return n
}

// Flags modify a verb. Each travels as the letter at its place in flagLetters.
type Flags uint16

const flagLetters = "1qftabed"

// The flags.
const (
	First      Flags = 1 << iota // The owner's first request, which alone may create it.
	Queue                        // Take a place if the lock is busy.
	Fenced                       // Give the owner a token.
	Bury                         // Leave a tombstone, to refuse a first request that is still on its way.
	Announce                     // Wake the waiters of a lock that has no queue.
	NoRecord                     // The owner has no record to delete, or is to get none yet.
	Exact                        // Set the time left even if that lowers it.
	Downgraded                   // If the owner is still the writer, first make it a reader.
)

// Has reports whether the flag is set.
func (f Flags) Has(flag Flags) bool { return f&flag != 0 }

// Terms are what an operation says besides its key and its owner. Many
// operations of a batch have the same terms, and both sides work on those once.
type Terms struct {
	Verb *Verb
	Shape
	Weight     int64
	TTL        time.Duration
	Flags      Flags
	Seq, Depth int32
	Label      string
	// Other is the verb's own argument. For a resume it is "<owner>=<token>", and for a
	// check-in the arrival from which it vouches for its client's places.
	Other string
	// Base and Channel are set for a lock in Redisson's layout. Base is the stem of
	// our own keys beside it, and Channel is where its release is announced.
	Base, Channel Pattern
}

// A Pattern is a name with a star in place of a lock's key, so that the terms of
// different locks can be the same. The empty Pattern gives the key itself.
type Pattern string

// Of returns the name for that key.
func (p Pattern) Of(key string) string {
	before, after, _ := strings.Cut(string(p), "*")
	return before + key + after
}

// Promises reports whether the caller will rely on the operation's success.
func (t *Terms) Promises() bool {
	return t.Verb.Promise != Nothing && (t.Verb.Promise != WithTTL || t.TTL > 0)
}

// OneKey reports whether the operation needs no other key than its own.
func (t *Terms) OneKey() bool { return t.Verb.OneKey || t.Shape == PlainKey }

// Keys returns the keys that an operation depends on, which must all be on one node
// for it to run. It returns none if they cannot be listed.
func (t *Terms) Keys(key, owner string) []string {
	base := t.Base.Of(key)
	switch {
	case t.OneKey():
		return []string{key}
	case t.Base != "" && t.Kind == RWMutex:
		return nil // Each of Redisson's readers has keys of its own.
	}
	keys := []string{key, base + ":queue", base + ":shares", base + ":" + owner}
	if previous, _, resumes := strings.Cut(t.Other, "="); resumes {
		keys = append(keys, base+":"+previous)
	} else if client, _, _ := strings.Cut(owner, ":"); t.Verb == Take {
		keys = append(keys, base+":"+client+":line")
	}
	if t.Flags.Has(Fenced) {
		keys = append(keys, base+":token")
	}
	return keys
}

// Text returns the terms as parse reads them in lua/dispatch.lua.
func (t *Terms) Text() string {
	b := append(make([]byte, 0, 96), t.Verb.Name...)
	number := func(separator byte, n int64) { b = strconv.AppendInt(append(b, separator), n, 10) }
	number(' ', int64((t.TTL+time.Millisecond-1)/time.Millisecond))
	number(' ', t.Weight)
	b = append(append(b, ' '), t.Kind...)
	number(':', t.Size)
	b = append(b, " -"...)
	for i := range flagLetters {
		if t.Flags.Has(1 << i) {
			b = append(b, flagLetters[i])
		}
	}
	if t.Seq == 0 && t.Other == "" && t.Base == "" && t.Label == "" {
		return string(b)
	}
	number(' ', int64(t.Seq))
	number(' ', int64(t.Depth))
	b = append(append(b, ' '), t.Other...)
	return string(b) + " " + string(t.Base) + " " + string(t.Channel) + " " + t.Label
}
