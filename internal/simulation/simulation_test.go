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
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
	"github.com/leasehold/leasehold/internal/wire"
)

var (
	firstSeed = flag.Uint64("property.first", 0, "the first seed of TestProperty")
	seedCount = flag.Uint64("property.seeds", 0, "how many seeds TestProperty plays, if not the usual number")
	trace     = flag.Bool("property.trace", false, "add each script call to the history of a failed seed")
)

func startMiniredis(t *testing.T) string { return miniredis.RunT(t).Addr() }

func startRedis(t *testing.T) string { return testredis.New(t).Client().Options().Addr }

// startFastest prefers a real server, which runs Lua several times faster.
func startFastest(t *testing.T) string {
	server, err := testredis.Start()
	if errors.Is(err, testredis.ErrNoBinary) {
		return startMiniredis(t)
	}
	require.NoError(t, err)
	t.Cleanup(server.Close)
	return server.Client().Options().Addr
}

func unchanged(_ *actor, payload string) string { return payload }

// mostSeeds bounds a search for something that a few dozen seeds should show.
const mostSeeds = 300

var everyday = []string{
	"acquire: ok", "acquire: " + leasehold.ErrBusy.Error(), "acquire: context canceled", "unlock: ok", "unlock: lost",
	"extend: ok", "re-enter: ok", "resume: ok", "seats kept", "releases",
	"requests dropped", "requests overtaken", "requests repeated", "replies dropped", "replies delayed",
	"messages dropped", "messages delayed", "messages repeated",
}

// families are what TestProperty plays.
var families = []struct {
	name string
	setting
	seeds uint64
	// coverage is what the runs on a real server must have met between them.
	coverage []string
}{
	{"one server", setting{}, 30, append([]string{"tokens", "starts on an offer", "bare grants seen"}, everyday...)},
	{"several names", setting{several: true}, 15, append([]string{"holds of several names"}, everyday...)},
	{"quorum", setting{quorum: true}, 6, everyday},
	{"quorum, several names", setting{quorum: true, several: true}, 3, []string{"holds of several names"}},
	{"failovers", setting{failovers: true}, 15, append([]string{
		"tokens", "starts on an offer", "replicas added", "replicas lagging", "replicas stalled", "replicas gone", "empty restarts",
		"primaries killed", "primaries cut off", "primaries left running", "promotions that lost writes",
		"calls on a mixed pool", "dials as a witness", "hellos", "released locks seen again",
	}, everyday...)},
	{"failovers, several names", setting{failovers: true, several: true}, 3, []string{"holds of several names", "promotions"}},
	{"failovers, quorum", setting{failovers: true, quorum: true}, 2, []string{"acquire: ok", "promotions"}},
}

func TestProperty(t *testing.T) {
	t.Run("miniredis", func(t *testing.T) {
		e := newEngine(t, startMiniredis(t), productScript(t))
		for _, f := range families {
			t.Run(f.name, func(t *testing.T) { playSeeds(t, e, f.setting, max(f.seeds/15, 1), []string{"acquire: ok"}) })
		}
	})
	t.Run("redis", func(t *testing.T) {
		e := newEngine(t, startRedis(t), productScript(t))
		for _, f := range families {
			t.Run(f.name, func(t *testing.T) { playSeeds(t, e, f.setting, f.seeds, f.coverage) })
		}
	})
}

// playSeeds plays so many seeds, and then more until all of coverage has been met.
func playSeeds(t *testing.T, e *engine, s setting, seeds uint64, coverage []string) {
	counts, unmet := map[string]int{}, slices.Clone(coverage)
	for n := uint64(0); n < cmp.Or(*seedCount, seeds) || *seedCount == 0 && len(unmet) > 0; n++ {
		require.True(t, n < mostSeeds || n < *seedCount, "no run had any of %q", unmet)
		seed := *firstSeed + n
		log := simulate(t, e, s, seed, unchanged)
		if len(log.broken) > 0 {
			t.Errorf("seed %d: %v\nto replay: go test ./internal/simulation -run '^%s$' -property.first=%d -property.seeds=1 -property.trace\n%s",
				seed, log.broken, t.Name(), seed, strings.Join(log.history, "\n"))
		}
		for what, times := range log.counts {
			counts[what] += times
		}
		unmet = slices.DeleteFunc(unmet, func(what string) bool { return counts[what] > 0 })
	}
	for _, what := range slices.Sorted(maps.Keys(counts)) {
		t.Logf("%7d %s", counts[what], what)
	}
}

