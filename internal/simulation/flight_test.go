package simulation

import (
	"cmp"
	"context"
	"encoding"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/wire"
)

// A flight is all that a Client sends on one link at one instant. How that is cut into
// batches is up to the scheduler, so it travels as one script call, in a fixed order.
type flight struct {
	header []any
	ops    []*op
	// replicas and patience are the arguments of its WAIT, if it has one.
	replicas int
	patience time.Duration

	landed  chan struct{}
	err     error
	replies []any // The report, if there is one, comes last.
	acks    int
}

// An op is one operation of a script call.
type op struct{ key, owner, terms string }

func (o *op) is(verb *wire.Verb) bool { return strings.HasPrefix(o.terms, verb.Name+" ") }

// ownerNumber returns the number of an owner, or 0 for "".
func ownerNumber(owner string) int {
	_, digits, _ := strings.Cut(owner, ":")
	n, _ := strconv.Atoi(digits)
	return n
}

// A call is one script call that has joined a flight.
type call struct {
	ops     []*op
	reports bool
}

// board adds the operations of an EVAL or EVALSHA.
func (f *flight) board(command []any) (c call) {
	keys, args := command[3:], command[3+command[2].(int):]
	for pair := range slices.Chunk(args[wire.HeaderSize:], 2) {
		c.ops = append(c.ops, &op{keys[len(c.ops)].(string), pair[0].(string), pair[1].(string)})
	}
	mode := args[0].(string)
	if c.reports = strings.ContainsAny(mode, (wire.Guard | wire.Identify).Arg().(string)); f.header != nil {
		mode += f.header[0].(string)
	}
	if c.reports || f.header == nil {
		f.header = args[:wire.HeaderSize]
	}
	f.header[0], f.ops = mode, append(f.ops, c.ops...)
	return c
}

// reply returns a call's share of the flight's reply.
func (f *flight) reply(c call) (values []any) {
	for _, o := range c.ops {
		values = append(values, f.replies[slices.Index(f.ops, o)])
	}
	if c.reports {
		values = append(values, f.replies[len(f.ops)])
	}
	return values
}

// ProcessPipelineHook implements redis.Hook.
func (l *link) ProcessPipelineHook(redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(_ context.Context, cmds []redis.Cmder) error {
		if cmds[0].Name() == "ping" {
			return io.ErrUnexpectedEOF
		}
		f, calls := l.transmit(cmds)
		for _, cmd := range cmds {
			var reply any = int64(1) // The proof that there is one data set succeeds.
			if c, ok := calls[cmd]; ok && f.err == nil {
				reply = f.reply(c)
			} else if cmd.Name() == "wait" {
				reply = int64(f.acks)
			}
			cmd.(interface{ SetVal(any) }).SetVal(reply)
			cmd.SetErr(f.err)
		}
		return f.err
	}
}

// transmit puts a pipeline on this instant's flight, and returns when that has landed.
func (l *link) transmit(cmds []redis.Cmder) (*flight, map[redis.Cmder]call) {
	const proofKeys = 64
	w, calls := l.world, map[redis.Cmder]call{}
	w.mu.Lock()
	first := l.boarding == nil
	if first {
		l.boarding = &flight{landed: make(chan struct{})}
	}
	f := l.boarding
	for _, cmd := range cmds {
		switch args := cmd.Args(); {
		case cmd.Name() == "wait":
			f.replicas, f.patience = args[1].(int), time.Duration(args[2].(int64))*time.Millisecond
		case strings.HasPrefix(cmd.Name(), "eval") && args[2] != proofKeys:
			calls[cmd] = f.board(revealed(args))
		}
	}
	if first {
		w.sleepUntil(time.Now().Add(time.Nanosecond))
		l.boarding = nil
		slices.SortFunc(f.ops, func(x, y *op) int {
			return cmp.Or(ownerNumber(x.owner)-ownerNumber(y.owner), strings.Compare(x.terms, y.terms))
		})
		for _, o := range f.ops {
			if ownerNumber(o.owner) > ownerNumber(l.actor.named[o.key]) {
				l.actor.named[o.key] = o.owner
			}
		}
		f.err = l.carry(f)
		close(f.landed)
	}
	w.mu.Unlock()
	<-f.landed
	return f, calls
}

// revealed returns a command's arguments as they would reach Redis.
func revealed(args []any) []any {
	args = slices.Clone(args)
	for i, arg := range args {
		if hidden, ok := arg.(encoding.BinaryMarshaler); ok {
			text, _ := hidden.MarshalBinary()
			args[i] = string(text)
		}
	}
	return args
}
