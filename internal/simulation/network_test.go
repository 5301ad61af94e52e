package simulation

import (
	"bufio"
	"context"
	"encoding"
	"fmt"
	"hash/fnv"
	"io"
	"math/rand/v2"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/alicebob/miniredis/v2/proto"
	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/clock"
	"github.com/leasehold/leasehold/internal/wire"
)

// simLongestDelay bounds how long a request or a message is on its way. The
// protocol assumes less than a tombstone's minute.
const simLongestDelay = 6 * time.Second

const simOutage = 3500 * time.Millisecond

var simOwner = regexp.MustCompile(`[0-9a-f-]{36}:\d+`)

// simNumber returns the number of an owner, or 0 for "".
func simNumber(owner string) int {
	_, digits, _ := strings.Cut(owner, ":")
	n, _ := strconv.Atoi(digits)
	return n
}

// A simLink is one Client's network. Script calls reach it through a go-redis
// hook, and Pub/Sub through an in-memory connection.
//
// The fate of a transmission depends only on the seed, the link and the time.
// It is therefore the same in whatever order goroutines happen to run.
type simLink struct {
	onlyPipelines
	world  *simWorld
	index  int
	client *leasehold.Client
	clock  clock.Clock // It reads the same as the Client's.

	mu       sync.Mutex    // guards the rest
	owner    string        // the newest that the Client has named
	sentAt   time.Time     // of the latest transmission
	together int           // owners named at that instant
	ranAt    time.Duration // by the server's clock, of the request last answered
	heardAt  time.Time     // when that answer came
	channel  string
	inbox    net.Conn
	cutUntil time.Time
}

// A simFate is what becomes of one transmission.
type simFate struct {
	runs   []time.Duration // when copies of it reach the server
	answer time.Duration   // when the Client hears
	fails  bool            // what it hears is that the connection broke
}

func (l *simLink) dice(salt string) *rand.Rand {
	h := fnv.New64a()
	fmt.Fprint(h, l.index, l.world.elapsed().Microseconds(), salt)
	return rand.New(rand.NewPCG(l.world.seed, h.Sum64()))
}

// cut reports whether the link is in an outage, which lasts long enough for
// places and leases to lapse.
func (l *simLink) cut() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	window := (l.world.elapsed() + time.Duration(l.index)*700*time.Millisecond) / simOutage
	return time.Now().Before(l.cutUntil) || rand.New(rand.NewPCG(l.world.seed, uint64(window)<<8|uint64(l.index))).Float64() < l.world.faults/2
}

// simUpTo returns a delay of whole microseconds, more often short than long.
func simUpTo(r *rand.Rand, most time.Duration) time.Duration {
	f := r.Float64()
	return time.Duration(f*f*float64(most)).Truncate(time.Microsecond) + 20*time.Microsecond
}

func (l *simLink) fate(spared bool) simFate {
	r, w := l.dice("request"), l.world
	there, back := simUpTo(r, w.latency), simUpTo(r, w.latency)
	late := simUpTo(r, simLongestDelay)
	switch roll := r.Float64() / w.faults; {
	case spared || roll >= 1 && !l.cut():
		return simFate{runs: []time.Duration{there}, answer: there + back}
	case l.cut():
		w.count("requests dropped")
		return simFate{answer: 5 * time.Second, fails: true}
	case roll < 0.1:
		w.count("requests dropped")
		return simFate{answer: back, fails: true}
	case roll < 0.25:
		w.count("replies dropped")
		return simFate{runs: []time.Duration{there}, answer: there + back, fails: true}
	case roll < 0.65:
		w.count("requests overtaken")
		return simFate{runs: []time.Duration{late}, answer: back, fails: true}
	case roll < 0.8:
		w.count("requests repeated")
		return simFate{runs: []time.Duration{there, there + late}, answer: there + back, fails: true}
	case roll < 0.9:
		w.count("requests delayed")
		return simFate{runs: []time.Duration{late}, answer: late + back}
	}
	w.count("replies delayed")
	return simFate{runs: []time.Duration{there}, answer: there + late}
}

