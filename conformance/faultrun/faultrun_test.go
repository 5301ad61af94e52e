//go:build unix

package faultrun

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/conformance/internal/history"
	"github.com/leasehold/leasehold/conformance/internal/rig"
)

var (
	seed = flag.Uint64("seed", 1, "what the faults and the clients' choices follow from")
	soak = flag.Float64("soak", 0, "run until there are this many times a million operations and 200 faults")
	only = flag.String("faults", "", "inflict only the faults whose names match this `regexp`")
)

func TestMain(m *testing.M) {
	if job, ok := os.LookupEnv(clientEnv); ok {
		if err := runClient(job); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	os.Exit(rig.Main(m, "5"))
}

// pace returns the clients' pause between calls, and the rest between faults.
// The short run leaves the cores to the race detector and the other tests.
func pace() (pause, rest time.Duration) {
	if *soak > 0 {
		return 3 * time.Millisecond, 4 * time.Second
	}
	return 80 * time.Millisecond, time.Second
}

func TestFaultRun(t *testing.T) {
	t.Parallel()
	var all totals
	began := time.Now()
	t.Cleanup(func() { all.print(time.Since(began)) })
	for topology, start := range map[rig.Topology]func(*testing.T) (*run, []fault){
		rig.Sentinel: func(t *testing.T) (*run, []fault) {
			w := rig.NewWatched(t)
			w.AddSpare()
			r := newRun(t, job{Access: w.Access()}, w.Servers(), w.Settle)
			return r, r.sentinelFaults(w)
		},
		rig.Cluster: func(t *testing.T) (*run, []fault) {
			c := rig.NewSharded(t)
			c.AddSpare()
			r := newRun(t, job{Access: c.Access()}, c.Servers(), c.Settle)
			return r, r.clusterFaults(c)
		},
		rig.Quorum: func(t *testing.T) (*run, []fault) {
			servers := rig.Independent(t, 5)
			r := newRun(t, job{Access: rig.Direct(servers...)}, servers, func() {})
			return r, r.quorumFaults()
		},
	} {
		t.Run(string(topology), func(t *testing.T) {
			t.Parallel()
			t.Logf("seed %d", *seed)
			r, deck := start(t)
			// The history is worth checking even if the run stops short.
			defer all.verify(r, topology)
			chosen, err := regexp.Compile(*only)
			require.NoError(t, err)
			deck = slices.DeleteFunc(append(deck, r.clientFaults()...), func(f fault) bool { return !chosen.MatchString(f.name) })
			if len(deck) == 0 {
				t.Skip("-faults matches none of this topology's")
			}
			var counted int64
			for round := 0; round == 0 || !all.enough(); round++ {
				for _, f := range some(r, len(deck), deck) {
					if round > 0 && all.enough() {
						break
					}
					r.inflict(f)
					operations := r.operations.Load()
					all.operations.Add(operations - counted)
					all.faults.Add(1)
					counted = operations
				}
			}
			r.stop()
		})
	}
}

// The run can fail: it catches clients that take no notice of replicas.
func TestStalledReplicaIsCaughtWithoutProtection(t *testing.T) {
	t.Parallel()
	for topology, start := range map[rig.Topology]func(*testing.T) rig.Replicated{
		rig.Sentinel: func(t *testing.T) rig.Replicated { return rig.NewWatched(t) },
		rig.Cluster:  func(t *testing.T) rig.Replicated { return rig.NewSharded(t) },
	} {
		t.Run(string(topology), func(t *testing.T) {
			t.Parallel()
			d := start(t)
			r := newRun(t, job{Access: d.Access(), NoReplicas: true}, d.Servers(), d.Settle)
			// One promotion nearly always does it.
			for range 10 {
				r.inflict(r.stalledReplica(d))
				r.stop()
				violations := history.Check(r.history())
				if i := slices.IndexFunc(violations, history.Violation.Overlap); i >= 0 {
					t.Logf("caught on %d names, such as %v", len(violations), violations[i])
					return
				}
				for _, s := range r.seats {
					r.start(s)
				}
				r.progress(r.seats...)
			}
			t.Fatal("ten promotions of a stalled replica, and the checker saw no two holders")
		})
	}
}

// totals are the figures of all topologies.
type totals struct {
	operations, faults atomic.Int64

	mu   sync.Mutex // guards rows
	rows []row
}

type row struct {
	topology           rig.Topology
	operations         int64
	faults, violations int
	slowest            time.Duration
	lock, setNX        downtime // of one client, on average
}

func (a *totals) enough() bool {
	return float64(a.operations.Load()) >= *soak*1e6 && float64(a.faults.Load()) >= *soak*200
}

// verify ends a run, checks all that it has recorded, and keeps its figures.
func (a *totals) verify(r *run, topology rig.Topology) {
	for _, s := range r.seats {
		r.kill(s)
	}
	violations := history.Check(r.history())
	for _, v := range violations {
		r.t.Errorf("violation on %v", v)
	}
	assert.Empty(r.t, r.flaws)
	r.assertEveryKeyExpires()

	figures := row{topology: topology, operations: r.operations.Load(), violations: len(violations), slowest: r.slowest}
	mean := func(d downtime) downtime {
		seats := time.Duration(len(r.seats))
		return downtime{d.Failed / seats, d.Delayed / seats}
	}
	figures.lock, figures.setNX = mean(r.down[lockProbe]), mean(r.down[setNXProbe])
	for _, name := range slices.Sorted(maps.Keys(r.faults)) {
		r.t.Logf("%7d times: %s", r.faults[name], name)
		figures.faults += r.faults[name]
	}
	for _, outcome := range slices.Sorted(maps.Keys(r.outcomes)) {
		r.t.Logf("%7d times: %s", r.outcomes[outcome], outcome)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.rows = append(a.rows, figures)
}

func (a *totals) print(took time.Duration) {
	sum := row{topology: "all"}
	for _, r := range a.rows {
		sum = row{
			sum.topology, sum.operations + r.operations, sum.faults + r.faults, sum.violations + r.violations,
			max(sum.slowest, r.slowest), sum.lock.plus(r.lock), sum.setNX.plus(r.setNX),
		}
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "topology\toperations\tfaults\tviolations\tslowest recovery\tTryLock failed\tdelayed\tSET NX failed\tdelayed\t")
	for _, r := range append(a.rows, sum) {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t", r.topology, r.operations, r.faults, r.violations)
		for _, d := range []time.Duration{r.slowest, r.lock.Failed, r.lock.Delayed, r.setNX.Failed, r.setNX.Delayed} {
			fmt.Fprintf(table, "%.1f s\t", d.Seconds())
		}
		fmt.Fprintln(table)
	}
	_ = table.Flush()
	fmt.Printf("Seed %d, %v. An operation is a grant or a release in the checked history.\n"+
		"Recovery lasts from mending a fault until the servers have settled and all clients and names make progress.\n"+
		"Failed and delayed are the time that a client spent in calls for a free name that failed, or that took over a second.\n"+
		"On a quorum, SET NX goes to the first server.\n", *seed, took.Round(time.Second))
}
