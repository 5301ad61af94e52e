package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
)

var continuation, columns = regexp.MustCompile(`\n +`), regexp.MustCompile(` +`)

// doctor returns the report with each finding on one line, and one space between its columns.
func doctor(t *testing.T, status int, url string, flags ...string) string {
	t.Helper()
	o := command(t, binary, append([]string{"doctor", "--redis", url}, flags...)...).run()
	require.Equal(t, status, o.status, o.stdout+o.stderr)
	assert.Empty(t, o.stderr)
	assert.NotContains(t, o.stdout, "hunter2")
	return columns.ReplaceAllString(continuation.ReplaceAllString(o.stdout, " "), " ")
}

// says checks that a line starts with each text.
func says(t *testing.T, report string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		assert.Contains(t, "\n"+report, "\n"+text)
	}
}

var trialsPass = []string{"ok lock Took", "ok hand-off A waiter had", "ok renewal A lease of 3s was renewed", "ok kinds A read-write lock"}

// userWithout makes a user on one server, and returns its part of a URL.
func userWithout(t *testing.T, server *testredis.Server, rules ...any) string {
	name := fmt.Sprintf("u%x", fmt.Sprint(rules...))
	args := append([]any{"ACL", "SETUSER", name, "on", ">hunter2", "~*", "&*", "+@all"}, rules...)
	require.NoError(t, server.Client().Do(t.Context(), args...).Err())
	return name + ":hunter2@"
}

func TestDoctorFindsNoRiskOnASoundServerAndChangesNothing(t *testing.T) {
	t.Parallel()
	server := testredis.New(t, "--appendonly", "yes", "--appendfsync", "always")
	ctx, rdb := t.Context(), server.Client()
	require.NoError(t, rdb.Set(ctx, "data", "mine", 0).Err())
	_, hold, err := clientOf(t, rdb).Mutex("job").TryLock(ctx, 0, time.Hour)
	require.NoError(t, err)
	keys, config := rdb.Keys(ctx, "*").Val(), rdb.ConfigGet(ctx, "*").Val()

	report := doctor(t, 0, server.Addr())
	says(t, report, trialsPass...)
	says(t, report, "ok topology One primary with 0 replicas", "ok commands", "note failover No replica", "ok eviction", "ok persistence",
		"Locks work here, and no risk was found.")

	for _, key := range rdb.Keys(ctx, "*").Val() {
		if !slices.Contains(keys, key) {
			assert.Contains(t, key, "lock:{leasehold-doctor:")
			ttl := rdb.PTTL(ctx, key).Val()
			assert.True(t, ttl != -1 && ttl <= time.Minute, "%s lasts %v", key, ttl)
		}
	}
	assert.Equal(t, config, rdb.ConfigGet(ctx, "*").Val())
	assert.Equal(t, "mine", rdb.Get(ctx, "data").Val())
	assert.NoError(t, hold.Unlock())
}

func TestDoctorOnACache(t *testing.T) {
	t.Parallel()
	server := testredis.New(t, "--maxmemory", "64mb", "--maxmemory-policy", "volatile-lru")
	report := doctor(t, 0, server.Addr(), "--redisson")
	says(t, report, trialsPass...)
	says(t, report, "RISK eviction The policy is volatile-lru, so a full server", "RISK persistence Nothing is saved",
		"Locks work here, but two holders are not ruled out. See: eviction, persistence.")
}

func TestDoctorWithAReplicaAndDeniedCommands(t *testing.T) {
	t.Parallel()
	pair := testredis.NewPair(t)
	says(t, doctor(t, exitUnfit, pair.Replica.Addr()), "FAIL topology This is a replica, and only a primary can grant locks. It follows "+pair.Primary.Addr())
	for _, c := range []struct {
		denied []any
		status int
		texts  []string
	}{
		{[]any{"-ping", "-config"}, 0, []string{"ok topology One primary with 1 replica,", "ok commands", "ok failover Protected, as long as", "ok eviction", "RISK persistence There is no append-only file"}},
		{[]any{"-info"}, 0, []string{"note commands INFO in a script is refused", "RISK failover Partly protected. Without INFO", "ok eviction"}},
		{[]any{"-wait", "-scan", "resetchannels"}, 0, []string{"note commands WAIT is", "note commands SCAN is", "note commands SUBSCRIBE or", "RISK failover Held locks are protected"}},
		{[]any{"-info", "-wait", "-config"}, 0, []string{"note topology One address", "RISK failover Not protected", "RISK eviction The server does not show", "RISK persistence The server does not show"}},
		{[]any{"-@scripting"}, exitUnfit, []string{"FAIL lock", "FAIL commands EVAL is refused", "Locks do not work here. See: lock, commands."}},
	} {
		t.Run(fmt.Sprint(c.denied), func(t *testing.T) {
			t.Parallel()
			report := doctor(t, c.status, userWithout(t, pair.Primary, c.denied...)+pair.Primary.Addr())
			if says(t, report, c.texts...); c.status == 0 {
				says(t, report, trialsPass...)
			}
		})
	}
}