// transmit carries one script call, and returns when the Client hears of it.
func (l *simLink) transmit(command []any) (any, error) {
	w := l.world
	text := fmt.Sprintln(command[2:]...)
	owners, sent := simOwner.FindAllString(text, -1), time.Now()
	isRelease := slices.Contains(strings.Fields(text), wire.Release.Name)
	if !isRelease {
		owners = owners[:1] // a resume also names the owner that it replaces
	}
	l.mu.Lock()
	if newest := owners[len(owners)-1]; simNumber(newest) > simNumber(l.owner) {
		l.owner = newest
	}
	if !sent.Equal(l.sentAt) {
		l.sentAt, l.together = sent, 0
	}
	l.together += len(owners)
	l.mu.Unlock()

	// A lapsed waiter releases one owner and asks with the next in one instant.
	// Whether those share a batch is up to the scheduler, so they are spared and
	// run in that order either way.
	time.Sleep(time.Nanosecond)
	l.mu.Lock()
	spared := l.together > 1
	l.mu.Unlock()
	fate := l.fate(spared)

	var (
		reply any
		ranAt time.Duration
		ran   = make(chan struct{}, len(fate.runs))
	)
	// The nanoseconds keep the events of different links and owners apart.
	origin := sent.Truncate(time.Microsecond).Add(time.Duration(100*l.index + 1))
	for _, delay := range fate.runs {
		time.AfterFunc(time.Until(origin.Add(delay+time.Duration(simNumber(owners[0])%90))), func() {
			value, at := w.run(command, owners[0], isRelease)
			if !fate.fails {
				reply, ranAt = value, at
			}
			ran <- struct{}{}
		})
	}
	time.Sleep(time.Until(origin.Add(fate.answer + 95)))
	if fate.fails {
		return nil, io.ErrUnexpectedEOF
	}
	<-ran
	l.mu.Lock()
	l.ranAt, l.heardAt = ranAt, time.Now()
	l.mu.Unlock()
	return reply, nil
}

// publish sends a message on its way, if this link listens on the channel.
func (l *simLink) publish(channel, payload string) {
	l.mu.Lock()
	listens := l.channel == channel
	l.mu.Unlock()
	if !listens {
		return
	}
	w, r := l.world, l.dice(payload[min(36, len(payload)):]) // without the random uuid
	delays := []time.Duration{simUpTo(r, w.latency)}
	switch roll := r.Float64() / w.faults / 2; {
	case roll < 0.25:
		w.count("messages dropped")
		delays = nil
	case roll < 0.75:
		w.count("messages delayed")
		delays[0] = simUpTo(r, simLongestDelay)
	case roll < 1:
		w.count("messages repeated")
		delays = append(delays, simUpTo(r, simLongestDelay))
	}
	// The worst moment for an outage is between an offer and its claim.
	cuts := strings.Contains(payload, " offer ") && r.Float64() < w.faults
	for _, delay := range delays {
		time.AfterFunc(time.Until(time.Now().Truncate(time.Microsecond).Add(delay+time.Duration(100*l.index+98))), func() {
			l.mu.Lock()
			inbox := l.inbox
			if cuts {
				l.cutUntil = time.Now().Add(simOutage)
			}
			l.mu.Unlock()
			// A connection that has closed loses the message.
			_, _ = io.WriteString(inbox, proto.Strings("message", channel, w.arriving(l, payload)))
		})
	}
}

// ProcessPipelineHook implements redis.Hook.
func (l *simLink) ProcessPipelineHook(redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(_ context.Context, cmds []redis.Cmder) error {
		if !strings.HasPrefix(cmds[0].Name(), "eval") {
			return io.ErrUnexpectedEOF
		}
		var failure error
		for _, cmd := range cmds {
			var reply any = int64(1) // The proof that there is one data set succeeds.
			if args := cmd.Args(); cmd.Name() != "del" && args[2] != 64 && failure == nil {
				reply, failure = l.transmit(revealed(args))
			}
			cmd.(interface{ SetVal(any) }).SetVal(reply)
			cmd.SetErr(failure)
		}
		return failure
	}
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

// dial serves Pub/Sub, which alone gets as far as a connection.
func (l *simLink) dial(context.Context, string, string) (net.Conn, error) {
	near, far := net.Pipe()
	go func() {
		for reader := bufio.NewReader(far); ; {
			raw, err := proto.Read(reader)
			if err != nil {
				return
			}
			answer := proto.Error("ERR unknown command")
			switch words, _ := proto.ReadStrings(raw); words[0] {
			case "ping":
				answer = proto.Strings("pong", "")
			case "subscribe":
				l.mu.Lock()
				l.channel, l.inbox = words[1], far
				l.mu.Unlock()
				answer = proto.Array(proto.String("subscribe"), proto.String(words[1]), proto.Int(1))
			}
			_, _ = io.WriteString(far, answer) // the next read sees any failure
		}
	}()
	return near, nil
}
