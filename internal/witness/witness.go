// Package witness gathers the signs that a server is still the primary: where a new
// connection leads, and what its sentinels say.
package witness

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/fault"
	"github.com/leasehold/leasehold/internal/goredis"
	"github.com/leasehold/leasehold/internal/primary"
)

// Info returns sections of INFO from a new connection to addr, made as like makes them.
func Info(ctx context.Context, like *redis.Client, addr string, timeout time.Duration, sections ...string) (info string, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	rdb := goredis.Sibling(like, addr, timeout)
	defer rdb.Close()
	cmds, err := rdb.Pipelined(ctx, func(pipe redis.Pipeliner) error {
		for _, section := range sections { // Redis 6 takes one at a time.
			pipe.Info(ctx, section)
		}
		return nil
	})
	for _, cmd := range cmds {
		info += cmd.(*redis.StringCmd).Val()
	}
	return info, err
}

const (
	pingEvery = 200 * time.Millisecond
	// A connection on which not even a ping is answered for this long is given up.
	silentFor = time.Second
)

// ErrDenied means that the server does not let this user listen.
var ErrDenied = errors.New("listening to the sentinels is denied")

// Hellos passes the sentinels' messages to hear, until that returns false or the
// connection fails. It passes an empty one for each answered ping.
//
// A message may have lain in a buffer, during a partition or while this process was
// stopped. So each is dated by the last ping that was answered ahead of it, since it
// cannot have been published before that ping was sent.
func Hellos(ctx context.Context, rdb redis.UniversalClient, c clock.Clock, hear func(message string, at clock.Instant) bool) error {
	floor := c.Now()
	// A pattern keeps this connection out of the count of sentinels.
	pubsub := rdb.PSubscribe(ctx, primary.HelloChannel)
	defer pubsub.Close()
	defer context.AfterFunc(ctx, func() { _ = pubsub.Close() })()

	for pinged, answered := floor, false; ; {
		if now := c.Now(); answered && now.Sub(pinged) >= pingEvery {
			pinged, answered = now, false
			if err := pubsub.Ping(ctx); err != nil {
				return err
			}
		}
		received, err := pubsub.ReceiveTimeout(ctx, pingEvery/2)
		message := ""
		switch m := received.(type) {
		case *redis.Message:
			message = m.Payload
		case *redis.Pong, *redis.Subscription:
			floor, answered = pinged, true
		default:
			if err := failure(err, !answered && c.Now().Sub(pinged) > silentFor); err != nil {
				return err
			}
			continue
		}
		if !hear(message, floor) {
			return nil
		}
	}
}

// failure returns nil for a read that merely found nothing yet.
func failure(err error, overdue bool) error {
	var (
		refusal redis.Error
		network net.Error
	)
	switch {
	// A server that is only unwell is about to be replaced, and its sentinels matter most then.
	case errors.As(err, &refusal) && !fault.Passing(fault.Unavailable(err)):
		return errors.Join(ErrDenied, err)
	case errors.As(err, &network) && network.Timeout() && !overdue:
		return nil
	}
	return err
}
