package leasehold

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/leasehold/leasehold/internal/wire"
)

// LockInfo is what Redis knows of one name at one moment.
type LockInfo struct {
	Name string
	Key  string
	// Kind is empty if nobody holds the lock or waits for it.
	Kind Kind
	// Size is a semaphore's number of permits, and otherwise 0.
	Size    int
	Holders []OwnerInfo // oldest first
	Waiters []OwnerInfo // in the order of the queue; none where there is no queue
}

// OwnerInfo describes a holder or a waiter. Host, PID, Label and Age are zero for
// a Java holder, and in the first 100 ms of a mutex that was taken
// under heavy load; Inspect and List wait 200 ms, once, for such a holder.
// Label is also empty for a waiter far back among many of one Client.
type OwnerInfo struct {
	// Owner is the field in the lock's hash, as [Client.Break] takes it. It is empty
	// for another library's holder of a plain key.
	Owner string
	Host  string
	PID   int
	Label string
	// Reader is set for a reader of an [RWMutex].
	Reader bool
	// Permits is how many a semaphore's holder has, or its waiter wants.
	Permits int
	// Kept is set if the holder has unlocked, and [MinHold] keeps others out.
	Kept bool
	// Depth is how many holds the owner has. It is 0 for a waiter.
	Depth int
	// Age is how long it has held or waited, by the server's clock.
	Age time.Duration
	// Remaining is what is left of a holder's lease; negative if it has no expiry.
	Remaining time.Duration
}

// Inspect returns who holds the lock of that name, of whatever kind, and who
// waits for it. It changes nothing. On a quorum it describes the holder that most
// servers name.
func (c *Client) Inspect(ctx context.Context, name string) (LockInfo, error) {
	s := &c.Mutex(name).spec
	r := s.ask(ctx, wire.Inspect, "")
	if r.Bare {
		awaitRecords(ctx)
		r = s.ask(ctx, wire.Inspect, "")
	}
	return describe(s.targets[0], r.Lock), r.Err
}

// awaitRecords gives holders that have no record yet the time to write one.
func awaitRecords(ctx context.Context) {
	select {
	case <-time.After(2 * recordWithin):
	case <-ctx.Done():
	}
}

// Break frees one holder's share of a lock of any kind, only if that owner still
// has it, and reports whether it did. owner is an [OwnerInfo.Owner]. Otherwise
// it is like [Mutex.ForceUnlock].
func (c *Client) Break(ctx context.Context, name, owner string) (bool, error) {
	l := &c.Mutex(name).spec
	if !wire.IsOwner(owner) {
		return false, l.wrap(invalid("%.100q is not an owner; pass one that Inspect reports, of the form <uuid>:<number>", owner))
	}
	r := l.ask(ctx, wire.Break, owner)
	return r.Code == wire.OK, r.Err
}

// describe turns what Inspect found, which may be nothing, into a LockInfo.
func describe(t target, state *wire.LockState) LockInfo {
	info := LockInfo{Name: t.name, Key: t.key}
	if state == nil {
		return info
	}
	info.Kind = Kind(state.Kind)
	for _, r := range state.Owners {
		o := OwnerInfo{
			Owner: r.Owner, Host: r.Host, PID: r.PID, Label: r.Label, Reader: r.Reader, Kept: r.Kept,
			Depth: r.Depth, Age: r.Age, Remaining: r.Remaining,
		}
		if info.Kind == KindSemaphore {
			info.Size, o.Permits = int(state.Size), int(r.Weight)
		}
		if o.Depth > 0 {
			info.Holders = append(info.Holders, o)
		} else {
			info.Waiters = append(info.Waiters, o)
		}
	}
	slices.SortFunc(info.Holders, func(x, y OwnerInfo) int {
		return cmp.Or(cmp.Compare(y.Age, x.Age), strings.Compare(x.Owner, y.Owner))
	})
	return info
}