// A quorum is left out, since its pause after a split vote is random and takes no seed.
// So is seed 0 with several names. It seems to fill all of a lane's batches, and how the
// re-sends of one instant are cut into those is up to the scheduler.
func TestPropertyRunsAreRepeatable(t *testing.T) {
	e := newEngine(t, startFastest(t), productScript(t))
	for _, s := range []setting{{}, {several: true}, {failovers: true}} {
		for seed := range max(*seedCount, 2) {
			if s.several {
				seed++
			}
			first := simulate(t, e, s, seed, unchanged)
			assert.Equal(t, first.history, simulate(t, e, s, seed, unchanged).history, "%+v, seed %d", s, seed)
		}
	}
}

// Each case breaks one rule of the protocol, and the runs must show the harm.
func TestPropertyCatchesBrokenRules(t *testing.T) {
	addr, product := startFastest(t), productScript(t)
	offer, failovers := regexp.MustCompile(`offer \d+`), setting{failovers: true}
	for _, c := range []struct {
		name string
		setting
		from, to string // Every match in the script is replaced.
		arriving func(*actor, string) string
		harm     rule
		first    uint64 // The search starts at this seed, which once showed the harm.
	}{
		{name: "a renewal lowers the expiry", first: 5, from: `left > t\.ttl and`, to: `t.ttl == 0 and`, harm: ruleExclusion},
		{name: "a release leaves no tombstone", from: `if t\.tombstone then`, to: `if false then`, harm: ruleEnded},
		{name: "a later request creates an owner", from: `\bt\.first\b`, to: `true`, harm: ruleEnded},
		{name: "a hand-over leaves no tombstone", from: `retire\(previous\)`, to: `call('del', base .. ':' .. previous)`, harm: ruleEnded},
		{name: "a release frees whoever holds", from: `'hdel', key, (id|owner)\) == 1`, to: `'del', key) == 1`, harm: ruleExclusion},
		{name: "a request fits whatever its weight", from: `lock\.used \+ claim\.weight`, to: `lock.used + 1`, harm: ruleExclusion},
		{name: "an old depth overwrites a newer one", first: 46, from: `tonumber\(record\.seq\) > tonumber\(t\.seq\)`, to: `false`, harm: ruleDepth},
		{name: "a release ignores MinHold", from: `if held and t\.ttl > 0 then`, to: `if false then`, harm: ruleMinHold},
		{name: "a reservation gets no new token", from: `record\.token = fence\(\)`, to: `record.token = '1'`, harm: ruleTokens},
		{name: "the queue has no expiry", from: `call\('pexpire', queueKey, PLACE_MS\)`, to: ``, harm: ruleExpiry},
		{name: "an offer counts from its arrival", first: 15, harm: ruleExclusion, arriving: func(a *actor, payload string) string {
			return offer.ReplaceAllString(payload, "offer "+wire.Stamp(a.clock.Now()))
		}},

		{name: "a release of several names frees whoever holds", setting: setting{several: true}, from: `'hdel', key, (id|owner)\) == 1`, to: `'del', key) == 1`, harm: ruleExclusion},
		{name: "a quorum's release leaves no tombstone", setting: setting{quorum: true}, from: `if t\.tombstone then`, to: `if false then`, harm: ruleEnded},

		{name: "the grace is shorter than the trust", first: 39, setting: failovers, from: `(GRACE = \d+, \d+), \d+`, to: `$1, 2000`, harm: ruleExclusion},
		{name: "a silent replica vouches", first: 13, setting: failovers, from: `report = \{ '', info, closed`, to: `report = { '', (info:gsub('lag=%d+', 'lag=0')), closed`, harm: ruleExclusion},
		{name: "a write is durable before the replicas have it", first: 123, setting: failovers, from: `report = \{ '', info, closed`, to: `report = { '', (info:gsub(',offset=[1-9]%d*', ',offset=999999')), closed`, harm: ruleExclusion},
		{name: "a restarted server gets no grace", first: 10, setting: failovers, from: `t\.other == 'start'`, to: `$0 and call('info', 'replication'):find('replid2:f')`, harm: ruleExclusion},
		{name: "a new primary ignores releases in its grace", first: 4, setting: failovers, from: `closed = closed or shut`, to: `$0 for i = HEADER + 2, closed and #ARGV or 0, 2 do ARGV[i] = ARGV[i]:gsub('^release', 'look') end`, harm: ruleReleased},
	} {
		t.Run(c.name, func(t *testing.T) {
			source, arriving := product, c.arriving
			if arriving == nil {
				require.Regexp(t, c.from, source, "the rule has been rewritten, so rewrite its mutation")
				source, arriving = regexp.MustCompile(c.from).ReplaceAllString(source, c.to), unchanged
			}
			e := newEngine(t, addr, source)
			for seed := c.first; seed < c.first+mostSeeds; seed++ {
				if violation, found := simulate(t, e, c.setting, seed, arriving).broken[c.harm]; found {
					t.Logf("seed %d: %s", seed, violation)
					return
				}
			}
			t.Fatalf("%d seeds all kept the rule that %s", mostSeeds, c.harm)
		})
	}
}
