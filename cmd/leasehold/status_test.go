package main

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
)

const javaOwner = "0b8f3c1e-7a52-4d0c-9e11-3f6a2b9c8d47:61"

func TestStatusOfNothing(t *testing.T) {
	s := newSite(t)
	assert.Equal(t, outcome{stdout: "no locks are held\n"}, s.do("status"))
	assert.Equal(t, outcome{stdout: "\"a\" is not held\n"}, s.do("status", "a"))
	assert.Equal(t, outcome{stdout: "[]\n"}, s.do("status", "--json"))
	assert.JSONEq(t, `[{"name":"a","key":"lock:{a}","kind":"","holders":[],"waiters":[]}]`, s.do("status", "a", "--json").stdout)
}

func TestStatusClaimsNoMoreThanItLookedAt(t *testing.T) {
	s := newSite(t)
	s.hold("stuck")
	assert.Equal(t, outcome{stdout: `no locks are held under the key prefix "stu"; for names that start with "stu", use --starts-with in place of --prefix` + "\n"},
		s.do("status", "--prefix", "stu"))
	assert.Equal(t, outcome{stdout: `no lock whose name starts with "x" is held` + "\n"}, s.do("status", "--starts-with", "x"))
	elsewhere := outcome{stdout: `"stuck" is not held under the key prefix "app:"` + "\n"}
	assert.Equal(t, elsewhere, s.do("status", "--prefix", "app:", "stuck"))
	assert.Equal(t, elsewhere, s.do("unlock", "--force", "--prefix", "app:", "stuck"))
}

func TestStatusShowsEveryKind(t *testing.T) {
	s, ctx := newSite(t), t.Context()
	s.hold("job", leasehold.Label("first"))
	go func() { _, _, _ = s.locks.Mutex("job", leasehold.Label("second")).Lock(ctx) }()
	s.awaitWaiters("job", 1)
	require.NoError(t, s.hold("kept", leasehold.MinHold(time.Hour)).Unlock())
	_, _, err := s.locks.Semaphore("pool", 5).Acquire(ctx, 2)
	require.NoError(t, err)
	_, _, err = s.locks.RWMutex("rw:r").RLock(ctx)
	require.NoError(t, err)
	_, _, err = s.locks.RWMutex("rw:w").Lock(ctx)
	require.NoError(t, err)

	host, _ := os.Hostname()
	want := strings.NewReplacer(" ", " +", "ME", regexp.QuoteMeta(host)+" +"+strconv.Itoa(os.Getpid()), "<d>", `[0-9hms.]+`, "<id>", `[0-9a-f-]{36}:\d+`).Replace(
		`^NA.E KIND STATE HOST PID LABEL DEPTH AGE LEASE OWNER
job mutex held ME first 1 <d> <d> <id>
job mutex waiting ME second - <d> - <id>
kept mutex kept ME - 1 <d> <d> <id>:kept
pool semaphore:2/5 held ME - 1 <d> <d> <id>
rw:r rwmutex:read held ME - 1 <d> <d> <id>
rw:w rwmutex:write held ME - 1 <d> <d> <id>
$`)
	assert.Regexp(t, want, s.do("status").stdout)
	assert.Regexp(t, `^NAME.*\nrw:r.*\nrw:w.*\n$`, s.do("status", "--starts-with", "rw:").stdout)

	var locks []struct {
		Name, Kind       string
		Holders, Waiters []map[string]any
	}
	require.NoError(t, json.Unmarshal([]byte(s.do("status", "job", "--json").stdout), &locks))
	require.Len(t, locks, 1)
	holder := locks[0].Holders[0]
	assert.Subset(t, holder, map[string]any{"host": host, "pid": float64(os.Getpid()), "label": "first", "depth": 1.0, "owner": s.inspect("job").Holders[0].Owner})
	assert.InDelta(t, time.Hour.Milliseconds(), holder["remaining_ms"], 120_000)
	assert.Positive(t, holder["age_ms"])
	assert.Equal(t, "second", locks[0].Waiters[0]["label"])
}

