package sender

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/goredis"
)

// refusals start the errors with which Redis turns a command away before it runs.
// Any other error may come from a proxy that has lost the reply to one that ran.
var refusals = []string{
	"NOSCRIPT", "MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "CROSSSLOT", "LOADING", "BUSY", "MASTERDOWN", "READONLY",
	"OOM", "NOREPLICAS", "MISCONF", "NOAUTH", "WRONGPASS", "NOPERM", "DENIED",
	"AUTH", "DB index", "invalid password", "unknown command", "max number of clients", "Protocol error: unauthenticated",
}

// didNotRun reports whether it is certain that a command which failed so has had no effect.
func didNotRun(err error) bool {
	var network *net.OpError
	return errors.As(err, &network) && network.Op == "dial" ||
		errors.Is(err, redis.ErrClosed) || errors.Is(err, redis.ErrPoolTimeout) ||
		slices.ContainsFunc(refusals, func(prefix string) bool { return redis.HasErrorPrefix(err, prefix) })
}

// askForDenial returns the lack of a password if that is why a first batch has failed.
// Redis hangs up on a long command from a client that has not logged in, often before
// its reason can be read.
func (l *lane) askForDenial(ctx context.Context, failure error) error {
	var network *net.OpError
	hungUp := errors.Is(failure, io.EOF) || errors.As(failure, &network) && !network.Timeout() && !didNotRun(failure)
	if l.sender.Reached() || !hungUp {
		return nil
	}
	pipe := l.rdb.Pipeline()
	goredis.Queue(ctx, pipe, "ping")
	if _, err := pipe.Exec(ctx); redis.HasErrorPrefix(err, "NOAUTH") {
		return err
	}
	return nil
}

// isRefusal reports whether err is a reply, and not a failure of the connection.
func isRefusal(err error) bool {
	var reply redis.Error
	return errors.As(err, &reply)
}

// withoutArguments cuts off the arguments that Redis quotes for a command that it
// lacks, since those of AUTH include the password.
func withoutArguments(err error) error {
	if text, _, quoted := strings.Cut(err.Error(), ", with args beginning with"); quoted {
		return errors.New(text)
	}
	return err
}
