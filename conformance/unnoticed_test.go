package conformance

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/testredis"
)

// These tests do to the replicas what must not show: no call fails or is
// delayed, and no hold is lost, not even one with a short lease.
var shortLease = leasehold.WithLease(3 * time.Second)

// trouble outlasts a short lease, a holder's trust in a silent server, and a grace.
const trouble = 7 * time.Second

// assertPrompt checks that c is granted a lock with no wait and no delay.
func assertPrompt(t *testing.T, c *leasehold.Client, name string) {
	t.Helper()
	asked := time.Now()
	_, h, err := mutex(t.Context(), c, name, 0)
	if assert.NoError(t, err) {
		assert.Less(t, time.Since(asked), unnoticed)
		assert.NoError(t, h.Unlock())
	}
}

// addSlowReplicas gives each primary a new replica, which takes as long as trouble to load its copy.
func addSlowReplicas(t *testing.T, primaries ...*testredis.Server) (awaitLoaded func()) {
	const keys = 70
	var replicas []*testredis.Server
	for _, primary := range primaries {
		for i := range keys {
			rig.Do(t, primary, "set", "data"+strconv.Itoa(i), "")
		}
		replicas = append(replicas, replicaOf(t, primary, "--key-load-delay", strconv.FormatInt(trouble.Microseconds()/keys, 10)))
	}
	added := time.Now()
	return func() {
		for _, replica := range replicas {
			awaitInfo(t, replica, "master_link_status", "up")
		}
		require.Greater(t, time.Since(added), grace, "the load must be slow")
	}
}

func TestFirstReplicaThatLoadsSlowlyGoesUnnoticed(t *testing.T) {
	onOneAndOnAQuorum(t, func(t *testing.T, servers []*testredis.Server, kinds []kind) {
		access := rig.Direct(servers...)
		l := startLoad(t, kinds, access.Client(t, shortLease), access.Client(t))
		awaitLoaded := addSlowReplicas(t, servers...)
		time.Sleep(trouble / 2)
		assertPrompt(t, access.Client(t), "new")
		awaitLoaded()
		time.Sleep(2 * time.Second)
		l.assertUnnoticed()
	})
}

func TestSecondReplicaThatLoadsSlowlyGoesUnnoticed(t *testing.T) {
	onEachLayout(t, []layout{{rig.Plain, 1}, {rig.Sentinel, 1}}, func(t *testing.T, s site) {
		l := s.load(shortLease)
		awaitLoaded := addSlowReplicas(t, s.shards()[0].Primary)
		awaitLoaded()
		time.Sleep(2 * time.Second)
		l.assertUnnoticed()
	})
}

func TestReplicaThatIsKilledAndRestartsGoesUnnoticed(t *testing.T) {
	onEachLayout(t, everyLayout, func(t *testing.T, s site) {
		l, shards := s.load(shortLease), s.shards()
		for _, shard := range shards {
			shard.Replica.Kill()
		}
		time.Sleep(trouble)
		assertPrompt(t, s.client(), "new")
		for _, shard := range shards {
			require.NoError(t, shard.Replica.Restart())
		}
		s.settle()
		time.Sleep(2 * time.Second)
		l.assertUnnoticed()
	})
}

// The primary lists such a replica as online until repl-timeout, and the load sees both states.
func TestReplicaWhoseHostDiesGoesUnnoticed(t *testing.T) {
	onEachLayout(t, everyLayout, func(t *testing.T, s site) {
		l, shards := s.load(shortLease), s.shards()
		for _, shard := range shards {
			rig.Do(t, shard.Primary, "config", "set", "repl-timeout", trouble.Seconds()-1)
			require.NoError(t, shard.Replica.Freeze())
		}
		for _, shard := range shards {
			awaitInfo(t, shard.Primary, "connected_slaves", strconv.Itoa(len(shard.Replicas())-1))
		}
		time.Sleep(trouble / 2)
		l.assertUnnoticed()
		for _, shard := range shards {
			shard.Replica.Kill() // or closing a cluster's client might wait for it
		}
	})
}

// backUp takes a copy as redis-cli --rdb does: it poses as a replica until the copy begins to arrive.
func backUp(t *testing.T, s *testredis.Server) {
	conn, err := net.Dial("tcp", s.Addr())
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(rig.Patience)))
	replies := bufio.NewReader(conn)
	for _, command := range []string{"REPLCONF capa eof", "REPLCONF rdb-only 1", "SYNC"} {
		_, err = io.WriteString(conn, command+"\r\n")
		require.NoError(t, err)
		var reply string
		_, err = fmt.Fscan(replies, &reply) // passes over the empty lines that precede the copy
		require.NoError(t, err)
		require.Regexp(t, `^(\+OK|\$)`, reply)
	}
}

func TestBackupLongAfterAReplicaWasRemovedGoesUnnoticed(t *testing.T) {
	t.Parallel()
	d := rig.NewPair(t)
	s := d.Shard("")
	rig.Do(t, s.Primary, "config", "set", "repl-backlog-ttl", 1)
	s.Replica.Kill()
	awaitInfo(t, s.Primary, "repl_backlog_active", "0")
	l := startLoad(t, kinds, d.Access().Client(t, shortLease), d.Access().Client(t))

	// The backup is listed as a replica for these seconds, so the load sees it.
	rig.Do(t, s.Primary, "config", "set", "repl-diskless-sync-delay", 2)
	backUp(t, s.Primary)
	awaitInfo(t, s.Primary, "connected_slaves", "0")
	assertPrompt(t, d.Access().Client(t), "new")
	time.Sleep(trouble / 2)
	l.assertUnnoticed()
}

func TestClusterFailoverGoesUnnoticed(t *testing.T) {
	onEachLayout(t, withOneAndTwo(rig.Cluster), func(t *testing.T, s site) {
		c, l := s.parts[0].(*rig.Sharded), s.load()
		// The second failover leads back to a server that the Clients have seen replaced.
		first := c.Shard(oneSlot)
		for _, next := range []*testredis.Server{first.Replica, first.Primary} {
			require.NoError(t, c.Failover(next))
			c.Settle()
			time.Sleep(grace)
		}
		l.assertNoneCameBack(s.client())
		l.assertUnnoticed()
	})
}

func TestResetOfStatisticsGoesUnnoticed(t *testing.T) {
	onEachLayout(t, []layout{{rig.Plain, 1}}, func(t *testing.T, s site) {
		l := s.load(shortLease)
		for _, server := range s.parts[0].Servers() {
			rig.Do(t, server, "config", "resetstat")
		}
		assertPrompt(t, s.client(), "new")
		time.Sleep(trouble / 2)
		l.assertUnnoticed()
	})
}

func TestFirstBootWaitsForNothing(t *testing.T) {
	onEachLayout(t, []layout{{rig.Plain, 1}, {rig.Sentinel, 1}, {rig.Cluster, 1}, {rig.Quorum, 1}}, func(t *testing.T, s site) {
		assertPrompt(t, s.client(), "a")
	})
}

func TestLoneServerWaitsForNothingAndKeepsNothing(t *testing.T) {
	onOneAndOnAQuorum(t, func(t *testing.T, servers []*testredis.Server, _ []kind) {
		assertPrompt(t, rig.Direct(servers...).Client(t), "a")
		for _, s := range servers {
			assert.Empty(t, records(t, s))
		}
	})
}