func TestNamesAndLabelsCannotInjectEscapes(t *testing.T) {
	s := newSite(t)
	const text = "é\x1b]0;x\a\r\n\t\x7f\u009b2J\u202e\U000e0041"
	name := text + "\x9b\xff"
	s.hold(name, leasehold.Label(text))

	var locks []lockJSON
	asJSON := s.do("status", "--json")
	require.NoError(t, json.Unmarshal([]byte(asJSON.stdout), &locks))
	assert.Equal(t, name, string(locks[0].NameBytes))
	assert.Equal(t, text, locks[0].Holders[0].Label)
	assert.Regexp(t, `^[ -~é\n]+$`, asJSON.stdout)

	for _, c := range []struct {
		outcome
		lines int
	}{
		{s.do("status"), 2},
		{s.do("run", name, "--", self, "play", "echo", "0"), 1},
		{s.do("unlock", "--force", name), 1},
		{s.do("status", name), 1},
	} {
		assert.Regexp(t, fmt.Sprintf(`^([ -~é]+\n){%d}$`, c.lines), c.stdout+c.stderr)
		assert.Contains(t, c.stdout+c.stderr, strconv.Quote(name))
	}
}

func TestUnlockSaysWhose(t *testing.T) {
	s := newSite(t)
	hold := s.hold("job", leasehold.Label("nightly"))
	holder := s.inspect("job").Holders[0]
	s.do("unlock", "--force", "job", "--owner", javaOwner).requireOneLine(t, exitOtherOwner, "nothing was broken")
	require.Len(t, s.inspect("job").Holders, 1)

	o := s.do("unlock", "job", "--force")
	assert.Zero(t, o.status)
	assert.Regexp(t, fmt.Sprintf(`^broke "job": pid %d on %s \("nightly", held for \S+, owner %s\)\n$`, os.Getpid(), holder.Host, holder.Owner), o.stdout)
	require.ErrorIs(t, hold.Unlock(), leasehold.ErrLost)
	assert.Equal(t, outcome{stdout: "\"job\" is not held\n"}, s.do("unlock", "--force", "job"))
}

func TestUnlockSharedLock(t *testing.T) {
	s := newSite(t)
	pool := s.locks.Semaphore("pool", 3)
	for range 3 {
		_, _, err := pool.Acquire(t.Context(), 1)
		require.NoError(t, err)
	}
	holders := s.inspect("pool").Holders
	assert.Regexp(t, `^broke .*`+holders[1].Owner+`\)\n$`, s.do("unlock", "--force", "pool", "--owner", holders[1].Owner).stdout)

	// The waiter gets in between the two breaks, and keeps its permits.
	go func() { _, _, _ = pool.Acquire(t.Context(), 2) }()
	s.awaitWaiters("pool", 1)
	waiter := s.inspect("pool").Waiters[0].Owner
	assert.Regexp(t, `^broke .*`+holders[0].Owner+`\)\nbroke .*`+holders[2].Owner+`\)\n$`, s.do("unlock", "--force", "pool").stdout)
	left := s.inspect("pool").Holders
	require.Len(t, left, 1)
	assert.Equal(t, waiter, left[0].Owner)
}

func TestJavaHolder(t *testing.T) {
	s := newSite(t)
	require.NoError(t, s.rdb.HSet(t.Context(), "job", javaOwner, 2).Err())
	assert.Regexp(t, `\njob +mutex +held +- +- +- +2 +- +forever +`+javaOwner, s.do("status", "--redisson").stdout)
	assert.Equal(t, outcome{stdout: `broke "job": owner ` + javaOwner + "\n"}, s.do("unlock", "--force", "--redisson", "job"))
	assert.Zero(t, s.rdb.Exists(t.Context(), "job").Val())
}

func TestUsersKeysAreLeftAlone(t *testing.T) {
	s := newSite(t)
	require.NoError(t, s.rdb.HSet(t.Context(), "user", "name", "Ada").Err())
	s.do("unlock", "--force", "--redisson", "user").requireOneLine(t, exitInvalid, "not a lock")
	s.do("run", "--redisson", "user", "--", self, "play", "echo", "0").requireOneLine(t, exitInvalid, "not a lock")
	assert.Equal(t, map[string]string{"name": "Ada"}, s.rdb.HGetAll(t.Context(), "user").Val())
}