func TestDoctorUnderSentinel(t *testing.T) {
	t.Parallel()
	sentinel := testredis.NewSentinel(t)
	url := "redis+sentinel://" + sentinel.Addrs()[0] + "?master_name=main&addr=" + sentinel.Addrs()[1]
	report := doctor(t, 0, url)
	says(t, report, trialsPass...)
	says(t, report, `ok topology The primary that sentinels call "main"`, "ok sentinels", "ok failover Protected. A new primary grants nothing for 5 s")
	says(t, doctor(t, exitUnfit, sentinel.Addrs()[0]), "FAIL topology This is a sentinel")

	// The doctor's survey is all that differs here, so the trials are not repeated.
	for _, denied := range []string{"-psubscribe", "-pubsub"} {
		user, _, _ := strings.Cut(userWithout(t, sentinel.Primary, denied), ":")
		e := examOf(t, url+"&username="+user+"&password=hunter2")
		failover := judgeFailover(e.survey(t.Context(), e.rdb.(*redis.Client)))[0]
		assert.Equal(t, risk, failover.grade, denied)
		assert.Contains(t, failover.text, "sentinels cannot be heard", denied)
	}
	e := examOf(t, sentinel.Primary.Addr())
	assert.Contains(t, e.topology(t.Context(), []server{e.survey(t.Context(), e.rdb.(*redis.Client))}).text, "will not follow a failover")
}

func examOf(t *testing.T, url string) *exam {
	s := &session{options: options{url: url, lease: time.Minute, given: map[string]bool{"redis": true}}}
	require.NoError(t, s.connect())
	t.Cleanup(s.close)
	return &exam{session: s, stem: "test:"}
}

func TestDoctorOnACluster(t *testing.T) {
	t.Parallel()
	cluster := testredis.NewCluster(t, 2, true)
	odd := cluster.Primaries[1]
	require.NoError(t, odd.Client().ConfigSet(t.Context(), "maxmemory-policy", "allkeys-lru").Err())
	report := doctor(t, 0, "redis+cluster://"+cluster.Addrs()[0])
	says(t, report, trialsPass...)
	says(t, report, "ok topology A cluster with 2 shards", "ok failover Protected. ",
		"ok eviction On "+cluster.Primaries[0].Addr(), "RISK eviction On "+odd.Addr()+": The policy is allkeys-lru")
	says(t, doctor(t, exitUnfit, odd.Addr()), "FAIL topology This is one node of a cluster")

	// A shard that is full is found, whichever it is.
	require.NoError(t, odd.Client().ConfigSet(t.Context(), "maxmemory-policy", "noeviction").Err())
	require.NoError(t, odd.Client().ConfigSet(t.Context(), "maxmemory", "1").Err())
	assert.Regexp(t, `\nFAIL lock .*OOM`, doctor(t, exitUnfit, "redis+cluster://"+cluster.Addrs()[0]))
}

func TestDoctorSeesThatTimeIsDenied(t *testing.T) {
	t.Parallel()
	server := testredis.New(t)
	e := examOf(t, userWithout(t, server, "-time")+server.Addr())
	findings := judgeCommands(e.survey(t.Context(), e.rdb.(*redis.Client)))
	require.Len(t, findings, 1)
	assert.Equal(t, note, findings[0].grade)
	assert.Contains(t, findings[0].text, "TIME in a script is refused")
}

// Two prefixes stand for an address that leads each client to other data.
func TestTheTrialsNoticeTwoHolders(t *testing.T) {
	s := newSite(t)
	trials := &trials{exam: examOf(t, s.addr), holder: s.locks, rival: clientOf(t, s.rdb, leasehold.WithPrefix("other:"))}
	_, err := trials.exclusion(t.Context())
	assert.ErrorIs(t, err, errTwoHolders)
	_, err = trials.handOff(t.Context())
	assert.ErrorIs(t, err, errTwoHolders)
}

func TestAHandOffThatTakesALeaseIsNotOK(t *testing.T) {
	for took, want := range map[time.Duration]grade{-time.Millisecond: fault, time.Millisecond: good, trialLease: note} {
		text, err := handedOff(took)
		assert.Equal(t, want, graded("hand-off", text, err).grade, took)
	}
}

// A lease of an hour is not renewed while the test runs.
func TestTheRenewalTrialNeedsARenewal(t *testing.T) {
	s := newSite(t)
	trials := &trials{exam: examOf(t, s.addr), holder: clientOf(t, s.rdb, leasehold.WithLease(time.Hour)), rival: s.locks}
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := trials.renewal(ctx)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestJudgesOfWhatNoTestServerShows(t *testing.T) {
	replicated, denied := map[string]string{"connected_slaves": "1"}, errors.New("denied")
	for _, c := range []struct {
		judge  func(server) []finding
		server server
		text   string
	}{
		{judgeFailover, server{info: replicated, redisson: true}, "Partly protected. Java"},
		{judgeFailover, server{info: replicated, redisson: true, refuses: refusals{wait: denied}}, "Not protected"},
		{judgePersistence, server{config: map[string]string{"appendonly": "yes", "appendfsync": "everysec"}}, "With appendfsync everysec"},
		{judgePersistence, server{info: map[string]string{"aof_enabled": "1"}}, "appendfsync is not shown"},
		{judgePersistence, server{config: map[string]string{"save": "60 1"}}, "only snapshots"},
	} {
		f := c.judge(c.server)[0]
		assert.Equal(t, risk, f.grade, c.text)
		assert.Contains(t, f.text, c.text)
	}
}
