//go:build unix

package faultrun

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"github.com/leasehold/leasehold"
)

// The probes: each asks for a name that nobody else wants, so every failure and
// every delay is the deployment's doing.
const (
	lockProbe  = "TryLock"
	setNXProbe = "SET NX"
)

// A downtime is how long a probe went without an answer to its liking.
type downtime struct {
	Failed  time.Duration // from the start of each failed call to that of the next call
	Delayed time.Duration // in calls that succeeded after more than a second
}

func (d downtime) plus(other downtime) downtime {
	return downtime{d.Failed + other.Failed, d.Delayed + other.Delayed}
}

// probe makes a call ten times a second, and reports its downtime. A call
// during which the process was frozen does not count.
func (c *client) probe(ctx context.Context, what string, call func(name string) error) {
	for ctx.Err() == nil {
		asked := now()
		err := call("probe-" + strconv.FormatUint(rand.Uint64(), 36)) // not seeded: no later process may repeat it
		took := now() - asked
		time.Sleep(100 * time.Millisecond)
		switch {
		case ctx.Err() != nil || !c.pulse.awakeSince(asked):
		case err != nil:
			tell(report{Probe: what, Down: downtime{Failed: now() - asked}})
		case took > time.Second:
			tell(report{Probe: what, Down: downtime{Delayed: took}})
		}
	}
}

func (c *client) probeSetNX(ctx context.Context) {
	c.probe(ctx, setNXProbe, func(name string) error { return c.rdb.SetNX(ctx, name, "", 10*time.Second).Err() })
}

// probeLock also holds each lock for up to a second, so that a failover comes
// between some grants and their releases.
func (c *client) probeLock(ctx context.Context) {
	var holders sync.WaitGroup
	defer holders.Wait()
	rng := rand.New(rand.NewPCG(c.Seed, 0))
	c.probe(ctx, lockProbe, func(name string) error {
		_, h, err := c.locks.Mutex(name).TryLock(ctx, 0, leasehold.AutoRenew)
		failed("probe", err)
		if work := upTo(rng, time.Second); err == nil {
			holders.Go(func() {
				time.Sleep(work)
				err := h.Unlock()
				if failed("probe's unlock", err, leasehold.ErrLost); err == nil {
					c.watchReleased(ctx, name)
				}
			})
		}
		return err
	})
}

// watchReleased looks at a released lock until its lease would have run out. It
// may come back for a few seconds, and again while this client is cut off, so
// only the third sighting is a flaw.
func (c *client) watchReleased(ctx context.Context, name string) {
	const every = 4 * time.Second
	sightings := 0
	for range defaultLease / every {
		select {
		case <-ctx.Done():
			return
		case <-time.After(every):
		}
		if info, err := c.locks.Inspect(ctx, name); err == nil && len(info.Holders) > 0 {
			if sightings++; sightings == 3 {
				tell(report{Flaw: fmt.Sprintf("%s came back after Unlock returned nil, and stayed for %v", name, 2*every)})
			}
		}
	}
	tell(report{Outcome: "released lock: watched"})
}
