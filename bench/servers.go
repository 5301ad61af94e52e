package main

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

const farLatency = time.Millisecond

type topology int

const (
	single     topology = iota
	replicated          // a primary and one replica
	farReplica          // the same, with a link between them
	clustered           // three primaries
	quorum              // five independent servers
)

// deployment is a running topology.
type deployment struct {
	primaries   []*redis.Client // for housekeeping and statistics only
	stops       []func()
	replication *faultlink.Link // to the replica of a farReplica
}

// farm starts each topology when a workload first needs it.
type farm map[topology]*deployment

func (f farm) close() {
	for _, d := range f {
		d.close()
	}
}

func (d *deployment) close() {
	for _, stop := range d.stops {
		stop()
	}
}

func (d *deployment) start(kind topology) error {
	switch kind {
	case replicated, farReplica:
		p, err := testredis.StartPair()
		if err != nil {
			return err
		}
		d.add(p.Close, p.Primary)
		if kind == farReplica {
			d.replication, err = p.Relay()
		}
		return err
	case clustered:
		// A node that is only starved of CPU must not count as failed.
		c, err := testredis.StartCluster(3, false, "--cluster-node-timeout", "15000")
		if err != nil {
			return err
		}
		d.add(c.Close, c.Primaries...)
	case single, quorum:
		for range map[topology]int{single: 1, quorum: 5}[kind] {
			s, err := testredis.Start()
			if err != nil {
				return err
			}
			d.add(s.Close, s)
		}
	}
	return nil
}

func (d *deployment) add(stop func(), primaries ...*testredis.Server) {
	d.stops = append(d.stops, stop)
	for _, s := range primaries {
		d.primaries = append(d.primaries, s.Client())
	}
}

// serverTime is what the primaries have spent, together.
type serverTime struct {
	cpu     time.Duration // the processes' user and system time
	scripts time.Duration // time inside scripts
}

func (d *deployment) spent(ctx context.Context) (total serverTime, err error) {
	for _, rdb := range d.primaries {
		info := rdb.InfoMap(ctx, "all")
		if info.Err() != nil {
			return total, info.Err()
		}
		for _, field := range []string{"used_cpu_user", "used_cpu_sys"} {
			seconds, err := strconv.ParseFloat(info.Item("CPU", field), 64)
			if err != nil {
				return total, fmt.Errorf("read %s: %w", field, err)
			}
			total.cpu += time.Duration(seconds * float64(time.Second))
		}
		for command, stats := range info.Val()["Commandstats"] {
			if !strings.HasPrefix(command, "cmdstat_eval") {
				continue
			}
			var calls, micros int64
			if _, err := fmt.Sscanf(stats, "calls=%d,usec=%d", &calls, &micros); err != nil {
				return total, fmt.Errorf("read %s: %w", command, err)
			}
			total.scripts += time.Duration(micros) * time.Microsecond
		}
	}
	return total, nil
}

// target is a deployment as an entrant reaches it.
type target struct {
	*deployment
	kind  topology
	addrs []string
	link  *faultlink.Link // nil when the entrant connects directly
}

// reach returns the servers of a topology, emptied.
func (t *turn) reach(kind topology) (target, error) {
	if t.farm[kind] == nil {
		d := new(deployment)
		if err := d.start(kind); err != nil {
			d.close()
			return target{}, err
		}
		t.farm[kind] = d
	}
	at := target{deployment: t.farm[kind], kind: kind}
	for _, rdb := range at.primaries {
		if err := rdb.FlushAll(t.ctx).Err(); err != nil {
			return target{}, err
		}
		at.addrs = append(at.addrs, rdb.Options().Addr)
	}
	return at, nil
}

// reachByLink returns an emptied single server, behind a link.
func (t *turn) reachByLink(latency time.Duration) (target, error) {
	at, err := t.reach(single)
	if err != nil {
		return target{}, err
	}
	if at.link, err = faultlink.Start(at.addrs[0]); err != nil {
		return target{}, err
	}
	t.atEnd(at.link.Close)
	at.link.SetLatency(latency)
	at.addrs = []string{at.link.Addr()}
	return at, nil
}

// direct returns the single server of at without its link.
func (at target) direct() target {
	at.addrs, at.link = []string{at.primaries[0].Options().Addr}, nil
	return at
}

// connect returns new go-redis clients with default options: one for each
// server of a quorum, and otherwise one.
func (t *turn) connect(at target) (clients []redis.UniversalClient) {
	if at.kind == clustered {
		clients = append(clients, redis.NewClusterClient(&redis.ClusterOptions{Addrs: at.addrs}))
	} else {
		for _, addr := range at.addrs {
			clients = append(clients, redis.NewClient(&redis.Options{Addr: addr}))
		}
	}
	for _, rdb := range clients {
		t.atEnd(func() { _ = rdb.Close() })
	}
	return clients
}

// roundTrip returns the median time of n pings.
func (t *turn) roundTrip(at target, n int) (time.Duration, error) {
	rdb, times := t.connect(at)[0], make([]float64, n)
	for i := range times {
		sent := time.Now()
		if err := rdb.Ping(t.ctx).Err(); err != nil {
			return 0, err
		}
		times[i] = float64(time.Since(sent))
	}
	return time.Duration(median(times)), nil
}
