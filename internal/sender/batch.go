package sender

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/goredis"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/wire"
)

// A batch is operations that share a round trip: a pipeline of script calls, and
// what goes with them.
type batch struct {
	lane   *lane
	worker *worker
	ctx    context.Context
	ops    []Op
	pipe   redis.Pipeliner
	sent   clock.Instant
	clocks *clocks
	scope  scope
	reload bool // Each call carries the script's text, since each may meet a shard that lacks it.

	calls    []call
	one      [1]call
	privates []private
	guard    guardPlan
	acks     ackPlan
	proof    *proof
	answer   Answer
}

// A call is one script call of a batch.
type call struct {
	cmd  *redis.Cmd
	ops  []Op
	mode wire.Mode
}

// A need is what the operations of a batch ask of it.
type need struct {
	promise bool // A caller will rely on one of them.
	awaited bool // One is to wait for the replicas even under grace and trust.
	write   bool // One must outlast a failover.
	report  bool // One is not a release, and so needs the server's standing.
}

func needOf(ops []Op) (n need) {
	for _, op := range ops {
		m := op.Outgoing()
		promise, release := m.Promises(), m.Verb == wire.Release
		n.promise, n.write, n.report = n.promise || promise, n.write || promise || release, n.report || !release
		n.awaited = n.awaited || m.awaited()
	}
	return n
}

func (m *Message) awaited() bool { return m.Verb.Promise == wire.Awaited || m.Awaited && m.Promises() }

// prepare queues the commands of a batch.
func (w *worker) prepare(ctx context.Context, ops []Op, now clock.Instant) *batch {
	l, need := w.lane, needOf(ops)
	b := &batch{lane: l, worker: w, ctx: ctx, ops: ops, pipe: l.rdb.Pipeline(), sent: now}
	b.clocks = l.sender.clocksAt(now)
	b.calls, b.scope = b.one[:0], l.currentScope()
	b.reload = b.scope == sharded && !l.loaded.Load()
	b.guard, b.acks = l.guard.plan(need, now), l.acks.plan(need, now)

	mode := b.guard.mode
	if s := l.sender; s.cfg.Bare && s.traffic.heavy(now, len(ops)) {
		mode |= wire.Crowded
	}
	if b.scope.isNode() {
		mode |= wire.OnNode
	}
	if l.importing {
		mode |= wire.Importing
	}
	reporting := mode | b.guard.report
	if b.acks.count {
		b.acks.counted = b.add("wait", 0, 0)
	}
	switch {
	case b.scope == together:
		b.script(ops, reporting)
	case b.scope.isNode() && len(ops) > 1:
		// One report serves them all. Its call declares no key, so no slot can make it fail.
		shared := 0
		if b.scope == acrossSlots {
			shared = gatherShared(ops)
		}
		if b.guard.report != 0 || shared > 0 {
			b.script(ops[:shared], reporting|wire.Undeclared)
		}
		for one := range slices.Chunk(ops[shared:], 1) {
			b.script(one, mode|b.guard.unreported)
		}
	default:
		for one := range slices.Chunk(ops, 1) {
			b.script(one, reporting)
		}
	}
	if b.acks.replicas > 0 {
		b.acks.waited = b.add("wait", b.acks.replicas, max(b.acks.timeout.Milliseconds(), 1))
	}
	if need.promise {
		b.proof = l.prove(b, now)
	}
	return b
}

// gatherShared moves the operations that may share a call across slots to the front,
// and counts them. They are those whose keys are all certain to be in one slot.
func gatherShared(ops []Op) (n int) {
	for i, op := range ops {
		if m := op.Outgoing(); !m.alone && !m.OneKey() && m.Base == "" {
			ops[i], ops[n] = ops[n], op
			n++
		}
	}
	return n
}

func (b *batch) add(args ...any) *redis.Cmd { return goredis.Queue(b.ctx, b.pipe, args...) }

func (b *batch) script(ops []Op, mode wire.Mode) {
	if b.lane.importing {
		b.add("asking")
	}
	b.calls = append(b.calls, call{b.add(b.encode(ops, mode)...), ops, mode})
}

// exec sends the batch. Afterwards each command carries its own error too.
func (b *batch) exec() error {
	cmds, err := b.pipe.Exec(b.ctx)
	if err == nil {
		return nil
	}
	// If the handshake is refused, go-redis 9.19 gives that error to no command.
	ofAll := !slices.ContainsFunc(cmds, func(cmd redis.Cmder) bool { return cmd.Err() != nil })
	if denial := b.lane.askForDenial(b.ctx, err); denial != nil {
		ofAll, err = true, denial
	}
	if ofAll {
		for _, cmd := range cmds {
			cmd.SetErr(err)
		}
	}
	return err
}

// deliver hands each operation its answer.
func (b *batch) deliver(now clock.Instant) {
	l := b.lane
	if b.proof != nil {
		l.conclude(b.proof, now)
	}
	var (
		standing = b.guard.assumed
		moving   []Op
	)
	for i, c := range b.calls {
		values, err := c.replies()
		if c.mode&(wire.Guard|wire.Identify) != 0 {
			if standing = (primary.Standing{Err: err}); err == nil {
				standing = l.guard.observe(b, c, values[len(c.ops)], now)
			}
		}
		if err != nil {
			moving = append(moving, b.fail(c.ops, err)...)
			continue
		}
		l.answered()
		a := &b.answer
		if i == 0 || c.mode&wire.Guard != 0 || a.Standing != standing {
			*a = Answer{Standing: standing}
			l.acks.judge(&b.acks, a, b.scope == sharded, now)
		}
		b.answerEach(c, values, now)
	}
	if moving != nil {
		l.sender.cluster.follow(l, moving)
	}
}

// replies returns one value for each operation, and then the report if one was asked for.
func (c call) replies() ([]any, error) {
	values, err := c.cmd.Slice()
	want := len(c.ops)
	if c.mode&(wire.Guard|wire.Identify) != 0 {
		want++
	}
	if err == nil && len(values) != want {
		err = fmt.Errorf("%d replies where %d were due", len(values), want)
	}
	return values, err
}

func (b *batch) answerEach(c call, values []any, now clock.Instant) {
	a := &b.answer
	deferral, unacked := a.Standing.Deferral, a.Unacked
	if c.mode&wire.Closed != 0 && deferral == nil { // The grace has ended since the call was told of it.
		a.Standing.Deferral = primary.InGrace(now)
	}
	if a.Standing.Err != nil {
		// It has run, but perhaps not on the primary.
		a.Err, a.InDoubt = a.Standing.Err, true
	}
	for j, op := range c.ops {
		if a.Value, a.Unacked = values[j], nil; a.Value == int64(wire.Elsewhere) {
			// With its key declared, Redis says where it has to go.
			op.Outgoing().alone = true
			b.lane.submit(c.ops[j : j+1])
			continue
		}
		if m := op.Outgoing(); m.awaited() || a.NeedsAcks && m.Promises() {
			a.Unacked = unacked
		}
		op.Done(a)
	}
	a.Standing.Deferral, a.Unacked = deferral, unacked
}

// fail answers operations whose script call has failed, or sends them again if it is
// certain that they did not run and the remedy is known. It returns those whose
// slot is migrating.
func (b *batch) fail(ops []Op, err error) (moving []Op) {
	l := b.lane
	_, asked := redis.IsAskError(err)
	switch {
	case redis.HasErrorPrefix(err, "NOSCRIPT"):
		l.loaded.Store(false)
		l.submit(ops)
		return nil
	case asked && l.sender.cluster != nil && !l.importing:
		return ops
	case len(ops) > 1 && isRefusal(err):
		l.doubt() // A proxy may have begun to shard, and to refuse such calls.
	}
	l.suspect()
	if len(ops) > 0 && l.sender.cluster != nil && errors.Is(err, redis.ErrClosed) && l.sender.Node(ops[0].Outgoing().Key) != l.client {
		finish(ops, errors.New("the node has left the cluster"), false)
		return nil
	}
	finish(ops, withoutArguments(err), !didNotRun(err))
	return nil
}

// finish gives each operation the same error.
func finish(ops []Op, err error, inDoubt bool) {
	a := &Answer{Err: err, InDoubt: inDoubt}
	for _, op := range ops {
		op.Done(a)
	}
}
