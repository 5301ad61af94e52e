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
	unproved    scope = iota // One name, since the address may lead to several data sets.
	sharded                  // One name, since the address leads to several data sets or has failed the proof.
	together                 // Any number of names.
	onNode                   // One name, and all calls reach the same node of a cluster.
	acrossSlots              // Any number of names of that node. The call does not declare their keys.
)

func (s scope) isNode() bool { return s >= onNode }

const (
	// With two equal shards, all of these keys are on one of them once in 2^63 proofs.
	proofKeys = 64
	// A proof is repeated, since shards can be added behind an address.
	proofLasts, failureLasts = time.Minute, 10 * time.Second
	proofScript              = "for i = 1, #KEYS do redis.call('set', KEYS[i], '', 'px', 5000) end return 1"
	// The first key is another node's, and must be refused.
	nodeProofScript = "if type(redis.pcall('exists', ARGV[1])) == 'number' then return 0 end " +
		"for i = 2, #ARGV do redis.call('set', ARGV[i], '', 'px', 5000) end return 1"
	// A node is put to the proof only once a batch of this size would gain by it.
	worthSharing = 4
)

// A proof shows that an address leads to one data set. One call writes many keys,
// as a batch would. Each is then deleted by a command that is routed by that key
// alone, and each must be found.
//
// A node of a cluster must also show that it checks the slot of an undeclared key. The
// script relies on that to find out that a slot has moved, or is moving.
type proof struct {
	write   *redis.Cmd
	deletes []*redis.Cmd
}

func (l *lane) currentScope() scope { return scope(l.scope.Load()) }

// prove adds a proof to the batch if one is due, so that it takes no round trip of its own.
func (l *lane) prove(b *batch, now clock.Instant) *proof {
	due := l.proveAt.Load()
	wanted := !b.scope.isNode() || len(b.ops) >= worthSharing && !l.importing
	if !wanted || int64(now) < due || !l.proveAt.CompareAndSwap(due, int64(now.Add(l.sender.cfg.Timeout))) {
		return nil
	}
	own, foreign := l.proofKeys(b.scope.isNode())
	args := []any{"eval", b.hide(proofScript), len(own)}
	if b.scope.isNode() {
		if foreign == "" || len(own) < proofKeys {
			l.proveAt.Store(int64(now.Add(proofLasts)))
			l.scope.Store(int32(onNode))
			return nil
		}
		args = []any{"eval", b.hide(nodeProofScript), 0, foreign}
	}
	p := &proof{write: b.add(append(args, own...)...)}
	for _, key := range own {
		p.deletes = append(p.deletes, b.add("del", key))
	}
	return p
}

// proofKeys returns new keys that belong at the lane's address, and for a node one that does not.
func (l *lane) proofKeys(node bool) (own []any, foreign string) {
	const slots = 16384
	stem := "leasehold-proof:" + rand.Text()
	for i := 0; i < slots && len(own) < proofKeys; i++ {
		if key := l.sender.cfg.Layout.Key(stem + strconv.Itoa(i)); !node || l.sender.Node(key) == l.client {
			own = append(own, key)
		} else {
			foreign = key
		}
	}
	return own, foreign
}

// conclude takes in a proof.
func (l *lane) conclude(p *proof, now clock.Instant) {
	err := p.write.Err()
	if err != nil && (!isRefusal(err) || didNotRun(err) && !redis.HasErrorPrefix(err, "CROSSSLOT")) {
		l.proveAt.Store(0) // The server is in trouble, which shows nothing.
		return
	}
	missed := func(cmd *redis.Cmd) bool { return cmd.Val() != int64(1) }
	proved, lasts := p.write.Val() == int64(1) && !slices.ContainsFunc(p.deletes, missed), proofLasts
	if !proved {
		lasts = failureLasts
	}
	l.proveAt.Store(int64(now.Add(lasts)))
	switch node := l.currentScope().isNode(); {
	case node && proved:
		l.scope.Store(int32(acrossSlots))
	case node:
		l.scope.Store(int32(onNode))
	case proved:
		l.scope.Store(int32(together))
	default:
		l.scope.Store(int32(sharded))
	}
	l.sender.cfg.Tracker.Prove(&l.guard.site, l.currentScope() != sharded)
}

// doubt goes back to one name for each call, until a new proof succeeds.
func (l *lane) doubt() {
	if l.scope.CompareAndSwap(int32(together), int32(unproved)) || l.scope.CompareAndSwap(int32(acrossSlots), int32(onNode)) {
		l.proveAt.Store(0)
	}
}
