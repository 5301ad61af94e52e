package leasehold

import (
	"strconv"
	"strings"
	"time"
)

// A Kind is a kind of lock. A name is of one kind for as long as it is in use.
type Kind string

// The kinds. A [MultiMutex] holds each of its names as a mutex.
const (
	KindMutex     Kind = "mutex"
	KindRWMutex   Kind = "rwmutex"
	KindSemaphore Kind = "semaphore"
	KindLatch     Kind = "latch"
)

const (
	maxName = 4 << 10
	// rwSize is the weight of a writer. A reader weighs 1.
	rwSize = 1_000_000_000
)

// A name sits in braces so that all its keys share a cluster slot. Its own
// braces are escaped, which also keeps one name's suffixes out of another's keys.
var (
	escapeName   = strings.NewReplacer("%", "%25", "{", "%7B", "}", "%7D")
	unescapeName = strings.NewReplacer("%25", "%", "%7B", "{", "%7D", "}")
)

// A target is one name and its key.
type target struct {
	name, key string
}

// A lock is what every exported lock type is made of: names, a size and
// options. It never changes, and has nothing to do with who holds it.
type lock struct {
	lockConfig
	client  *Client
	kind    Kind
	size    int64
	targets []target // sorted by name
	err     error    // why every call must fail
	one     [1]target
}

// A claim asks for some of a lock's size.
type claim struct {
	*lock
	weight int64
}

func (l *lock) init(c *Client, kind Kind, size int64, opts []LockOption, names ...string) {
	l.client, l.kind, l.size, l.targets = c, kind, size, l.one[:0]
	for _, name := range names {
		l.targets = append(l.targets, target{name, c.key(name)})
		if name == "" {
			l.err = invalid("the name is empty; give the lock a name")
		} else if len(name) > maxName {
			l.err = invalid("the name has %d bytes; shorten it to %d, or hash it", len(name), maxName)
		}
	}
	for _, opt := range opts {
		if opt == nil {
			l.err = invalid("a LockOption is nil")
		} else if err := opt(&l.lockConfig); err != nil {
			l.err = err
		}
	}
	if l.err == nil {
		l.err = l.unsupported()
	}
}

// unsupported refuses what cannot be made safe on this Client.
func (l *lock) unsupported() error {
	quorum, redisson := len(l.client.servers) > 1, l.client.redisson
	switch {
	case quorum && l.kind != KindMutex:
		return invalid("a quorum has only mutexes, since its servers need not agree on who shares a %s; use New", l.kind)
	case quorum && l.fenced:
		return invalid("a quorum has no single counter for Fenced; use New")
	case redisson && (l.kind == KindSemaphore || l.kind == KindLatch):
		return invalid("a %s is not shared with Redisson's; use a second Client without WithRedisson, from Go only", l.kind)
	case redisson && l.fenced:
		return invalid("fencing tokens are not shared with Redisson; use a second Client without WithRedisson, from Go only")
	case l.fenced && (l.kind == KindSemaphore || l.kind == KindLatch):
		return invalid("a %s has no exclusive owner to fence; remove Fenced", l.kind)
	}
	return nil
}

// whole is the exclusive claim.
func (l *lock) whole() claim { return claim{l, l.size} }

// shared reports whether the claim is a reader's.
func (cl claim) shared() bool { return cl.kind == KindRWMutex && cl.weight < cl.size }

// check validates a call, and returns its lease with AutoRenew resolved.
func (cl claim) check(lease time.Duration) (time.Duration, error) {
	switch {
	case cl.err != nil:
		return 0, cl.err
	case cl.weight < 1 || cl.weight > cl.size:
		return 0, invalid("%d permits asked of a semaphore of %d; ask for 1 to %[2]d", cl.weight, cl.size)
	case lease == AutoRenew:
		return cl.client.lease, nil
	}
	return checkDuration("the lease", lease)
}

// name is the lock's name, or a MultiMutex's first few.
func (l *lock) name() string {
	if len(l.targets) == 1 {
		return l.targets[0].name
	}
	var names []string
	for i, t := range l.targets {
		if i == 8 {
			names = append(names, "and "+strconv.Itoa(len(l.targets)-i)+" more")
			break
		}
		names = append(names, t.name)
	}
	return strings.Join(names, ", ")
}

// wrap names the lock in err.
func (l *lock) wrap(err error) error {
	if _, named := err.(*lockError); named || err == nil { //nolint:errorlint // a cause may name another lock
		return err
	}
	return &lockError{l.kind, l.name(), err}
}

func (c *Client) key(name string) string {
	if c.redisson {
		return c.prefix + name
	}
	return c.prefix + "{" + escapeName.Replace(name) + "}"
}

// keyStem is what the keys of all names that start with prefix start with.
func (c *Client) keyStem(prefix string) string {
	if c.redisson {
		return c.key(prefix)
	}
	return strings.TrimSuffix(c.key(prefix), "}")
}

// nameOf is the inverse of key. It reports false for any other key.
func (c *Client) nameOf(key string) (string, bool) {
	name := strings.TrimPrefix(key, c.keyStem(""))
	if !c.redisson {
		name = unescapeName.Replace(strings.TrimSuffix(name, "}"))
	}
	return name, name != "" && len(name) <= maxName && c.key(name) == key
}
