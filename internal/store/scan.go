package store

import (
	"context"
	"iter"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/goredis"
	"github.com/leasehold/leasehold/internal/sender"
)

// ScanPage is about how many keys one SCAN looks at.
const ScanPage = 500

var escapeGlob = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

// Scan implements Store. On a cluster it scans every primary.
func (s *Server) Scan(ctx context.Context, stop <-chan struct{}, stem string) iter.Seq2[[]string, error] {
	type page struct {
		keys   []string
		cursor uint64
	}
	pattern := escapeGlob.Replace(stem) + "*"
	return func(yield func([]string, error) bool) {
		primaries, err := bounded(ctx, stop, s.session, s.primaries)
		for cursor := uint64(0); err == nil && len(primaries) > 0; {
			var p page
			p, err = bounded(ctx, stop, s.session, func(ctx context.Context) (p page, err error) {
				p.keys, p.cursor, err = primaries[0].ScanType(ctx, cursor, pattern, ScanPage, "hash").Result()
				return p, err
			})
			if err != nil {
				break
			}
			if !yield(p.keys, nil) {
				return
			}
			if cursor = p.cursor; cursor == 0 {
				primaries = primaries[1:]
			}
		}
		if err != nil {
			yield(nil, err)
		}
	}
}

func (s *Server) primaries(ctx context.Context) (all []redis.Cmdable, err error) {
	cluster, ok := goredis.As[sender.Cluster](s.rdb)
	if !ok {
		return []redis.Cmdable{s.rdb}, nil
	}
	var mu sync.Mutex
	err = cluster.ForEachMaster(ctx, func(_ context.Context, node *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		all = append(all, node)
		return nil
	})
	return all, err
}

// bounded runs a command of go-redis, which cannot be interrupted, and returns
// on time all the same. After an error, f may still be running.
func bounded[T any](ctx context.Context, stop <-chan struct{}, s *Session, f func(context.Context) (T, error)) (zero T, err error) {
	if err := fault.Stopped(ctx, stop); err != nil {
		return zero, err
	}
	limited, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	var value T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = f(limited)
		done <- err
	}()
	err = sender.ErrTimeout
	select {
	case err = <-done:
	case <-limited.Done():
	case <-stop:
	}
	if err == nil {
		return value, nil
	}
	if stopped := fault.Stopped(ctx, stop); stopped != nil {
		return zero, stopped
	}
	return zero, fault.Unavailable(err)
}
