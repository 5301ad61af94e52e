package leasehold

import (
	"cmp"
	"embed"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/sender"
)

//go:embed lua/*.lua
var luaFiles embed.FS

// script joins the files of lua/, each after those that it uses.
var script = sync.OnceValue(func() sender.Script {
	var source strings.Builder
	for _, name := range []string{"plain", "common", "shares", "owner", "queue", "manage", "redisson", "latch", "replicas", "dispatch"} {
		text, err := luaFiles.ReadFile("lua/" + name + ".lua")
		if err != nil {
			panic(err)
		}
		source.Write(text)
	}
	return sender.Script{Source: source.String(), Digest: redis.NewScript(source.String()).Hash()}
})

// placeLease is how long a waiter's place, and its reservation, outlast its
// last check-in. It is PLACE in lua/queue.lua.
const placeLease = 3 * time.Second

// A verb is a function of the script.
type verb string

const (
	verbTake      verb = "take"
	verbRenew     verb = "renew"
	verbRelease   verb = "release"
	verbDepth     verb = "depth"
	verbResume    verb = "resume"
	verbPeek      verb = "peek"
	verbForce     verb = "force"
	verbInspect   verb = "inspect"
	verbLatchSet  verb = "latchset"
	verbLatchDown verb = "latchdown"
	verbLatchRead verb = "latchread"
)

// A flag is a letter of the terms, by its place in flagLetters.
type flag uint8

const flagLetters = "1qftab"

const (
	flagFirst     flag = 1 << iota // the owner's first request, which alone may create it
	flagQueue                      // take a place if the lock is busy
	flagFenced                     // give the owner a token
	flagTombstone                  // refuse a first request that is still on its way
	flagAnnounce                   // wake the waiters of a lock without a queue
	flagBare                       // the owner has no record to delete
)

// terms are what an operation says besides its key and owner. Many operations
// of a batch have the same terms, and both sides work on those only once.
type terms struct {
	verb         verb
	kind         Kind
	size, weight int64
	ttl          time.Duration
	flags        flag
	seq, depth   int32
	label        string
	other        string // "<owner>=<token>", which a resume replaces
}

// acked reports whether the operation's success is something to rely on, which
// replicas must therefore have.
func (t *terms) acked() bool {
	switch t.verb {
	case verbTake, verbResume, verbLatchSet, verbLatchDown:
		return true
	case verbRenew, verbDepth:
		return t.ttl > 0
	default:
		return false
	}
}

// text is what parse reads in lua/dispatch.lua. Only Redisson's locks have a
// base and a channel.
func (t *terms) text(base, channel string) string {
	b := append(make([]byte, 0, 96), t.verb...)
	number := func(separator byte, n int64) { b = strconv.AppendInt(append(b, separator), n, 10) }
	number(' ', int64((t.ttl+time.Millisecond-1)/time.Millisecond))
	number(' ', t.weight)
	b = append(append(b, ' '), t.kind...)
	number(':', t.size)
	b = append(b, " -"...)
	for i := range flagLetters {
		if t.flags&(1<<i) != 0 {
			b = append(b, flagLetters[i])
		}
	}
	if t.seq == 0 && t.other == "" && base == "" && t.label == "" {
		return string(b)
	}
	number(' ', int64(t.seq))
	number(' ', int64(t.depth))
	b = append(append(b, ' '), t.other...)
	number(' ', int64(len(base)))
	number(' ', int64(len(channel)))
	return string(b) + " " + base + channel + t.label
}

// The modes of a script call.
const (
	modeProbe     = 1 // report on replication
	modeCrowded   = 2 // leave the records of plain grants for later
	modeProbePast = 3 // report, and say how long a replica has been missing
)

// traffic tells when records are worth saving: in a batch of 16 operations, or
// after 256 that came at more than 5,000 a second.
type traffic struct{ busyUntil atomic.Int64 }

func (t *traffic) heavy(now instant, batch int) bool {
	const each, burst = 200 * time.Microsecond, 256
	// A leaky bucket. Races between senders only blur it.
	level := max(instant(t.busyUntil.Load()).sub(now), 0) + time.Duration(batch)*each
	t.busyUntil.Store(int64(now.add(min(level, 2*burst*each))))
	return level >= burst*each || batch >= 16
}

