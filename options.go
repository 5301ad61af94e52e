package leasehold

import (
	"context"
	"log/slog"
	"math"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/sender"
)

const (
	// AutoRenew as a lease takes that of [WithLease], and has the
	// watchdog renew it.
	AutoRenew time.Duration = 0
	// Forever as a wait lasts until the lock is free or the context ends.
	Forever time.Duration = math.MaxInt64
)

const (
	shortest = 10 * time.Millisecond
	maxLabel = 1 << 10
)

// An Option configures a [Client].
type Option func(*config) error

type config struct {
	lease, timeout time.Duration
	prefix         string
	prefixSet      bool
	logger         *slog.Logger
	replicas       int
	plainKey       func(name string) string
	redisson       bool
	observers      []Observer
	redisContext   context.Context
}

func newConfig(opts []Option) (config, error) {
	cfg := config{lease: 30 * time.Second, timeout: 2 * time.Second, replicas: sender.AutoReplicas, redisContext: context.Background()}
	for _, opt := range opts {
		if opt == nil {
			return cfg, invalid("an Option is nil")
		}
		if err := opt(&cfg); err != nil {
			return cfg, err
		}
	}
	if !cfg.prefixSet && !cfg.redisson {
		cfg.prefix = "lock:"
	}
	if cfg.redisson && cfg.plainKey != nil {
		return cfg, invalid("a lock cannot be both Redisson's hash and a plain key; use one of WithRedisson and WithPlainKeys")
	}
	return cfg, nil
}

// WithLease sets the lease that [AutoRenew] stands for: how long a lock outlives
// a holder that has died. The default is 30 seconds.
func WithLease(d time.Duration) Option {
	return func(c *config) (err error) {
		c.lease, err = checkDuration("WithLease", d)
		return err
	}
}

// WithTimeout sets how long Redis has to answer one request, re-sends included.
// The default is 2 seconds.
func WithTimeout(d time.Duration) Option {
	return func(c *config) (err error) {
		c.timeout, err = checkDuration("WithTimeout", d)
		return err
	}
}

// WithPrefix sets what every key and channel starts with. The default is
// "lock:". Clients exclude each other only under the same prefix. With
// [WithRedisson] it is part of the name as Java sees it.
func WithPrefix(prefix string) Option {
	return func(c *config) error {
		if _, tag, ok := strings.Cut(prefix+"{", "{"); ok && strings.HasPrefix(tag, "}") {
			return invalid("the prefix %q has an empty {}, which would spread one lock over cluster slots; remove it", prefix)
		}
		c.prefix, c.prefixSet = prefix, true
		return nil
	}
}

// WithLogger sets where failed releases and missing protections are reported.
// The default, also for nil, is [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(c *config) error {
		c.logger = logger
		return nil
	}
}

// WithReplicas makes each grant and renewal wait until n replicas have acknowledged
// it, and fail if they do not. That is for work which cannot be stopped.
//
// By default a grant waits for no replica. A new primary grants nothing for 5 seconds,
// and the context of a hold that a failover has lost ends before then.
// WithReplicas(0) turns that off too, and a failover can then give two holders.
func WithReplicas(n int) Option {
	return func(c *config) error {
		if n < 0 {
			return invalid("WithReplicas(%d) is negative; 0 waits for no replica", n)
		}
		c.replicas = n
		return nil
	}
}

// WithRedisson makes a [Mutex] or [MultiMutex] the same lock as Redisson's RLock
// of the same name, and an [RWMutex] the same as its RReadWriteLock. The default
// prefix is then empty, and waiters race instead of queueing. Keep [WithLease]
// no longer than Redisson's lockWatchdogTimeout.
func WithRedisson() Option {
	return func(c *config) error {
		c.redisson = true
		return nil
	}
}

