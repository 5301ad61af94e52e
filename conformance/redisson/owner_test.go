package redisson

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// A kind is a way to hold a name, as Peer.java spells it.
type kind string

const (
	mutex kind = "mutex"
	multi kind = "multi"
	read  kind = "read"
	write kind = "write"
)

func (k kind) String() string { return string(k) }

// An owner is one would-be holder of a lock, in either language. Its methods
// fail the test on any error but that the lock is busy.
type owner interface {
	// start begins to take or re-enter the lock. Its result waits for the outcome.
	start(wait, lease time.Duration) func() bool
	// unlock fails the test unless the owner has held the lock all along.
	unlock()
	depth() int
	isLocked() bool
	forceUnlock() bool
}

func try(o owner, lease time.Duration) bool { return o.start(0, lease)() }

// A side is a language.
type side string

const (
	java   side = "java"
	golang side = "go"
)

func (d side) String() string { return string(d) }

func (d side) other() side {
	if d == java {
		return golang
	}
	return java
}

func (s *stage) owner(d side, k kind, names ...string) owner {
	if d == java {
		return s.jvm.owner(s.t, k, names...)
	}
	return s.goOwner(k, names...)
}

// holder returns an owner that holds the lock.
func (s *stage) holder(d side, k kind, lease time.Duration, names ...string) owner {
	s.t.Helper()
	o := s.owner(d, k, names...)
	require.True(s.t, try(o, lease), "%s could not take the %s lock", d, k)
	return o
}

// A clash is a holder on one side, and what it keeps out on the other.
type clash struct {
	side         side
	held, wanted kind
}

func (c clash) String() string {
	return fmt.Sprintf("%s_%s_against_%s_%s", c.side, c.held, c.side.other(), c.wanted)
}

var clashes = []clash{
	{java, mutex, mutex}, {java, write, write}, {java, write, read}, {java, read, write},
	{golang, mutex, mutex}, {golang, write, write}, {golang, write, read}, {golang, read, write},
}

// A goOwner is one call chain's view of one lock.
type goOwner struct {
	t      *testing.T
	take   takeFunc
	ctx    context.Context // of its latest hold
	holds  []*leasehold.Hold
	outers []context.Context
	lock   interface {
		HoldCount(context.Context) int
		IsLocked(context.Context) (bool, error)
		ForceUnlock(context.Context) (bool, error)
	}
}

type takeFunc func(ctx context.Context, wait, lease time.Duration) (context.Context, *leasehold.Hold, error)

func taker(c *leasehold.Client, k kind, names ...string) takeFunc {
	switch k {
	case multi:
		return c.MultiMutex(names).TryLock
	case read:
		return c.RWMutex(names[0]).TryRLock
	case write:
		return c.RWMutex(names[0]).TryLock
	default:
		return c.Mutex(names[0]).TryLock
	}
}

func (s *stage) goOwner(k kind, names ...string) *goOwner {
	o := &goOwner{t: s.t, take: taker(s.client, k, names...), ctx: s.t.Context(), lock: s.client.Mutex(names[0])}
	if k == read || k == write {
		o.lock = s.client.RWMutex(names[0])
	}
	return o
}

func (o *goOwner) start(wait, lease time.Duration) func() bool {
	var (
		ctx  context.Context
		hold *leasehold.Hold
		done = make(chan error, 1)
	)
	go func() {
		var err error
		ctx, hold, err = o.take(o.ctx, wait, lease)
		done <- err
	}()
	return func() bool {
		o.t.Helper()
		err := <-done
		if errors.Is(err, leasehold.ErrBusy) {
			return false
		}
		require.NoError(o.t, err)
		o.holds, o.outers, o.ctx = append(o.holds, hold), append(o.outers, o.ctx), ctx
		return true
	}
}

func (o *goOwner) unlock() {
	o.t.Helper()
	last := len(o.holds) - 1
	require.NoError(o.t, o.holds[last].Unlock())
	o.ctx, o.holds, o.outers = o.outers[last], o.holds[:last], o.outers[:last]
}

func (o *goOwner) depth() int { return o.lock.HoldCount(o.ctx) }

func (o *goOwner) isLocked() bool {
	o.t.Helper()
	locked, err := o.lock.IsLocked(o.t.Context())
	require.NoError(o.t, err)
	return locked
}

func (o *goOwner) forceUnlock() bool {
	o.t.Helper()
	freed, err := o.lock.ForceUnlock(o.t.Context())
	require.NoError(o.t, err)
	return freed
}
