package main

import (
	"slices"
	"time"
)

// farReplicas is the work that a replica's distance could slow down. No peer
// waits for a replica, so their rates show what the network allows.
func farReplicas() []workload {
	const where = "The server is far, and its replica as far again."
	alone := ours.called("leasehold, no replica")
	one, many := load{goroutines: 1, far: true}, load{goroutines: 512, far: true}
	hot := load{clients: 16, goroutines: 1, span: 2, hot: true, works: true, far: true}
	return []workload{{
		name: "replica-1-far", about: "One goroutine, a new name each time. " + where,
		metrics: rateAndCPU, entrants: withReplica(farLatency, one.entrants(uncontended...)), headline: true,
	}, {
		name: "replica-512-far", about: "512 goroutines, a new name each time. " + where,
		metrics: rateAndCPU, entrants: withReplica(farLatency, many.entrants(uncontended...)), headline: true,
	}, {
		name: "replica-hand-off", about: "The time from one client's unlock until another, already waiting, is in. " + where,
		metrics:  []metric{tripsApart},
		entrants: slices.Concat(withReplica(handOffLatency, timeHandOffs(ours, redsyncFast, redislockFast, rueidisLock)), timeHandOffs(alone)),
	}, {
		name: "replica-hot", about: "One name, 16 clients of 1, one round trip of work. " + where,
		metrics:  []metric{cycleRate, limitShare, worstWait},
		entrants: slices.Concat(withReplica(farLatency, hot.entrants(ours, redsyncFast, redislockFast, rueidisLock)), hot.entrants(alone)),
		headline: true,
	}}
}

// withReplica returns rows whose single server has a replica, a round trip of
// latency away from it.
func withReplica(latency time.Duration, rows []entrant) (changed []entrant) {
	for _, row := range rows {
		changed = append(changed, entrant{row.name, func(t *turn) (sample, error) {
			at, err := t.reach(farReplica)
			if err != nil {
				return nil, err
			}
			at.replication.SetLatency(latency)
			t.farm = farm{single: at.deployment} // for this turn only
			return row.run(t)
		}})
	}
	return changed
}
