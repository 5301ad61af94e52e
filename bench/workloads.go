package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/leasehold/leasehold"
)

// workloads is everything that the command measures, in the order that it runs.
func workloads(c *config) []workload {
	return slices.Concat(roundTrips(), manyNames(), hotName(), features(), lifecycle(), topologies(), farReplicas(), atScale(c), cliffs(c), mixes())
}

var (
	// Where no name is contended, a retry interval makes no difference.
	uncontended = []library{ours, redsyncDefault, redislockDefault, redislockPipelined, rueidisLock}
	contended   = []library{ours, redsyncDefault, redsyncFast, redislockDefault, redislockFast, rueidisLock}
	atTheirBest = []library{ours, redsyncFast, redislockPipelined, rueidisLock}

	busyServer = load{goroutines: 512}
	rateAndCPU = []metric{cycleRate, cpuPerCycle}
)

func roundTrips() []workload {
	return []workload{{
		name: "trips", about: "Round trips of an uncontended lock and unlock, counted on the wire.",
		metrics: []metric{tripsIn, tripsOut},
		entrants: countTrips(ours, redsyncDefault, redislockDefault, rueidisLock, oursRedisson, oursPlain, kindFenced, kindWrite, kindRead,
			kindSemaphore, multiMutex(2), multiMutex(100), multiMutex(1000), viaDo, viaWrap, viaMiddleware, labelled),
	}, {
		name: "hand-off", about: "The time from one client's unlock until another, already waiting, is in.",
		metrics:  []metric{tripsApart},
		entrants: timeHandOffs(ours, redsyncFast, redislockFast, rueidisLock, oursRedisson, kindWrite, kindAllPermit),
	}}
}

func manyNames() (all []workload) {
	for _, far := range []bool{false, true} {
		for _, n := range []int{512, 64, 1} {
			l, name, who, where := load{goroutines: n, far: far}, fmt.Sprint("many-", n), fmt.Sprint(n, " goroutines"), "loopback"
			if n == 1 {
				who = "One goroutine"
			}
			if far {
				name, where = name+"-far", "far"
			}
			w := workload{
				name: name, about: who + ", a new name each time, " + where + ".",
				metrics: rateAndCPU, entrants: l.entrants(uncontended...), headline: n == 512 && !far,
			}
			if n > 1 {
				w.entrants = append(w.entrants, l.redisson(false))
			}
			if n == 512 && !far {
				w.entrants = append(w.entrants, l.entrants(oursRedisson, oursPlain)...)
			}
			all = append(all, w)
		}
	}
	return all
}

func hotName() (all []workload) {
	for _, l := range []load{{clients: 16, goroutines: 1, span: 2}, {clients: 4, goroutines: 16, span: 3}} {
		l.hot, l.works, l.far = true, true, true
		all = append(all, workload{
			name: fmt.Sprintf("hot-%dx%d", l.clients, l.goroutines),
			about: fmt.Sprintf("One name, %d clients of %d, far, one round trip of work. The limit is a cycle every two round trips, "+
				"timed just before. No wait counts for more than the turn, which is %v plain ones. Two holders at once fail it.",
				l.clients, l.goroutines, l.span),
			metrics:  []metric{cycleRate, limitShare, worstWait},
			entrants: append(l.entrants(contended...), l.redisson(false), l.redisson(true)),
		})
	}
	return all
}

var labelled = usage("Mutex, Label", mutex(leasehold.Label("checkout of order 1234567")))

func features() []workload {
	return []workload{{
		name: "kinds", about: "Each kind of lock, 512 goroutines, a new name each time. A MultiMutex's cycle covers all its names.",
		metrics:  rateAndCPU,
		entrants: busyServer.entrants(kindMutex, kindFenced, kindWrite, kindRead, kindSemaphore, multiMutex(2)),
	}, {
		name: "wrap", about: "Do and Wrap beside the bare Mutex, 512 goroutines, a new name each time.",
		metrics:  []metric{cycleRate},
		entrants: busyServer.entrants(kindMutex, viaDo, viaWrap),
	}, {
		name: "middleware", about: "The middleware beside a handler that locks by itself, 512 goroutines, a new name each time.",
		metrics:  []metric{cycleRate},
		entrants: busyServer.entrants(viaHandler, viaMiddleware),
	}, {
		name: "observing", about: "A label and OpenTelemetry, 512 goroutines, a new name each time.",
		metrics:  rateAndCPU,
		entrants: busyServer.entrants(kindMutex, labelled, otelMetrics, otelSpans),
	}}
}

