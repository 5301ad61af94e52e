package leasehold

import (
	"context"
	"time"

	"github.com/leasehold/leasehold/internal/wire"
)

// maxSize keeps sums of permits exact in Lua's numbers.
const maxSize int64 = 1 << 50

// A Semaphore hands out leased permits in order of arrival, so that small
// requests do not starve a large one. It is not re-entrant.
type Semaphore struct{ spec spec }

// Semaphore returns the semaphore of that name, which needs no setting up. A request
// is admitted when the permits in use and its own fit the size that it names, so the
// size can change during a deploy.
func (c *Client) Semaphore(name string, size int, opts ...LockOption) *Semaphore {
	s := &Semaphore{}
	s.spec.init(c, KindSemaphore, int64(size), opts, name)
	if size < 1 || int64(size) > maxSize {
		s.spec.err = invalid("the size is %d; it must be from 1 to %d", size, maxSize)
	}
	return s
}

// Acquire is TryAcquire(ctx, n, [Forever], [AutoRenew]).
func (s *Semaphore) Acquire(ctx context.Context, n int) (context.Context, *Hold, error) {
	return s.TryAcquire(ctx, n, Forever, AutoRenew)
}

// TryAcquire is [Mutex.TryLock] for n permits, all or none.
func (s *Semaphore) TryAcquire(ctx context.Context, n int, wait, lease time.Duration) (context.Context, *Hold, error) {
	return lock{&s.spec, int64(n)}.acquire(ctx, wait, lease)
}

// Release returns a hold's permits: see [Hold.Unlock].
func (s *Semaphore) Release(h *Hold) error { return s.spec.whole().unlock(h) }

// Do is [Mutex.Do] for n permits.
func (s *Semaphore) Do(ctx context.Context, n int, wait, lease time.Duration, fn func(context.Context) error) error {
	return lock{&s.spec, int64(n)}.do(ctx, wait, lease, fn)
}

// Available asks Redis how many permits nobody holds. They may be kept for a
// larger request that is waiting.
func (s *Semaphore) Available(ctx context.Context) (int, error) {
	r := s.spec.ask(ctx, wire.Peek, "")
	switch {
	case r.Err != nil:
		return 0, r.Err
	case r.Code == wire.Gone:
		return int(s.spec.size), nil
	case r.Lock.Kind != wire.Semaphore:
		return 0, s.spec.wrap(wire.ErrShape(r.Lock.Shape))
	}
	return int(max(s.spec.size-r.Lock.Used, 0)), nil
}

// Key returns the Redis key of the semaphore's hash.
func (s *Semaphore) Key() string { return s.spec.targets[0].key }
