package main

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/bsm/redislock"
	"github.com/go-redsync/redsync/v4"
	redsyncredis "github.com/go-redsync/redsync/v4/redis"
	"github.com/go-redsync/redsync/v4/redis/goredis/v9"
	"github.com/redis/rueidis"
	"github.com/redis/rueidis/rueidislock"
)

const (
	peerLease = 30 * time.Second
	fastRetry = 2 * time.Millisecond
	// redislock does not retry unless told how; this is the interval of its own example.
	redislockRetry = 100 * time.Millisecond
)

var (
	redsyncDefault     = library{"redsync", openRedsync()}
	redsyncFast        = library{"redsync, 2 ms retry", openRedsync(redsync.WithRetryDelay(fastRetry))}
	redislockDefault   = library{"redislock", openRedislock(redislockRetry, false)}
	redislockFast      = library{"redislock, 2 ms retry", openRedislock(fastRetry, false)}
	redislockPipelined = library{"redislock on AutoPipeline", openRedislock(fastRetry, true)}
	rueidisLock        = library{"rueidislock", openRueidislock}
)

func openRedsync(opts ...redsync.Option) opener {
	return func(t *turn, at target, terms terms) (locker, error) {
		var pools []redsyncredis.Pool
		for _, rdb := range t.connect(at) {
			pools = append(pools, goredis.NewPool(rdb))
		}
		tries := math.MaxInt
		if terms.noWait {
			tries = 1
		}
		rs := redsync.New(pools...)
		opts := append([]redsync.Option{redsync.WithExpiry(cmp.Or(terms.lease, peerLease)), redsync.WithTries(tries)}, opts...)
		return func(ctx context.Context, name string, work func(context.Context) error) error {
			mu := rs.NewMutex(name, opts...)
			if err := mu.LockContext(ctx); err != nil {
				_, taken := errors.AsType[*redsync.ErrTaken](err)
				return busyIf(taken || errors.Is(err, redsync.ErrFailed), err)
			}
			workErr := work(ctx)
			_, err := mu.Unlock()
			return cmp.Or(workErr, err)
		}, nil
	}
}

func openRedislock(retry time.Duration, pipelined bool) opener {
	return func(t *turn, at target, terms terms) (locker, error) {
		rdb := t.connect(at)[0]
		client := redislock.New(rdb)
		if pipelined {
			pipeliner, err := rdb.AutoPipeline()
			if err != nil {
				return nil, err
			}
			client = redislock.New(pipeliner)
		}
		opts := &redislock.Options{RetryStrategy: redislock.LinearBackoff(retry)}
		if terms.noWait {
			opts = nil
		}
		return func(ctx context.Context, name string, work func(context.Context) error) error {
			lock, err := client.Obtain(ctx, name, cmp.Or(terms.lease, peerLease), opts)
			if err != nil {
				return busyIf(errors.Is(err, redislock.ErrNotObtained), err)
			}
			return cmp.Or(work(ctx), lock.Release(t.ctx))
		}, nil
	}
}

func openRueidislock(t *turn, at target, terms terms) (locker, error) {
	client, err := rueidislock.NewLocker(rueidislock.LockerOption{
		ClientOption:   rueidis.ClientOption{InitAddress: at.addrs},
		KeyMajority:    1,
		KeyValidity:    cmp.Or(terms.lease, peerLease),
		NoLoopTracking: true,
		// With one key there is no next to try, and the default of 20 ms fails attempts under load.
		TryNextAfter: 2 * time.Second,
	})
	if err != nil {
		return nil, err
	}
	t.atEnd(client.Close)
	acquire := client.WithContext
	if terms.noWait {
		acquire = client.TryWithContext
	}
	return func(ctx context.Context, name string, work func(context.Context) error) error {
		ctx, release, err := acquire(ctx, name)
		if err != nil {
			return busyIf(errors.Is(err, rueidislock.ErrNotLocked), err)
		}
		defer release()
		return work(ctx)
	}, nil
}
