package sender

import (
	"crypto/rand"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
)

// A scope says how many names one script call may have. A proxy may route a call by
// its first key alone, and the other names would then be locked on the wrong shard.
type scope int32

const (
	unproved scope = iota // It may have one, since the address may lead to several data sets.
	sharded               // It may have one, since the address does, or refuses calls with several.
	together              // It may have any number.
	onNode                // It may have one, and all calls reach the same node of a cluster.
)

const (
	// With two equal shards, all of these keys are on one of them once in 2^63 proofs.
	proofKeys = 64
	// A proof is repeated, since shards can be added behind an address.
	proofLasts, failureLasts = time.Minute, 10 * time.Second
	proofScript              = "for i = 1, #KEYS do redis.call('set', KEYS[i], '', 'px', 5000) end return 1"
)

// A proof shows that an address leads to one data set. One call writes many keys,
// as a batch would. Each is then deleted by a command that is routed by that key
// alone, and each must be found.
type proof struct {
	write   *redis.Cmd
	deletes []*redis.Cmd
}

func (l *lane) currentScope() scope { return scope(l.scope.Load()) }

// prove adds a proof to the batch if one is due, so that it takes no round trip of its own.
func (l *lane) prove(b *batch, now clock.Instant) *proof {
	due := l.proveAt.Load()
	if b.scope == onNode || int64(now) < due || !l.proveAt.CompareAndSwap(due, int64(now.Add(l.sender.cfg.Timeout))) {
		return nil
	}
	args, stem := []any{"eval", b.hide(proofScript), proofKeys}, "leasehold-proof:"+rand.Text()
	for i := range proofKeys {
		args = append(args, l.sender.cfg.Layout.Key(stem+strconv.Itoa(i)))
	}
	p := &proof{write: b.add(args...)}
	for _, key := range args[3:] {
		p.deletes = append(p.deletes, b.add("del", key))
	}
	return p
}

// conclude takes in a proof.
func (l *lane) conclude(p *proof, now clock.Instant) {
	err := p.write.Err()
	if err != nil && (!isRefusal(err) || didNotRun(err) && !redis.HasErrorPrefix(err, "CROSSSLOT")) {
		l.proveAt.Store(0) // The server is in trouble, which shows nothing.
		return
	}
	missed := func(cmd *redis.Cmd) bool { return cmd.Val() != int64(1) }
	found, lasts := together, proofLasts
	if err != nil || slices.ContainsFunc(p.deletes, missed) {
		found, lasts = sharded, failureLasts
	}
	l.scope.Store(int32(found))
	l.proveAt.Store(int64(now.Add(lasts)))
	l.sender.cfg.Tracker.Prove(&l.guard.site, found == together)
}

// doubt sends one name to a call again, until a new proof.
func (l *lane) doubt() {
	if l.scope.CompareAndSwap(int32(together), int32(unproved)) {
		l.proveAt.Store(0)
	}
}
