package sender

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/primary"
	"github.com/leasehold/leasehold/internal/wire"
)

const timeout = 2 * time.Second

// A distantServer is a redis.Hook that says OK to everything after a round trip.
type distantServer struct {
	roundTrip time.Duration
	pause     time.Duration // After its first few answers, it says nothing until this time.
	start     time.Time
}

func (distantServer) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (distantServer) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }

func (d distantServer) ProcessPipelineHook(redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(_ context.Context, cmds []redis.Cmder) error {
		if time.Sleep(d.roundTrip); time.Since(d.start) > 2*d.roundTrip {
			time.Sleep(d.pause - time.Since(d.start))
		}
		for _, cmd := range cmds {
			var reply any = int64(1) // The proof that there is one data set succeeds.
			if args := cmd.Args(); cmd.Name() != "del" && len(args) > 3+args[2].(int) {
				header := args[3+args[2].(int):]
				// The last may be read as a report, which is then of no use.
				replies := make([]any, (len(header)-wire.HeaderSize)/2)
				if header[0] == wire.Identify.Arg() || header[0] == (wire.Identify|wire.NoInfo).Arg() {
					replies = append(replies, nil)
				}
				reply = replies
			}
			cmd.(interface{ SetVal(any) }).SetVal(reply)
		}
		return nil
	}
}

// A timedOp is an operation whose caller waits for the timeout.
type timedOp struct {
	Message
	clock clock.Clock
	sent  clock.Instant
	done  func(took time.Duration, err error)
}

func (o *timedOp) Outgoing() *Message            { return &o.Message }
func (o *timedOp) Wanted(now clock.Instant) bool { return now.Sub(o.sent) < timeout }
func (o *timedOp) Done(a *Answer)                { o.done(o.clock.Now().Sub(o.sent), a.Err) }

// inVirtualTime gives test a way to submit operations to the server.
func inVirtualTime(t *testing.T, server distantServer, test func(submit func(*wire.Verb, func(time.Duration, error)))) {
	rdb := redis.NewClient(&redis.Options{Addr: "127.0.0.1:0"})
	defer rdb.Close()
	synctest.Test(t, func(t *testing.T) {
		server.start = time.Now()
		rdb.AddHook(server)
		c := clock.New()
		s := New(rdb, Config{Clock: c, Context: t.Context(), Timeout: timeout, Layout: wire.Native{}, Tracker: primary.NewTracker()})
		defer s.Close()
		test(func(verb *wire.Verb, done func(time.Duration, error)) {
			s.Submit(&timedOp{Message{Terms: wire.Terms{Verb: verb, Flags: wire.First}}, c, c.Now(), done})
		})
		time.Sleep(2 * timeout)
	})
}

type outcome struct {
	verb *wire.Verb
	took time.Duration
	err  error
}

func TestOverloadRefusesNewRequestsAndStarvesNoRelease(t *testing.T) {
	const callers, roundTrip, span = 20_000, 600 * time.Millisecond, 10 * time.Second
	inVirtualTime(t, distantServer{roundTrip: roundTrip}, func(submit func(*wire.Verb, func(time.Duration, error))) {
		outcomes := make(chan outcome, callers)
		send := func(verb *wire.Verb) {
			submit(verb, func(took time.Duration, err error) { outcomes <- outcome{verb, took, err} })
		}
		for range callers {
			send(wire.Take)
		}
		cycles, refused := 0, 0
		for began := time.Now(); time.Since(began) < span; {
			o := <-outcomes
			require.Less(t, o.took, timeout, "%s: %v", o.verb.Name, o.err)
			switch {
			case o.verb == wire.Release:
				require.NoError(t, o.err)
				cycles++
			case o.err == nil:
				send(wire.Release)
				continue
			default:
				require.ErrorIs(t, o.err, ErrOverloaded)
				refused++
			}
			send(wire.Take)
		}
		assert.Positive(t, refused)
		assert.Greater(t, cycles, int(span/roundTrip)*maxInFlight*usualBatch/2)
	})
}

func TestAFullBacklogRefusesOnlyNewRequests(t *testing.T) {
	inVirtualTime(t, distantServer{roundTrip: 200 * time.Millisecond}, func(submit func(*wire.Verb, func(time.Duration, error))) {
		ask := func(verb *wire.Verb) outcome {
			answered := make(chan outcome, 1)
			submit(verb, func(took time.Duration, err error) { answered <- outcome{verb, took, err} })
			return <-answered
		}
		require.NoError(t, ask(wire.Take).err)
		for range maxInFlight { // These fill the batches in flight.
			submit(wire.Take, func(time.Duration, error) {})
			synctest.Wait()
		}
		for range mostAsking {
			submit(wire.Take, func(time.Duration, error) {})
		}
		assert.Equal(t, outcome{wire.Take, refuseEvery, errFull}, ask(wire.Take))
		assert.Equal(t, outcome{wire.Release, 400*time.Millisecond - refuseEvery, nil}, ask(wire.Release))
	})
}

func TestAPauseIsNoOverload(t *testing.T) {
	const callers = 50_000
	inVirtualTime(t, distantServer{roundTrip: time.Millisecond, pause: timeout * 3 / 4}, func(submit func(*wire.Verb, func(time.Duration, error))) {
		failures := make(chan error, callers)
		for range callers {
			submit(wire.Take, func(_ time.Duration, err error) { failures <- err })
		}
		for range callers {
			require.NoError(t, <-failures)
		}
	})
}
