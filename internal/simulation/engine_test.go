package simulation

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// virtualClock runs the product's script on the server that its last arguments
// describe, at the time that they give. It replies with the script's reply, what it
// published, the keys that it found, those of them that had no expiry, and its writes.
//
// A key's real TTL encodes its virtual deadline, at 1,000 seconds to the
// millisecond, so the server's own rules decide which commands keep a TTL.
const virtualClock = `
local real = redis
local micros = tonumber(table.remove(ARGV))
local epoch = tonumber(table.remove(ARGV))
local sentinels = tonumber(table.remove(ARGV))
local sections = { replication = table.remove(ARGV) }
sections.server = table.remove(ARGV)
local NOW, SCALE = math.floor(micros / 1000), 1000000
local published, found, immortal, writes = {}, {}, {}, {}
local WRITES = ' set del pexpire hset hdel hincrby zadd zincrby zrem '
local READS = ' get exists hget hmget hgetall hlen hexists zrange zrank zscore zcard zrandmember '

for _, key in ipairs(real.call('keys', '*')) do
  local ttl = real.call('pttl', key)
  if ttl == -1 then
    immortal[#immortal + 1] = key
  elseif math.floor(ttl / SCALE) < NOW then
    real.call('del', key)
    writes[#writes + 1] = { 'del', key }
  else
    found[#found + 1] = key
  end
end

local function encode(ms)
  ms = ms + 0
  return string.format('%d', ms > 0 and (NOW + ms + 1) * SCALE - 1 or ms)
end

local function virtual(call)
  return function(command, ...)
    local args = { ... }
    if command == 'time' then
      return { string.format('%d', epoch + math.floor(micros / 1000000)), string.format('%d', micros % 1000000) }
    elseif command == 'info' then
      return sections[args[1]] or ''
    elseif command == 'pubsub' then
      return { args[2], sentinels }
    elseif command == 'publish' then
      published[#published + 1] = args
      return 1
    elseif command == 'pttl' then
      local ttl = call(command, ...)
      return ttl < 0 and ttl or math.floor(ttl / SCALE) - NOW
    elseif command == 'pexpire' or command == 'psetex' then
      args[2] = encode(args[2])
    elseif command == 'set' then
      for i = 3, #args do
        if args[i] == 'px' then
          args[i + 1] = encode(args[i + 1])
        end
      end
    end
    if WRITES:find(' ' .. command .. ' ', 1, true) then
      writes[#writes + 1] = { command, unpack(args) }
    elseif not READS:find(' ' .. command .. ' ', 1, true) then
      error('the simulation does not know whether ' .. command .. ' writes')
    end
    return call(command, unpack(args))
  end
end

local redis = { call = virtual(real.call), pcall = virtual(real.pcall), error_reply = real.error_reply }
local function product()
`

// epoch is the servers' clock at the start of a run, in Unix seconds.
const epoch = 1_800_000_000

// An engine runs one version of the script on a real server or on miniredis, with a
// database for each simulated server. It does its I/O outside the synctest bubble,
// whose clock stands still meanwhile.
type engine struct {
	databases [16]*redis.Client
	script    *redis.Script
	jobs      chan func()
	done      chan struct{}
}

// An execution is what one script call did.
type execution struct {
	reply           any
	published       [][2]string // Each is a channel and a payload.
	found, immortal []any       // They are the keys before the call, with an expiry and without.
	wrote           bool
}

func newEngine(t *testing.T, addr, source string) *engine {
	e := &engine{
		script: redis.NewScript(virtualClock + source + "\nend\nlocal reply = product()\nreturn { reply.err or reply, published, found, immortal, writes }"),
		jobs:   make(chan func()),
		done:   make(chan struct{}),
	}
	for i := range e.databases {
		e.databases[i] = redis.NewClient(&redis.Options{Addr: addr, DB: i, ReadTimeout: time.Minute})
		t.Cleanup(func() { _ = e.databases[i].Close() })
	}
	go func() {
		for job := range e.jobs {
			job()
			e.done <- struct{}{}
		}
	}()
	t.Cleanup(func() { close(e.jobs) })
	return e
}

// outside runs a job outside the bubble. world.mu is held.
func (e *engine) outside(job func()) {
	e.jobs <- job
	<-e.done
}

// execute runs the script on a server, at the present time, and adds to its stream.
func (e *engine) execute(n *node, keys []string, args []any) (x execution, err error) {
	args = append(slices.Clone(args), n.serverInfo(), n.replicationInfo(), n.sentinelCount(), epoch, n.group.world.now().Microseconds())
	var values []any
	e.outside(func() { values, err = e.script.Run(context.Background(), e.databases[n.number], keys, args...).Slice() })
	if err != nil {
		return x, err
	}
	x.reply, x.found, x.immortal = values[0], values[2].([]any), values[3].([]any)
	// A refusal travels as text, since go-redis 9.19 cannot read READONLY inside an array.
	if text, refused := x.reply.(string); refused {
		x.reply = refusal(text)
	}
	for _, command := range values[4].([]any) {
		n.stream, x.wrote = append(n.stream, write{command.([]any), time.Now()}), true
	}
	for _, message := range values[1].([]any) {
		pair := message.([]any)
		x.published = append(x.published, [2]string{pair[0].(string), pair[1].(string)})
	}
	return x, nil
}

// load makes a server's database what its stream says.
func (e *engine) load(n *node) (err error) {
	e.outside(func() {
		ctx, pipe := context.Background(), e.databases[n.number].Pipeline()
		pipe.FlushDB(ctx)
		for _, w := range n.stream {
			pipe.Do(ctx, w.command...)
		}
		cmds, _ := pipe.Exec(ctx) // Each command carries its own error.
		for _, cmd := range cmds {
			if !errors.Is(cmd.Err(), redis.Nil) {
				err = cmp.Or(err, cmd.Err())
			}
		}
	})
	return err
}

// productScript returns the script, as a Client first sends it.
func productScript(t *testing.T) string {
	rdb, spy := redis.NewClient(&redis.Options{Addr: startMiniredis(t)}), &scriptSpy{}
	defer rdb.Close()
	rdb.AddHook(spy)
	c, err := leasehold.New(rdb)
	require.NoError(t, err)
	_, err = c.Inspect(t.Context(), "lock")
	require.NoError(t, errors.Join(err, c.Close()))
	require.NotEmpty(t, spy.source)
	return spy.source
}

// A scriptSpy is a redis.Hook that keeps the text of the first EVAL.
type scriptSpy struct {
	onlyPipelines
	source string
}

func (s *scriptSpy) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if s.source == "" && cmds[0].Name() == "eval" {
			s.source = revealed(cmds[0].Args())[1].(string)
		}
		return next(ctx, cmds)
	}
}

// onlyPipelines is the part of a redis.Hook that leaves all but pipelines alone.
type onlyPipelines struct{}

func (onlyPipelines) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (onlyPipelines) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }
