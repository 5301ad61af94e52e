package simulation

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// virtualClock runs the product's script at the time that its last two arguments
// give, and replies with the script's reply, what it published, the keys that
// it found, and those of them that had no expiry.
//
// A key's real TTL encodes its virtual deadline, at 1,000 seconds to the
// millisecond, so the server's own rules decide which commands keep a TTL.
const virtualClock = `
local real = redis
local micros = tonumber(table.remove(ARGV))
local epoch = tonumber(table.remove(ARGV))
local NOW, SCALE = math.floor(micros / 1000), 1000000
local published, found, immortal = {}, {}, {}

for _, key in ipairs(real.call('keys', '*')) do
  local ttl = real.call('pttl', key)
  if ttl == -1 then
    immortal[#immortal + 1] = key
  elseif math.floor(ttl / SCALE) < NOW then
    real.call('del', key)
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
    return call(command, unpack(args))
  end
end

local redis = { call = virtual(real.call), pcall = virtual(real.pcall), error_reply = real.error_reply }
local function product()
`

// simEpoch is the servers' clock at the start of a run, in Unix seconds.
const simEpoch = 1_800_000_000

// A simServer runs one version of the script on a real server or on miniredis.
// It does its I/O outside the synctest bubble, whose clock stands still meanwhile.
type simServer struct {
	rdb    *redis.Client
	script *redis.Script
	mu     sync.Mutex // held from a job until its result
	jobs   chan func()
	done   chan struct{}
}

// An execution is what one script call did.
type execution struct {
	reply           any
	published       [][2]string // channel and payload
	found, immortal []any       // keys before the call: with an expiry, and without
}

func newSimServer(t *testing.T, rdb *redis.Client, source string) *simServer {
	s := &simServer{
		rdb:    rdb,
		script: redis.NewScript(virtualClock + source + "\nend\nreturn { product(), published, found, immortal }"),
		jobs:   make(chan func()),
		done:   make(chan struct{}),
	}
	go func() {
		for job := range s.jobs {
			job()
			s.done <- struct{}{}
		}
	}()
	t.Cleanup(func() { close(s.jobs) })
	return s
}

// execute runs the EVAL or EVALSHA with these arguments when the server's clock
// is at now.
func (s *simServer) execute(command []any, now time.Duration) (x execution, err error) {
	count := command[2].(int)
	keys := make([]string, count)
	for i := range keys {
		keys[i] = fmt.Sprint(command[3+i])
	}
	args := append(append([]any{}, command[3+count:]...), simEpoch, now.Microseconds())

	var values []any
	s.mu.Lock()
	s.jobs <- func() { values, err = s.script.Run(context.Background(), s.rdb, keys, args...).Slice() }
	<-s.done
	s.mu.Unlock()
	if err != nil {
		return x, err
	}
	x.reply, x.found, x.immortal = values[0], values[2].([]any), values[3].([]any)
	for _, message := range values[1].([]any) {
		pair := message.([]any)
		x.published = append(x.published, [2]string{pair[0].(string), pair[1].(string)})
	}
	return x, nil
}

// productScript returns the script, as a Client first sends it.
func productScript(t *testing.T) string {
	rdb, spy := simMiniredis(t), &scriptSpy{}
	rdb.AddHook(spy)
	c, err := leasehold.New(rdb)
	require.NoError(t, err)
	_, err = c.Inspect(t.Context(), simName)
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
