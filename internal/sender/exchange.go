package sender

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"
)

// An exchange is one batch on the wire: a pipeline of script calls, with a WAIT
// if they need one.
type exchange[O Op] struct {
	lane   *lane[O]
	ops    []O
	pipe   redis.Pipeliner
	calls  []*redis.Cmd // one for all the operations, or one for each
	plan   plan
	count  *redis.Cmd // the WAIT that stands in for INFO
	wait   *redis.Cmd
	answer Answer
}

// once keeps go-redis from sending a command again.
type once struct{ *redis.Cmd }

func (once) NoRetry() bool { return true }

func (l *lane[O]) prepare(ctx context.Context, ops []O) *exchange[O] {
	x := &exchange[O]{lane: l, ops: ops, pipe: l.rdb.Pipeline(), plan: l.replicas.plan()}
	add := func(args ...any) *redis.Cmd {
		cmd := redis.NewCmd(ctx, args...)
		_ = x.pipe.Process(ctx, once{cmd}) // only queues
		return cmd
	}
	if x.plan.count {
		x.count = add("wait", x.plan.countMin, x.plan.countMillis)
	}
	cfg, split, size := &l.sender.cfg, l.split.Load(), len(ops)
	if split {
		size = 1
	}
	for chunk := range slices.Chunk(ops, size) {
		args := append(make([]any, 0, 8+3*size), "evalsha", cfg.Script.Digest)
		probe := ProbeNone
		if len(x.calls) == 0 {
			probe = x.plan.probe
			if !l.loaded.Load() {
				args[0], args[1] = "eval", cfg.Script.Source
			}
		}
		if l.asking {
			add("asking")
		}
		x.calls = append(x.calls, add(cfg.Encode(args, chunk, probe, split)...))
	}
	if x.plan.need > 0 && slices.ContainsFunc(ops, func(op O) bool { return op.Traits().Ack }) {
		x.wait = add("wait", x.plan.need, max(l.replicas.timeout.Milliseconds(), 1))
	}
	return x
}

// deliver hands each operation its answer.
func (x *exchange[O]) deliver() {
	size := len(x.ops) / len(x.calls)
	shared := &x.answer
	for i, cmd := range x.calls {
		ops := x.ops[i*size : (i+1)*size]
		values, err := cmd.Slice()
		if err == nil && len(values) < size {
			err = fmt.Errorf("%d replies to %d operations", len(values), size)
		}
		if i == 0 {
			var report string
			if err == nil && len(values) > size {
				report, _ = values[size].(string)
			}
			*shared = x.acknowledge(report)
		}
		if err != nil {
			x.fail(ops, err)
			continue
		}
		x.lane.loaded.Store(true)
		x.lane.sender.reached.Store(true)
		for j, op := range ops {
			shared.Value = values[j]
			op.Done(shared)
		}
	}
}

// acknowledge works out what the batch has shown of the replicas.
func (x *exchange[O]) acknowledge(report string) Answer {
	s := x.lane.sender
	v := x.lane.replicas.learn(x.plan, report, x.count, x.wait)
	if v.infoDenied != nil {
		s.warnInfo.Do(func() {
			s.cfg.Warn("INFO is denied, so replicas are known only by their acknowledgements: "+
				"one that is stalled or new is not waited for; allow INFO or set WithReplicas", v.infoDenied)
		})
	}
	if v.waitDenied != nil {
		s.warnWait.Do(func() {
			s.cfg.Warn("WAIT is denied, so no replica acknowledges a lock: "+
				"a failover can give it two holders; allow WAIT", v.waitDenied)
		})
	}
	if v.replaced {
		s.cfg.Replaced()
	}
	return Answer{Unacked: v.unacked, Replicated: v.replicated, Server: v.server}
}

// fail answers operations whose script call failed, or sends them again if it
// is certain that they did not run and the remedy is known.
func (x *exchange[O]) fail(ops []O, err error) {
	l := x.lane
	var refusal redis.Error
	refused := errors.As(err, &refusal)
	switch {
	case redis.HasErrorPrefix(err, "NOSCRIPT"):
		l.loaded.Store(false)
		l.submit(ops)
		return
	case redis.HasErrorPrefix(err, "CROSSSLOT") && len(ops) > 1:
		l.split.Store(true)
		l.submit(ops)
		return
	case l.sender.cluster != nil:
		if addr, ok := redis.IsAskError(err); ok && ops[0].Traits().OneKey && l.sender.cluster.ask(l, addr, ops) {
			return
		}
		l.suspect()
	}
	var netErr *net.OpError
	unsent := errors.As(err, &netErr) && netErr.Op == "dial" ||
		errors.Is(err, redis.ErrClosed) || errors.Is(err, redis.ErrPoolTimeout)
	if l.sender.cluster != nil && errors.Is(err, redis.ErrClosed) && l.sender.Node(ops[0].Traits().Key) != l.rdb {
		err = errors.New("the node has left the cluster")
	}
	// Redis quotes the arguments of a command that it lacks, AUTH's among them.
	if text, _, quoted := strings.Cut(err.Error(), ", with args beginning with"); quoted {
		err = errors.New(text)
	}
	for _, op := range ops {
		op.Done(&Answer{Err: err, InDoubt: !refused && !unsent})
	}
}
