package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
)

// A grade is how a finding bears on locks.
type grade string

const (
	good  grade = "ok"
	note  grade = "note" // it costs speed or a feature, but no safety
	risk  grade = "RISK" // two holders are possible, or that could not be ruled out
	fault grade = "FAIL" // locks do not work
)

// A finding is one paragraph of the doctor's report.
type finding struct {
	grade       grade
	topic, text string
}

// An exam is one run of the doctor.
type exam struct {
	*session
	// stem starts the name of each lock that is taken, and nobody else's.
	stem string

	mu       sync.Mutex
	findings []finding
}

func (e *exam) add(f finding) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !slices.Contains(e.findings, f) {
		e.findings = append(e.findings, f)
	}
}

// doctor tries the server, and says what is and is not protected there.
func (s *session) doctor(ctx context.Context) error {
	e := &exam{session: s, stem: "leasehold-doctor:" + rand.Text() + ":"}
	primaries, err := e.reach(ctx)
	if err != nil {
		return err
	}
	servers := make([]server, len(primaries))
	var wg sync.WaitGroup
	for i, primary := range primaries {
		wg.Go(func() { servers[i] = e.survey(ctx, primary) })
	}
	wg.Wait()

	topology := e.topology(ctx, servers)
	e.add(topology)
	if topology.grade != fault {
		e.checkSentinels(ctx)
		if err := e.tryLocks(ctx, len(primaries)); err != nil {
			return err
		}
		for _, f := range merged(servers) {
			e.add(f)
		}
	}
	return printFindings(e.findings)
}

// reach returns a client for each primary, in the order of their addresses.
func (e *exam) reach(ctx context.Context) ([]*redis.Client, error) {
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	var (
		mu        sync.Mutex
		primaries []*redis.Client
	)
	greet := func(ctx context.Context, primary *redis.Client) error {
		mu.Lock()
		primaries = append(primaries, primary)
		mu.Unlock()
		// Locks work without PING, so a refusal of it is as good as an answer.
		if err := primary.Ping(ctx).Err(); !redis.IsPermissionError(err) && !redis.HasErrorPrefix(err, "unknown command") {
			return err
		}
		return nil
	}
	var err error
	if cluster, ok := e.rdb.(*redis.ClusterClient); ok {
		if err = cluster.ForEachMaster(ctx, greet); err == nil && len(primaries) == 0 {
			err = errors.New("no node of the cluster has any slots")
		}
	} else {
		err = greet(ctx, e.rdb.(*redis.Client))
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", leasehold.ErrUnavailable, err)
	}
	slices.SortFunc(primaries, func(a, b *redis.Client) int { return strings.Compare(a.Options().Addr, b.Options().Addr) })
	return primaries, nil
}

// topology says what the URL leads to. It is a fault if no lock could be taken there.
func (e *exam) topology(ctx context.Context, servers []server) finding {
	first := servers[0]
	grade, text := good, ""
	switch replicas, known := first.replicas(); {
	case e.address.cluster != nil:
		text = fmt.Sprintf("A cluster with %s, on %s.", counted(len(servers), "shard"), first.product())
	case first.info["redis_mode"] == "sentinel" || first.info["server_mode"] == "sentinel":
		grade, text = fault, "This is a sentinel, which keeps no locks. Write its URL as redis+sentinel://HOST:PORT?master_name=NAME."
	case e.isOneShard(ctx):
		grade, text = fault, "This is one node of a cluster, and has only some of the locks. Write its URL as redis+cluster://HOST:PORT."
	case first.info["role"] == "slave":
		grade, text = fault, fmt.Sprintf("This is a replica, and only a primary can grant locks. It follows %s.",
			net.JoinHostPort(first.info["master_host"], first.info["master_port"]))
	case e.address.sentinel != nil:
		text = fmt.Sprintf("The primary that sentinels call %q, on %s.", e.address.sentinel.MasterName, first.product())
	case first.sentinels > 0:
		grade, text = note, fmt.Sprintf("A primary that sentinels watch, on %s. This URL will not follow a failover, "+
			"so write it as redis+sentinel://HOST:PORT?master_name=NAME.", first.product())
	case !known:
		grade, text = note, "One address. It does not say what is behind it."
	default:
		text = fmt.Sprintf("One primary with %s, on %s.", counted(replicas, "replica"), first.product())
	}
	return finding{grade, "topology", text}
}

// checkSentinels asks whether enough of them are up to replace the primary.
func (e *exam) checkSentinels(ctx context.Context) {
	o := e.address.sentinel
	if o == nil {
		return
	}
	answers := askSentinels(ctx, o, func(ctx context.Context, sentinel *redis.Client) (string, error) {
		return sentinel.Do(ctx, "SENTINEL", "CKQUORUM", o.MasterName).Text()
	})
	if len(answers) == 0 {
		e.add(finding{note, "sentinels", "None confirms that enough of them are up to agree on a failover. See SENTINEL CKQUORUM."})
		return
	}
	e.add(finding{good, "sentinels", fmt.Sprintf("Enough are up to agree on a failover. Of the %d in the URL, %d said so.", len(o.SentinelAddrs), len(answers))})
}

// merged gives each finding about the servers once, and names those that it is true of unless all are.
func merged(servers []server) []finding {
	var all []finding
	where := map[finding][]string{}
	for _, judge := range judges {
		for _, s := range servers {
			for _, f := range judge(s) {
				if where[f] == nil {
					all = append(all, f)
				}
				where[f] = append(where[f], s.addr)
			}
		}
	}
	for i, f := range all {
		if len(where[f]) < len(servers) {
			all[i].text = fmt.Sprintf("On %s: %s", strings.Join(where[f], ", "), f.text)
		}
	}
	return all
}

func printFindings(findings []finding) error {
	var b strings.Builder
	topics := map[grade][]string{}
	for _, f := range findings {
		head := fmt.Sprintf("%-4s  %-11s  ", f.grade, f.topic)
		b.WriteString(wrapped(head, oneLine(f.text)))
		if !slices.Contains(topics[f.grade], f.topic) {
			topics[f.grade] = append(topics[f.grade], f.topic)
		}
	}
	verdict := "Locks work here, and no risk was found."
	switch {
	case topics[fault] != nil:
		verdict = fmt.Sprintf("Locks do not work here. See: %s.", strings.Join(topics[fault], ", "))
	case topics[risk] != nil:
		verdict = fmt.Sprintf("Locks work here, but two holders are not ruled out. See: %s.", strings.Join(topics[risk], ", "))
	}
	if err := output(b.String() + "\n" + verdict + "\n"); err != nil || topics[fault] == nil {
		return err
	}
	return &exit{status: exitUnfit}
}
