package leasehold

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// A Kind is a kind of lock. A name is of one kind for as long as it is in use.
type Kind string

// The kinds. A [MultiMutex] holds each of its names as a mutex.
const (
	KindMutex     Kind = wire.Mutex
	KindRWMutex   Kind = wire.RWMutex
	KindSemaphore Kind = wire.Semaphore
	KindLatch     Kind = wire.Latch
)

const maxName = 4 << 10

// A target is one name and its key.
type target struct {
	name, key string
}

// A spec is what every exported lock type is made of: names, a kind, a size and
// options. It never changes, and has nothing to do with who holds the lock.
type spec struct {
	lockConfig
	client  *Client
	kind    Kind
	size    int64
	targets []target // They are sorted by name.
	err     error    // Why every call must fail, if it must.
	one     [1]target
}

// A lock is a spec and the weight that a caller asks for. Holders fit together
// while their weights add up to no more than the size.
type lock struct {
	*spec
	weight int64
}

func (s *spec) init(c *Client, kind Kind, size int64, opts []LockOption, names ...string) {
	s.client, s.kind, s.size, s.targets = c, kind, size, s.one[:0]
	for _, name := range names {
		s.targets = append(s.targets, target{name, c.layout.Key(name)})
		if name == "" {
			s.err = invalid("the name is empty; give the lock a name")
		} else if len(name) > maxName {
			s.err = invalid("the name has %d bytes; shorten it to %d, or hash it", len(name), maxName)
		}
	}
	for _, opt := range opts {
		if opt == nil {
			s.err = invalid("a LockOption is nil")
		} else if err := opt(&s.lockConfig); err != nil {
			s.err = err
		}
	}
	if s.err == nil {
		s.err = c.store.Refuses(wire.Take, string(kind), s.fenced)
	}
	if s.err == nil && s.fenced && kind == KindSemaphore {
		s.err = invalid("a %s has no exclusive owner to fence; remove Fenced", kind)
	}
}

// whole is the exclusive lock.
func (s *spec) whole() lock { return lock{s, s.size} }

// shared reports whether the lock is a reader's.
func (l lock) shared() bool { return l.kind == KindRWMutex && l.weight < l.size }

// check says why a call with that lease cannot succeed.
func (l lock) check(lease time.Duration) error {
	switch {
	case l.err != nil:
		return l.err
	case l.weight < 1 || l.weight > l.size:
		return invalid("%d permits asked of a semaphore of %d; ask for 1 to %[2]d", l.weight, l.size)
	case lease == Forever:
		return invalid("the lease is Forever, which is a wait; the wait comes first and the lease second, as in TryLock(ctx, Forever, AutoRenew)")
	}
	_, err := checkOptional("the lease", lease)
	return err
}

// resolve returns the length of a lease that has been checked.
func (c *Client) resolve(lease time.Duration) time.Duration {
	if lease == AutoRenew {
		return c.lease
	}
	return min(lease, clock.Longest)
}

// name is the lock's name, or a MultiMutex's first few.
func (s *spec) name() string {
	if len(s.targets) == 1 {
		return s.targets[0].name
	}
	var names []string
	for i, t := range s.targets {
		if i == 8 {
			names = append(names, "and "+strconv.Itoa(len(s.targets)-i)+" more")
			break
		}
		names = append(names, t.name)
	}
	return strings.Join(names, ", ")
}

// wrap names the lock in err.
func (s *spec) wrap(err error) error {
	if _, named := err.(*LockError); named || err == nil { //nolint:errorlint // A cause may name another lock.
		return err
	}
	return &LockError{s.kind, s.name(), err}
}

func (s *spec) shape() wire.Shape { return wire.Shape{Kind: string(s.kind), Size: s.size} }

// op returns an Op on one of the lock's keys.
func (l lock) op(verb *wire.Verb, key, id string) *store.Op {
	return l.client.session.NewOp(wire.Terms{Verb: verb, Shape: l.shape(), Weight: l.weight}, key, id)
}

// ask runs one verb on the lock, on behalf of no hold.
func (s *spec) ask(ctx context.Context, verb *wire.Verb, id string) store.Reply {
	if s.err != nil {
		return store.Failed(s.wrap(s.err))
	}
	return s.run(ctx, s.whole().op(verb, s.targets[0].key, id))
}

// run returns the reply to one Op, with the lock's name in its error.
func (s *spec) run(ctx context.Context, op *store.Op) store.Reply {
	c, stop := s.client, s.client.stopFor(ctx)
	if err := fault.Stopped(ctx, stop); err != nil {
		return store.Failed(s.wrap(err))
	}
	c.store.Do(ctx, c.closed, c.now().Add(c.timeout), store.Append(nil, op))
	reply := op.Outcome()
	reply.Err = s.wrap(reply.Err)
	return reply
}