func topologies() []workload {
	on := func(kind topology) load { return load{goroutines: 512, topology: kind} }
	return []workload{{
		name: "replica", about: "With and without a replica on loopback, 512 goroutines, a new name each time.",
		metrics: []metric{cycleRate},
		entrants: slices.Concat(
			on(single).entrants(ours.called("no replica")),
			on(replicated).entrants(usage("a replica, WithReplicas(0)", mutex(), leasehold.WithReplicas(0)), ours.called("a replica"))),
	}, {
		name: "cluster", about: "A cluster of three primaries, 512 goroutines, a new name each time.",
		metrics:  rateAndCPU,
		entrants: append(on(clustered).entrants(uncontended...), on(clustered).redisson(false)),
	}, {
		name: "quorum", about: "A quorum of five servers, 512 goroutines, a new name each time.",
		metrics:  rateAndCPU,
		entrants: on(quorum).entrants(ours, redsyncDefault),
	}}
}

func atScale(c *config) []workload {
	many, crowd := c.holds, c.holds/10
	scripts := []metric{scriptPerCall}
	return []workload{{
		name: "holds", about: fmt.Sprintf("Renewed holds on one client, watched for a third of a lease of %v. One lost or not renewed fails the turn.", c.lease),
		metrics: []metric{clientCPU, redisCPU, heapEach, moreGoroutines}, entrants: bySize("holds", keepHolds, many/10, many),
	}, {
		name: "scale-readers", about: "A read lock and unlock, beside other readers.",
		metrics: scripts, entrants: bySize("readers", besideReaders, 10, crowd),
	}, {
		name: "scale-permits", about: "Taking and returning a permit, beside other holders.",
		metrics: scripts, entrants: bySize("holders", besidePermits, 10, crowd),
	}, {
		name: "scale-waiters", about: "Joining a queue and giving up, beside other waiters.",
		metrics: scripts, entrants: bySize("waiters", besideWaiters, 10, crowd),
	}, {
		name: "list", about: "Listing every lock.",
		metrics: []metric{listTime, listTimeEach, listHeap}, entrants: bySize("locks", listLocks, many/10, many),
	}}
}

func mixes() []workload {
	mix := func(name, about string, l load, libraries ...library) workload {
		l.span = 0.5
		w := workload{name: "mix-" + name, about: about, metrics: rateAndCPU, entrants: l.entrants(libraries...)}
		if l.timed {
			w.metrics = []metric{cycleRate, cpuPerCycle, worstWait}
		}
		if l.refusal != nil {
			w.metrics = []metric{cycleRate, callRate, refusedShare}
		}
		return w
	}
	busy := func(err error) bool { return errors.Is(err, errBusy) }
	// The libraries have no common way to say that a lease or a context ran out.
	anyError := func(error) bool { return true }
	impatient := func(rng *rand.Rand) time.Duration {
		if rng.IntN(10) == 0 {
			return 0
		}
		return time.Millisecond
	}
	return []workload{
		mix("uneven", "64 goroutines on 10,000 names of Zipf-distributed popularity.",
			load{goroutines: 64, names: unevenNames, timed: true}, atTheirBest...),
		mix("uneven-clients", "4 clients of 16 goroutines on 10,000 names of Zipf-distributed popularity.",
			load{clients: 4, goroutines: 16, names: unevenNames, timed: true}, atTheirBest...),
		mix("matched", "4 clients of 16 goroutines on 64 names, with one round trip of work.",
			load{clients: 4, goroutines: 16, names: fewNames(64), works: true, timed: true}, atTheirBest...),
		mix("long-names", "512 goroutines, a new name of 1 KiB each time.",
			load{goroutines: 512, names: newNames(strings.Repeat("x", 1024))}, atTheirBest...),
		mix("short-leases", "64 goroutines, a new name each time, leases of 50 ms. A cycle that fails counts as refused.",
			load{goroutines: 64, terms: terms{lease: 50 * time.Millisecond}, refusal: anyError}, atTheirBest...),
		mix("busy", "256 goroutines try 8 names without waiting, with one round trip of work.",
			load{goroutines: 256, names: fewNames(8), terms: terms{noWait: true}, works: true, refusal: busy}, atTheirBest...),
		// rueidislock is absent: it takes a context's deadline as the lease.
		mix("cancelled", "64 goroutines wait for 2 names, nine calls in ten for only 1 ms, with one round trip of work. A cycle that fails counts as refused.",
			load{goroutines: 64, names: fewNames(2), patience: impatient, works: true, refusal: anyError}, ours, redsyncFast, redislockPipelined),
		mix("re-entrant", "512 goroutines, a new name each time, held several times over.",
			load{goroutines: 512}, nested(1), nested(2), nested(4)),
		mix("read-heavy", "64 goroutines on 4 names, with one round trip of work.",
			load{goroutines: 64, names: fewNames(4), works: true},
			usage("RWMutex, 95% reads", readWrite(0.95)), usage("RWMutex, only reads", readWrite(1)), kindSemaphore, kindMutex),
	}
}
