package simulation

import (
	"cmp"
	"errors"
	"flag"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
	"github.com/leasehold/leasehold/internal/wire"
)

var (
	simFirst = flag.Uint64("property.first", 0, "the first seed of TestProperty")
	simSeeds = flag.Uint64("property.seeds", 0, "how many seeds TestProperty plays, if not the usual number")
	simTrace = flag.Bool("property.trace", false, "add each script call to the history of a failed seed")
)

func simMiniredis(t *testing.T) *redis.Client {
	rdb := redis.NewClient(&redis.Options{Addr: miniredis.RunT(t).Addr()})
	t.Cleanup(func() { _ = rdb.Close() })
	return rdb
}

func simRedis(t *testing.T) *redis.Client { return testredis.New(t).Client() }

// simFastest prefers a real server, which runs Lua several times faster.
func simFastest(t *testing.T) *redis.Client {
	server, err := testredis.Start()
	if errors.Is(err, testredis.ErrNoBinary) {
		return simMiniredis(t)
	}
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server.Client()
}

func simUnchanged(_ *simLink, payload string) string { return payload }

// simMostSeeds bounds a search for something that a few dozen seeds should show.
const simMostSeeds = 300

// simCoverage is what the runs on each server must have met between them.
var simCoverage = []string{
	"acquire: ok", "acquire: " + leasehold.ErrBusy.Error(), "acquire: context canceled", "unlock: ok", "unlock: lost",
	"extend: ok", "re-enter: ok", "resume: ok", "tokens", "seats kept", "releases", "starts on an offer", "bare grants seen",
	"requests dropped", "requests overtaken", "requests repeated", "replies dropped", "replies delayed",
	"messages dropped", "messages delayed", "messages repeated",
}

func TestProperty(t *testing.T) {
	for _, backend := range []struct {
		name  string
		start func(*testing.T) *redis.Client
		seeds uint64
	}{{"miniredis", simMiniredis, 12}, {"redis", simRedis, 90}} {
		t.Run(backend.name, func(t *testing.T) {
			server := newSimServer(t, backend.start(t), productScript(t))
			counts, unmet := map[string]int{}, slices.Clone(simCoverage)
			for n := uint64(0); n < cmp.Or(*simSeeds, backend.seeds) || *simSeeds == 0 && len(unmet) > 0; n++ {
				require.True(t, n < simMostSeeds || n < *simSeeds, "no run had any of %q", unmet)
				seed := *simFirst + n
				log := simulate(t, server, seed, simUnchanged)
				require.Empty(t, log.broken, "to replay: go test ./internal/simulation -run '^TestProperty$/^%s$' -property.first=%d -property.seeds=1 -property.trace\n%s",
					backend.name, seed, strings.Join(log.history, "\n"))
				for what, times := range log.counts {
					counts[what] += times
				}
				unmet = slices.DeleteFunc(unmet, func(what string) bool { return counts[what] > 0 })
			}
			for _, what := range slices.Sorted(maps.Keys(counts)) {
				t.Logf("%7d %s", counts[what], what)
			}
		})
	}
}

func TestPropertyRunsAreRepeatable(t *testing.T) {
	server := newSimServer(t, simFastest(t), productScript(t))
	for seed := range max(*simSeeds, 3) {
		first := simulate(t, server, seed, simUnchanged)
		require.Equal(t, first.history, simulate(t, server, seed, simUnchanged).history, "seed %d", seed)
	}
}

// Each case breaks one rule of the protocol, and the runs must show the harm.
func TestPropertyCatchesBrokenRules(t *testing.T) {
	rdb := simFastest(t)
	offer := regexp.MustCompile(`offer \d+`)
	for _, c := range []struct {
		name     string
		from, to string // every match in the script is replaced
		arriving func(*simLink, string) string
		harm     simRule
	}{
		{name: "a renewal lowers the expiry", from: `left > t\.ttl and`, to: `t.ttl == 0 and`, harm: ruleExclusion},
		{name: "a release leaves no tombstone", from: `if t\.tombstone then`, to: `if false then`, harm: ruleEnded},
		{name: "a later request creates an owner", from: `\bt\.first\b`, to: `true`, harm: ruleEnded},
		{name: "a hand-over leaves no tombstone", from: `retire\(previous\)`, to: `call('del', base .. ':' .. previous)`, harm: ruleEnded},
		{name: "a release frees whoever holds", from: `'hdel', key, (id|owner)\) == 1`, to: `'del', key) == 1`, harm: ruleExclusion},
		{name: "a request fits whatever its weight", from: `lock\.used \+ claim\.weight`, to: `lock.used + 1`, harm: ruleExclusion},
		{name: "an old depth overwrites a newer one", from: `tonumber\(record\.seq\) > tonumber\(t\.seq\)`, to: `false`, harm: ruleDepth},
		{name: "a release ignores MinHold", from: `if held and t\.ttl > 0 then`, to: `if false then`, harm: ruleMinHold},
		{name: "a reservation gets no new token", from: `record\.token = fence\(\)`, to: `record.token = '1'`, harm: ruleTokens},
		{name: "the queue has no expiry", from: `call\('pexpire', queueKey, PLACE\)`, to: ``, harm: ruleExpiry},
		{name: "an offer counts from its arrival", harm: ruleExclusion, arriving: func(l *simLink, payload string) string {
			return offer.ReplaceAllString(payload, "offer "+wire.Stamp(l.clock.Now()))
		}},
	} {
		t.Run(c.name, func(t *testing.T) {
			source, arriving := productScript(t), c.arriving
			if arriving == nil {
				require.Regexp(t, c.from, source, "the rule has been rewritten, so rewrite its mutation")
				source, arriving = regexp.MustCompile(c.from).ReplaceAllLiteralString(source, c.to), simUnchanged
			}
			server := newSimServer(t, rdb, source)
			for seed := range uint64(simMostSeeds) {
				if violation, found := simulate(t, server, seed, arriving).broken[c.harm]; found {
					t.Logf("seed %d: %s", seed, violation)
					return
				}
			}
			t.Fatalf("%d seeds all kept the rule that %s", simMostSeeds, c.harm)
		})
	}
}