// WithPlainKeys makes a [Mutex] or [MultiMutex] also hold the plain string key that
// redsync, redislock, redis-py and node-redlock use, with the same lease and renewal.
// key returns that key for a name, and nil means the name itself. Such a Client
// excludes those libraries, and Clients without this option too.
//
// Those libraries poll. So that they get their turns, a call that waits leaves a busy
// key free for half as long as the last hold lasted, and for 300 ms at most.
// The other kinds of lock, [Fenced] and [Hold.HandOver] are [ErrInvalid].
func WithPlainKeys(key func(name string) string) Option {
	return func(c *config) error {
		if c.plainKey = key; key == nil {
			c.plainKey = func(name string) string { return name }
		}
		return nil
	}
}

// WithRedisContext gives the values of ctx to go-redis's hooks, with each command that
// the Client sends. One command serves many callers, so it cannot have a caller's
// context. A tracing hook can be told here to leave the Client's commands out.
func WithRedisContext(ctx context.Context) Option {
	return func(c *config) error {
		if ctx == nil {
			return invalid("the context of WithRedisContext is nil")
		}
		c.redisContext = ctx
		return nil
	}
}

// WithObserver reports what happens to the Client's locks to o. If it is given more
// than once, each Observer is told, in that order.
func WithObserver(o Observer) Option {
	return func(c *config) error {
		if o != nil {
			c.observers = append(c.observers, o)
		}
		return nil
	}
}

// A LockOption configures one lock value. A bad one makes that value's calls
// return [ErrInvalid].
type LockOption func(*lockConfig) error

type lockConfig struct {
	minHold, maxHold time.Duration
	label            string
	renewed, fenced  bool
	untilUnlock      bool
}

// Renewed has the watchdog renew an explicit lease too, every third of it.
func Renewed() LockOption {
	return func(c *lockConfig) error {
		c.renewed = true
		return nil
	}
}

// UntilUnlock has the context of a call bound only its wait. The lease, also an
// explicit one, is then renewed until Unlock. The hold's context keeps the values of
// the caller's, and ends only when the hold is released or lost, or the Client closed.
//
// Without it, renewal stops when the caller's context ends. With it, a hold that is
// never released keeps its lock for as long as the process lives, or until [MaxHold].
func UntilUnlock() LockOption {
	return func(c *lockConfig) error {
		c.untilUnlock, c.renewed = true, true
		return nil
	}
}

// MinHold keeps others out until d after the grant, through an early Unlock or
// a crash. Zero means no minimum.
func MinHold(d time.Duration) LockOption {
	return func(c *lockConfig) (err error) {
		c.minHold, err = checkOptional("MinHold", d)
		return err
	}
}

// MaxHold stops renewal d after the grant; the hold is lost when its last lease
// runs out. Zero means no maximum.
func MaxHold(d time.Duration) LockOption {
	return func(c *lockConfig) (err error) {
		c.maxHold, err = checkOptional("MaxHold", d)
		return err
	}
}

// Fenced gives each exclusive owner of a [Mutex] or [RWMutex] a token above all
// earlier ones: see [Hold.Token].
func Fenced() LockOption {
	return func(c *lockConfig) error {
		c.fenced = true
		return nil
	}
}

// Label attaches up to 1 KiB of text to each holder and waiter, for
// [Client.Inspect] and the [Observer].
func Label(text string) LockOption {
	return func(c *lockConfig) error {
		if len(text) > maxLabel {
			return invalid("the label has %d bytes; shorten it to %d", len(text), maxLabel)
		}
		c.label = text
		return nil
	}
}

func checkDuration(what string, d time.Duration) (time.Duration, error) {
	if d < shortest {
		return 0, invalid("%s is %v; it must be at least %v, written with its unit, as in 10*time.Second", what, d, shortest)
	}
	return min(d, clock.Longest), nil
}

func checkOptional(what string, d time.Duration) (time.Duration, error) {
	if d == 0 {
		return 0, nil
	}
	return checkDuration(what, d)
}
