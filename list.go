package leasehold

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/leasehold/leasehold/internal/store"
	"github.com/leasehold/leasehold/internal/wire"
)

// List yields every held lock whose name starts with prefix, in no order. An
// error is yielded last.
//
// It uses SCAN, on every primary of a cluster, and keeps a few pages in memory: a
// lock that is held throughout is yielded, but may be yielded twice if Redis
// resizes its table meanwhile. On a quorum it also remembers the names yielded.
func (c *Client) List(ctx context.Context, prefix string) iter.Seq2[LockInfo, error] {
	return func(yield func(LockInfo, error) bool) {
		l := lister{client: c, yield: yield}
		if err := l.list(ctx, prefix); err != nil && !errors.Is(err, errStopped) {
			yield(LockInfo{}, fmt.Errorf("leasehold: list %.256q: %w", prefix, err))
		}
	}
}

var errStopped = errors.New("the loop has ended")

type lister struct {
	client *Client
	yield  func(LockInfo, error) bool
}

func (l *lister) list(ctx context.Context, prefix string) error {
	c := l.client
	var later []target // They are looked at again when their records have been written.
	for keys, err := range c.store.Scan(ctx, c.stopFor(ctx), c.layout.Stem(prefix)) {
		if err == nil {
			err = l.page(ctx, c.targetsOf(keys), &later)
		}
		if err == nil && len(later) >= 10*store.ScanPage {
			err, later = l.again(ctx, later), nil
		}
		if err != nil {
			return err
		}
	}
	return l.again(ctx, later)
}

// targetsOf passes over the keys that no name has.
func (c *Client) targetsOf(keys []string) (targets []target) {
	for _, key := range keys {
		if name := c.layout.Name(key); name != "" && len(name) <= maxName && c.layout.Key(name) == key {
			targets = append(targets, target{name, key})
		}
	}
	return targets
}

func (l *lister) again(ctx context.Context, targets []target) error {
	if len(targets) > 0 {
		awaitRecords(ctx)
	}
	return l.page(ctx, targets, nil)
}

// page yields the targets that are held. If later is given, it gets those whose
// records are still to be written instead.
func (l *lister) page(ctx context.Context, targets []target, later *[]target) error {
	c := l.client
	if err := c.usable(ctx); err != nil || len(targets) == 0 {
		return err
	}
	anyKind := lock{&spec{client: c, kind: KindMutex, size: 1}, 1}
	ops := make([]*store.Op, len(targets))
	for i, t := range targets {
		ops[i] = anyKind.op(wire.Inspect, t.key, "")
	}
	c.store.Do(ctx, c.closed, c.now().Add(c.timeout), ops)
	for i, op := range ops {
		switch reply := op.Outcome(); {
		case errors.Is(reply.Err, wire.ErrNotALock) || reply.Code == wire.Gone:
		case reply.Err != nil:
			return reply.Err
		case later != nil && reply.Bare:
			*later = append(*later, targets[i])
		case !l.yield(describe(targets[i], reply.Lock), nil):
			return errStopped
		}
	}
	return nil
}
