package leasehold

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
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
// under heavy load; Inspect and List wait that long, once, for such a holder.
type OwnerInfo struct {
	// Owner is the field in the lock's hash, as [Client.Break] takes it.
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
	l := &c.Mutex(name).lock
	r := l.ask(ctx, verbInspect, "")
	if info := describe(l.targets[0], r); !c.incomplete(info) {
		return info, r.err
	}
	c.awaitRecords(ctx)
	r = l.ask(ctx, verbInspect, "")
	return describe(l.targets[0], r), r.err
}

// incomplete reports whether a holder's record is still to be written.
func (c *Client) incomplete(info LockInfo) bool {
	return c.queued && slices.ContainsFunc(info.Holders, func(o OwnerInfo) bool { return o.PID == 0 })
}

func (c *Client) awaitRecords(ctx context.Context) {
	select {
	case <-time.After(2 * recordWithin):
	case <-ctx.Done():
	}
}

// Break frees one holder's share of a lock of any kind, only if that owner still
// has it, and reports whether it did. owner is an [OwnerInfo.Owner]. Otherwise
// it is like [Mutex.ForceUnlock].
func (c *Client) Break(ctx context.Context, name, owner string) (bool, error) {
	l := &c.Mutex(name).lock
	if !ownerPattern.MatchString(owner) {
		return false, l.wrap(invalid("%.100q is not an owner; pass one that Inspect reports, of the form <uuid>:<number>", owner))
	}
	r := l.ask(ctx, verbForce, owner)
	return r.code == codeOK, r.err
}

var ownerPattern = regexp.MustCompile(`^[0-9a-fA-F-]{36}:-?[0-9]+(:[a-z]+)*$`)

// ask makes one request about a lock, on behalf of no hold.
func (l *lock) ask(ctx context.Context, v verb, id string) reply {
	if l.err != nil {
		return reply{err: l.wrap(l.err)}
	}
	r := l.client.inquire(ctx, 1, func(int) *call {
		k := newCall(v, l.whole(), l.targets[0].key, id)
		if !l.client.queued {
			k.flags |= flagAnnounce
		}
		return k
	})[0]
	r.err = l.wrap(r.err)
	return r
}

// describe reads the reply of inspect in lua/manage.lua.
func describe(t target, r reply) LockInfo {
	info := LockInfo{Name: t.name, Key: t.key}
	if r.code != codeOK || len(r.texts) == 0 {
		return info
	}
	number := func(text string) int64 {
		n, _ := strconv.ParseInt(text, 10, 64) // 0 if unknown
		return n
	}
	now, mode := r.a, r.texts[0]
	info.Kind = KindMutex
	if mode != "" {
		info.Kind = KindRWMutex
	}
	for row := range slices.Chunk(r.texts[1:], 5) {
		o := OwnerInfo{Owner: row[0], Depth: int(number(row[1])), Remaining: millis(number(row[2]))}
		o.Reader = mode != "" && !strings.HasSuffix(o.Owner, ":write")
		// state token seq stamp since weight shape pid host \n label
		head, label, _ := strings.Cut(row[4], "\n")
		if words := strings.SplitN(head, " ", 9); len(words) == 9 {
			kind, size := parseShape(words[6])
			weight, since := number(words[5]), cmp.Or(number(row[3]), number(words[4]))
			o.PID, o.Host, o.Label, o.Kept = int(number(words[7])), words[8], label, words[0] == "k"
			o.Age, o.Reader = millis(max(now-since, 0)), kind == KindRWMutex && weight < size
			if info.Kind = kind; kind == KindSemaphore {
				info.Size, o.Permits = int(size), int(weight)
			}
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
