package sender

import (
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/primary"
)

const (
	// briefWait bounds a WAIT that a call goes on without.
	briefWait = 250 * time.Millisecond
	// After one of those has run out, the replicas count as away for this long. By then
	// the server's reports show it.
	awayFor = 2 * time.Second
)

// acks decides when a lane's batches end with a WAIT for the replicas.
//
// Under WithReplicas(n) every promise needs n acknowledgements, or it fails. By
// default a WAIT is only for what grace and trust cannot protect: what has no holder
// to tell, and everything on a server whose reports are of no use. That WAIT is brief,
// and the call goes on without it.
type acks struct {
	cfg     *Config
	timeout time.Duration // It bounds a WAIT under WithReplicas(n).

	mu       sync.Mutex // It guards the rest.
	expected int        // How many replicas can be expected to acknowledge.
	blind    bool       // Replicas are known only by their acknowledgements.
	skipTo   clock.Instant
}

// An ackPlan is what one batch asks of the replicas.
type ackPlan struct {
	replicas int
	timeout  time.Duration
	waited   *redis.Cmd
	// With count, a WAIT that does not block goes ahead of the script, to find replicas.
	count   bool
	counted *redis.Cmd
}

func (k *acks) plan(n need, now clock.Instant) ackPlan {
	if k.cfg.Replicas != AutoReplicas {
		if !n.promise {
			return ackPlan{}
		}
		return ackPlan{replicas: k.cfg.Replicas, timeout: k.timeout}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if now < k.skipTo || !n.awaited && (!k.blind || !n.promise) {
		return ackPlan{}
	}
	return ackPlan{replicas: k.expected, timeout: min(k.timeout, briefWait), count: k.blind && k.expected == 0}
}

// learn takes in what a report has shown, or that it was blind.
func (k *acks) learn(s primary.Standing, blind bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case !blind:
		k.expected = s.Following
	case !k.blind:
		k.expected = 1 // The next WAIT finds out.
	}
	k.blind = blind
}

// judge adds to an answer what the batch's WAIT has shown.
func (k *acks) judge(p *ackPlan, a *Answer, sharded bool, now clock.Instant) {
	got, err := 0, error(nil)
	if p.waited != nil {
		got, err = p.waited.Int()
	}
	if sharded && p.waited != nil && err == nil {
		k.cfg.Warn("WAIT may reach another shard than the lock, so what relies on it is not protected from a failover: "+
			"WithReplicas, MinHold, hand-over, latches and WithRedisson", errors.New("the address leads to several data sets"))
	}
	if k.cfg.Replicas != AutoReplicas {
		k.judgeStrictly(p, a, got, err)
	} else {
		k.judgeBriefly(p, a, got, err, now)
		a.Acked = got > 0 && got >= a.Standing.Recorded
	}
	a.Acked = a.Acked && !sharded
}

func (k *acks) judgeStrictly(p *ackPlan, a *Answer, got int, err error) {
	switch a.NeedsAcks = k.cfg.Replicas > 0; {
	case err != nil:
		a.Unacked = fmt.Errorf("%w: WAIT: %w", ErrUnacked, withoutArguments(err))
	case got < p.replicas:
		a.Unacked = fmt.Errorf("%w: %d of %d answered within %v", ErrUnacked, got, p.replicas, p.timeout)
	default:
		a.Acked = p.replicas > 0
	}
}

func (k *acks) judgeBriefly(p *ackPlan, a *Answer, got int, err error, now clock.Instant) {
	if p.counted != nil {
		got, err = p.counted.Int()
	}
	if err != nil && isRefusal(err) {
		k.cfg.Warn("WAIT is denied, so what relies on it is not protected from a failover: MinHold, hand-over, "+
			"latches, WithRedisson, and every lock if INFO is denied too; allow WAIT", withoutArguments(err))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case err != nil:
		k.skipTo = now.Add(deniedFor)
	case got < p.replicas:
		k.skipTo = now.Add(awayFor)
	}
	if k.blind && err == nil && (p.waited != nil || p.counted != nil) {
		k.expected = got
	}
	a.NeedsAcks = k.blind && k.expected > 0
	if p.waited == nil && k.expected > 0 && now >= k.skipTo {
		a.Unacked = ErrAckSkipped
	}
}