// encode writes a batch as lua/dispatch.lua reads it.
func (c *Client) encode(args []any, batch []*request, probe sender.Probe, split bool) []any {
	// On a cluster, a second key that never exists makes Redis refuse the call
	// while the slot migrates, when the lock's keys may be on two nodes.
	if first := batch[0].call; split && first.verb != verbRenew {
		args = append(args, 2, first.key, cmp.Or(c.redissonBase(first.key), first.key)+":-")
	} else {
		args = append(args, len(batch))
		for _, r := range batch {
			args = append(args, r.call.key)
		}
	}
	now, mode := c.now(), 0
	crowded := c.queued && c.traffic.heavy(now, len(batch))
	switch {
	case probe == sender.ProbeNow:
		mode = modeProbe
	case probe == sender.ProbePast:
		mode = modeProbePast
	case crowded:
		mode = modeCrowded
	}
	args = append(args, mode, now.stamp(), c.prefix, c.process)

	type known struct {
		terms *terms
		text  any
	}
	recent := make([]known, 0, 8)
	for _, r := range batch {
		k := r.call
		t := r.terms()
		var text any
		if c.redisson {
			text = t.text(c.redissonBase(k.key), redissonChannel(k.key, k.kind))
		} else if i := slices.IndexFunc(recent, func(seen known) bool { return *seen.terms == *t }); i >= 0 {
			text = recent[i].text
		} else {
			text = t.text("", "")
			recent = append(recent[:min(len(recent), cap(recent)-1)], known{t, text})
		}
		args = append(args, k.id, text)
	}
	return args
}

// A code is the script's answer to an operation that did not fail.
type code int64

const (
	codeOK   code = 1 + iota
	codeGone      // no such owner, lock or latch
	codeBusy
	codeBare // codeOK, for a grant whose record is still to be written
)

// A reply is the outcome of an operation. The verb gives a, b and texts their
// meaning.
type reply struct {
	code  code
	a, b  int64
	texts []string
	err   error
	sent  instant // of the transmission that it answers
	// twinned is set if another server may have the request too: a replica, or
	// one that got an earlier transmission.
	twinned bool
	// split is set if a quorum's servers name owners, and no majority the same
	// one. If unheld is too, the servers that have not answered cannot make one.
	split, unheld bool
	bare          bool
}

// holder is the owner that a refused take names, or the first that a peek or an inspect does.
func (r reply) holder() string {
	switch {
	case r.code == codeBusy && len(r.texts) > 0:
		return r.texts[0]
	case len(r.texts) > 1:
		return r.texts[1]
	}
	return ""
}

func decode(value any) (r reply) {
	switch v := value.(type) {
	case int64:
		if r.code = code(v); r.code == codeBare {
			r.code, r.bare = codeOK, true
		}
	case string:
		r.err = scriptError(v)
	case []any:
		numbers := [...]*int64{(*int64)(&r.code), &r.a, &r.b}
		for i, item := range v {
			if text, ok := item.(string); ok {
				r.texts = append(r.texts, text)
			} else if i < len(numbers) {
				*numbers[i], _ = item.(int64)
			}
		}
	}
	if r.err == nil && (r.code < codeOK || r.code > codeBusy) {
		r.err = &outage{cause: fmt.Errorf("unexpected reply %v", value), lasting: true}
	}
	return r
}

// scriptError reads the text with which one operation failed.
func scriptError(text string) error {
	if shape, ok := strings.CutPrefix(text, "SHAPE "); ok {
		return errShape(shape)
	}
	if strings.Contains(text, "WRONGTYPE") {
		return errNotALock
	}
	return unavailable(errors.New(text))
}

func parseShape(shape string) (Kind, int64) {
	kind, digits, _ := strings.Cut(shape, ":")
	size, _ := strconv.ParseInt(digits, 10, 64) // 0 if there is none
	return Kind(kind), size
}

func errShape(shape string) error {
	kind, size := parseShape(shape)
	if kind == KindSemaphore {
		return invalid("the name is in use as a semaphore of size %d; use that kind and size, or another name", size)
	}
	return invalid("the name is in use as a %s; use that kind, or another name", kind)
}

// lastingSigns mark the refusals that waiting cannot mend, as the supported
// servers word them.
var lastingSigns = []string{
	"NOAUTH", "WRONGPASS", "NOPERM", "ERR AUTH", "invalid password", "DENIED", "DB index",
	"ACL failure", "user executing the script", "unknown command",
}

func unavailable(cause error) error {
	text := cause.Error()
	lasting := slices.ContainsFunc(lastingSigns, func(sign string) bool { return strings.Contains(text, sign) })
	return &outage{cause: cause, lasting: lasting || errors.Is(cause, redis.ErrClosed)}
}

// A notice is a message to a waiter: "<owner> offer <stamp> <token>", or
// "<owner> look <milliseconds> 0".
type notice struct {
	owner string
	offer bool
	n     int64
	token int64
}

func parseNotice(payload string) (n notice, ok bool) {
	words := strings.Split(payload, " ")
	if len(words) != 4 {
		return n, false
	}
	var errN, errToken error
	n.owner, n.offer = words[0], words[1] == "offer"
	n.n, errN = strconv.ParseInt(words[2], 10, 64)
	n.token, errToken = strconv.ParseInt(words[3], 10, 64)
	return n, errN == nil && errToken == nil
}
