package wire

import (
	"regexp"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
)

// A Layout says where a lock lives in Redis, and so whom it is shared with.
type Layout interface {
	// Key returns the key of a lock's hash.
	Key(name string) string
	// Stem returns what the keys of all the names that start with prefix start with.
	Stem(prefix string) string
	// Name returns the name that a key may be of. It is so if Key agrees.
	Name(key string) string
	// Channel returns where the release of a lock that has no queue is announced.
	Channel(key, kind string) string
	// ReaderCut returns the length to which others may cut a reader's lease at any time.
	ReaderCut() time.Duration
}

// Native is the library's own Layout, under a prefix.
//
// A name sits in braces so that all its keys share a cluster slot. Its own
// braces are escaped, which also keeps one name's suffixes out of another's keys.
type Native struct{ Prefix string }

var (
	escapeName   = strings.NewReplacer("%", "%25", "{", "%7B", "}", "%7D")
	unescapeName = strings.NewReplacer("%25", "%", "%7B", "{", "%7D", "}")
)

// Key implements Layout.
func (n Native) Key(name string) string { return n.Prefix + "{" + escapeName.Replace(name) + "}" }

// Stem implements Layout.
func (n Native) Stem(prefix string) string { return n.Prefix + "{" + escapeName.Replace(prefix) }

// Name implements Layout.
func (n Native) Name(key string) string {
	return unescapeName.Replace(strings.TrimSuffix(strings.TrimPrefix(key, n.Stem("")), "}"))
}

// Channel implements Layout.
func (Native) Channel(key, _ string) string { return key }

// ReaderCut implements Layout. Nobody cuts a lease here.
func (Native) ReaderCut() time.Duration { return clock.Longest }

// Inbox returns the channel on which a client's waiters get their notices.
func Inbox(prefix, client string) string { return prefix + "inbox:" + client }

// ShardInbox returns the sharded channel that stands in for an inbox on a cluster, for
// the lock at key.
func ShardInbox(key, inbox string) string { return key + ":" + inbox }

// LatchKey returns the key of the latch that has the name of the lock at key.
func LatchKey(key string) string { return key + ":latch" }

var ownerPattern = regexp.MustCompile(`^[0-9a-fA-F-]{36}:-?[0-9]+(:[a-z]+)*$`)

// IsOwner reports whether id has the form of an owner, ours or Redisson's.
func IsOwner(id string) bool { return ownerPattern.MatchString(id) }
