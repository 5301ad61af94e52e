package contract

import (
	"bufio"
	"context"
	"encoding"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

// The script has the commonest operations on a mutex in two places: lua/first.lua and
// lua/second.lua, for speed, and the general path. Each story here is played once through each, and
// must leave the same keys, values and expiries after every step.
func TestTheFirstPassLeavesWhatTheGeneralPathDoes(t *testing.T) {
	t.Parallel()
	cycle := func(wait time.Duration, opts ...leasehold.LockOption) func(*play) {
		return func(p *play) {
			var h *leasehold.Hold
			p.shortcut("take", func() { h = p.lock(p.c, opts...).start(p.t.Context(), wait, longLease).granted().hold })
			p.shortcut("release", func() { require.NoError(p.t, h.Unlock()) })
		}
	}
	for name, story := range map[string]func(*play){
		"no wait": cycle(0),
		"a wait":  cycle(leasehold.Forever),
		"a label": cycle(0, leasehold.Label("0 0  %1 -q\nsecond line")),
		"a repeated take": func(p *play) {
			l := p.lock(p.c)
			p.hook.repeatTakes = true
			_, h := l.hold(longLease)
			p.look("taken")
			l.release(h)
			p.look("released")
		},
		"busy": func(p *play) {
			l := p.lock(p.c)
			l.hold(longLease)
			p.shortcut("refusal", l.isBusy)
		},
		"a waiter": func(p *play) {
			l := p.lock(p.c)
			_, h := l.hold(longLease)
			var waiter *attempt
			p.shortcut("join", func() { waiter = p.lock(p.c, leasehold.Label("next")).queueIn(p.t.Context(), longLease) })
			p.shortcut("check-in", func() {
				record := p.matching((*redis.Client).Keys)
				before := p.rdb.MGet(p.t.Context(), record...).Val()
				eventually(p.t, "the waiter checks in", func() bool { return !slices.Equal(before, p.rdb.MGet(p.t.Context(), record...).Val()) })
			})
			ctx, cancel := context.WithCancel(p.t.Context())
			quitter, keys := l.queueIn(ctx, longLease), len(p.storedKeys())
			p.shortcut("giving up", func() {
				cancel()
				quitter.failed(context.Canceled)
				eventually(p.t, "its record is gone", func() bool { return len(p.storedKeys()) < keys })
			})
			p.shortcut("hand-off", func() {
				l.release(h)
				next := waiter.granted().hold
				eventually(p.t, "the lease starts", func() bool { return time.Until(next.Until()) > placeLease })
			})
			p.shortcut("release", waiter.release)
		},
		"a stale release": func(p *play) {
			l := p.lock(p.c)
			_, h := l.hold(longLease)
			l.vanish()
			l.hold(longLease)
			requireOnly(p.t, l.Unlock(h), leasehold.ErrLost)
			p.look("refused")
		},
		"a key that is not a lock": func(p *play) {
			l := p.lock(p.c)
			require.NoError(p.t, p.rdb.Set(p.t.Context(), l.keys[0], "data", 0).Err())
			_ = l.fails(p.t.Context(), 0, longLease, leasehold.ErrInvalid)
			p.look("refused")
		},
		"a crowded batch": func(p *play) {
			l := p.as(asMany).lock(p.c, leasehold.Label("many"))
			p.shortcut("take and release", func() { l.isFree() })
			_, h := l.hold(longLease)
			eventually(p.t, "each name has a record", func() bool { return len(p.storedKeys()) == 2*len(l.keys) })
			p.look("taken")
			// A record that is written late counts as the owner's first change of depth.
			for key, value := range p.states["taken"] {
				p.states["taken"][key] = strings.Replace(value, "h 0 1 ", "h 0 0 ", 1)
			}
			p.shortcut("release", func() { l.release(h) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			first, general := newPlay(t, false), newPlay(t, true)
			story(first)
			story(general)
			require.Equal(t, general.states, first.states)
			for step, commands := range first.commands {
				require.NotEqual(t, general.commands[step], commands, "%s went the same way both times", step)
			}
		})
	}
}

// A play is one run of a story, on a server of its own.
type play struct {
	scene
	c     *leasehold.Client
	hook  *pathHook
	began time.Time
	// states has every key after each step, and commands what the script ran in it.
	states   map[string]map[string]string
	commands map[string]map[string]bool
}

func newPlay(t *testing.T, general bool) *play {
	e, _ := privateEnv(t)
	e.prefix = "t:"
	p := &play{
		scene: scene{e, asMutex}, hook: &pathHook{general: general}, began: time.Now(),
		states: map[string]map[string]string{}, commands: map[string]map[string]bool{},
	}
	rdbs := e.connect()
	rdbs[0].AddHook(p.hook)
	p.c = e.clientOn(rdbs, withPatience, signalWaits)
	return p
}

var (
	clientID = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`)
	// A record has the sender's clock, which matters only for a waiter, and then
	// the server's.
	recordTimes = regexp.MustCompile(`\d+ (\d{13})\b`)
	digits      = regexp.MustCompile(`\d+`)
)

// look notes every key, without what differs from one run to the next.
func (p *play) look(step string) {
	ctx, state := p.t.Context(), map[string]string{}
	for _, key := range p.storedKeys() {
		kind := p.rdb.Type(ctx, key).Val()
		var value string
		switch kind {
		case "hash":
			value = fmt.Sprint(p.rdb.HGetAll(ctx, key).Val())
		case "string":
			value = p.rdb.Get(ctx, key).Val()
		case "zset":
			value = fmt.Sprint(p.rdb.ZRange(ctx, key, 0, -1).Val())
		}
		if times := recordTimes.FindStringSubmatch(value); times != nil {
			since, err := strconv.ParseInt(times[1], 10, 64)
			require.NoError(p.t, err)
			require.WithinRange(p.t, time.UnixMilli(since), p.began.Truncate(time.Millisecond), time.Now())
			value = strings.Replace(value, times[0], "<times>", 1)
		}
		expiry := "never"
		if ttl := p.rdb.PTTL(ctx, key).Val(); ttl > 0 {
			expiry = ttl.Round(time.Minute).String()
		}
		state[clientID.ReplaceAllString(key, "<id>")] = fmt.Sprintf("%s %s, expires %s", kind, clientID.ReplaceAllString(value, "<id>"), expiry)
	}
	p.states[step] = state
}

// shortcut runs a step that the first or the second pass is meant to handle. It notes each pair
// of commands that the script ran in a row, which shows the path that it took.
func (p *play) shortcut(step string, run func()) {
	conn, err := net.Dial("tcp", p.addrs[0])
	require.NoError(p.t, err)
	defer conn.Close()
	require.NoError(p.t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = conn.Write([]byte("MONITOR\r\n"))
	require.NoError(p.t, err)
	lines := bufio.NewScanner(conn)
	lines.Buffer(nil, 1<<20) // one line has the whole script
	require.True(p.t, lines.Scan())

	run()
	const end = "the step is over"
	require.NoError(p.t, p.rdb.Echo(p.t.Context(), end).Err())
	pairs, previous := map[string]bool{}, ""
	for lines.Scan() && !strings.Contains(lines.Text(), end) {
		_, command, _ := strings.Cut(lines.Text(), " lua] ")
		if !strings.Contains(command, p.prefix) {
			continue
		}
		command = digits.ReplaceAllString(clientID.ReplaceAllString(command, ""), "")
		pairs[previous+" then "+command], previous = true, command
	}
	require.NoError(p.t, lines.Err())
	require.NotEmpty(p.t, pairs)
	p.commands[step] = pairs
	p.look(step)
}

// A pathHook changes script calls on their way to Redis.
type pathHook struct {
	// general doubles the dash that starts an operation's flags. The general
	// parser ignores that, and the first pass no longer knows the operation.
	general bool
	// repeatTakes sends each take twice, as a client does whose reply is lost.
	repeatTakes bool
}

var termsUpToFlags = regexp.MustCompile(`^(take|release) \d+ \d+ \S+ -`)

func (h *pathHook) alter(cmds ...redis.Cmder) (again bool) {
	for _, cmd := range cmds {
		for i, arg := range cmd.Args() {
			text, _ := arg.(string)
			if hidden, ok := arg.(encoding.BinaryMarshaler); ok { // Terms with a label are hidden from tracing.
				bytes, _ := hidden.MarshalBinary()
				text = string(bytes)
			}
			if termsUpToFlags.MatchString(text) {
				again = again || h.repeatTakes && strings.HasPrefix(text, "take")
				if h.general {
					cmd.Args()[i] = termsUpToFlags.ReplaceAllString(text, "$0-")
				}
			}
		}
	}
	return again
}

func (h *pathHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h *pathHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if h.alter(cmd) {
			_ = next(ctx, cmd) // its reply is the lost one
		}
		return next(ctx, cmd)
	}
}

func (h *pathHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		if h.alter(cmds...) {
			_ = next(ctx, cmds) // its replies are the lost ones
		}
		return next(ctx, cmds)
	}
}
