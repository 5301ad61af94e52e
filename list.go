package leasehold

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/sender"
)

const scanPage = 500

var escapeGlob = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

// List yields every held lock whose name starts with prefix, in no order. An
// error is yielded last.
//
// It uses SCAN, on every primary of a cluster, and keeps a few pages in memory: a
// lock that is held throughout is yielded, but may be yielded twice if Redis
// resizes its table meanwhile. On a quorum it also remembers the names yielded.
func (c *Client) List(ctx context.Context, prefix string) iter.Seq2[LockInfo, error] {
	return func(yield func(LockInfo, error) bool) {
		l := lister{client: c, pattern: escapeGlob.Replace(c.keyStem(prefix)) + "*", yield: yield}
		if len(c.rdbs) > 1 {
			l.seen = map[string]bool{}
		}
		// A lock that a majority holds is on any majority, so a minority may fail.
		spare := len(c.rdbs) - c.majority()
		for _, rdb := range c.rdbs {
			err := l.deployment(ctx, rdb)
			if errors.Is(err, ErrUnavailable) && spare > 0 {
				spare--
			} else if err != nil {
				if !errors.Is(err, errStopped) {
					yield(LockInfo{}, fmt.Errorf("leasehold: list %.256q: %w", prefix, err))
				}
				return
			}
		}
	}
}

var errStopped = errors.New("the loop has ended")

type lister struct {
	client  *Client
	pattern string
	seen    map[string]bool
	later   []string // keys to look at again, when their records are written
	yield   func(LockInfo, error) bool
}

func (l *lister) deployment(ctx context.Context, rdb redis.UniversalClient) error {
	cluster, ok := rdb.(sender.Cluster)
	if !ok {
		return l.server(ctx, rdb)
	}
	var (
		mu        sync.Mutex
		primaries []*redis.Client
	)
	err := l.client.bounded(ctx, func(ctx context.Context) error {
		return cluster.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
			mu.Lock()
			defer mu.Unlock()
			primaries = append(primaries, node)
			return nil
		})
	})
	for i := 0; err == nil && i < len(primaries); i++ {
		err = l.server(ctx, primaries[i])
	}
	return err
}

func (l *lister) server(ctx context.Context, rdb redis.Cmdable) error {
	for cursor := uint64(0); ; {
		var keys []string
		err := l.client.bounded(ctx, func(ctx context.Context) (err error) {
			keys, cursor, err = rdb.ScanType(ctx, cursor, l.pattern, scanPage, "hash").Result()
			return err
		})
		if err == nil {
			err = l.page(ctx, keys, false)
		}
		if err == nil && len(l.later) > 0 && (cursor == 0 || len(l.later) >= 10*scanPage) {
			l.client.awaitRecords(ctx)
			err, l.later = l.page(ctx, l.later, true), nil
		}
		if err != nil || cursor == 0 {
			return err
		}
	}
}

func (l *lister) page(ctx context.Context, keys []string, last bool) error {
	c := l.client
	var targets []target
	anyKind := claim{&lock{client: c, kind: KindMutex, size: 1}, 1}
	for _, key := range keys {
		if name, ok := c.nameOf(key); ok && !l.seen[name] {
			targets = append(targets, target{name, key})
		}
	}
	inspect := func(i int) *call { return newCall(verbInspect, anyKind, targets[i].key, "") }
	for i, r := range c.inquire(ctx, len(targets), inspect) {
		info := describe(targets[i], r)
		switch {
		case errors.Is(r.err, errNotALock) || r.code == codeGone:
			continue
		case r.err != nil:
			return r.err
		case !last && c.incomplete(info):
			l.later = append(l.later, info.Key)
			continue
		case l.seen != nil:
			l.seen[targets[i].name] = true
		}
		if !l.yield(info, nil) {
			return errStopped
		}
	}
	return nil
}

// bounded runs a command of go-redis, which cannot be interrupted, and returns
// on time all the same. After an error, f may still be running.
func (c *Client) bounded(ctx context.Context, f func(context.Context) error) error {
	if err := c.usable(ctx); err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- f(limited) }()
	err := sender.ErrTimeout
	select {
	case err = <-done:
	case <-limited.Done():
	case <-c.closed:
	}
	if err == nil {
		return nil
	}
	if stopped := c.usable(ctx); stopped != nil {
		return stopped
	}
	return unavailable(err)
}
