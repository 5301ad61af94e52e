package conformance

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

func TestHoldsAndWaitersLiveThroughFailover(t *testing.T) {
	t.Parallel()
	for topology, start := range map[rig.Topology]func(*testing.T) rig.Replicated{
		rig.Sentinel: func(t *testing.T) rig.Replicated { return rig.NewWatched(t) },
		rig.Cluster:  func(t *testing.T) rig.Replicated { return rig.NewSharded(t) },
	} {
		for how, failOver := range map[string]func(*testing.T, rig.Replicated, rig.Shard){
			"killed": func(_ *testing.T, d rig.Replicated, s rig.Shard) {
				s.Primary.Kill()
				d.AwaitPromotion(s)
			},
			"frozen": func(t *testing.T, d rig.Replicated, s rig.Shard) {
				require.NoError(t, s.Primary.Freeze())
				d.AwaitPromotion(s)
			},
			"by command": func(_ *testing.T, d rig.Replicated, s rig.Shard) { d.Promote(s) },
		} {
			t.Run(string(topology)+"/"+how, func(t *testing.T) {
				t.Parallel()
				d := start(t)
				a, b := d.Access().Client(t, inOneSlot), d.Access().Client(t, inOneSlot)
				contests := contendInQueue(t, "", a, b)
				opened := awaitLatch(t, a, b, "latch")

				s := d.Shard(oneSlot)
				awaitDurable(t, s)
				failOver(t, d, s)

				awaitInbox(t, s.Replica, "")
				awaitRenewal(t, defaultLease, contests)
				handOff(t, contests)
				opened()
			})
		}
	}
}

// awaitLatch has b wait for a latch of a's. open checks that the wait lasts
// until the count is down, and no longer.
func awaitLatch(t *testing.T, a, b *leasehold.Client, name string) (open func()) {
	t.Helper()
	set, err := a.Latch(name).TrySet(t.Context(), 2, time.Hour)
	require.NoError(t, err)
	require.True(t, set)
	require.NoError(t, a.Latch(name).CountDown(t.Context()))
	reach(t, b, name)
	waited := make(chan error, 1)
	go func() { waited <- b.Latch(name).Wait(t.Context()) }()
	return func() {
		t.Helper()
		require.Empty(t, waited, "the wait for the latch has ended early")
		require.NoError(t, a.Latch(name).CountDown(t.Context()))
		assert.NoError(t, receive(t, "the latch to open", waited))
	}
}

// subscribers returns the ids of the connections to s that listen to a channel.
func subscribers(t *testing.T, s *testredis.Server) (ids []string) {
	list, err := rig.Admin(s).Do(t.Context(), "client", "list", "type", "pubsub").Text()
	require.NoError(t, err)
	for line := range strings.Lines(list) {
		// A Client that listens to the sentinels does so by pattern.
		if !strings.Contains(line, "name=sentinel-") && !strings.Contains(line, " sub=0 ") {
			ids = append(ids, strings.Fields(line)[0])
		}
	}
	return ids
}

// awaitInbox returns a connection to s that listens to a channel, other than old.
func awaitInbox(t *testing.T, s *testredis.Server, old string) (id string) {
	t.Helper()
	rig.Await(t, "an inbox", func() error {
		ids := without(subscribers(t, s), old)
		id = strings.Join(ids, " ")
		return rig.Want(len(ids) > 0, "none")
	})
	return id
}

func TestDeadInboxIsReplaced(t *testing.T) {
	t.Parallel()
	for how, kill := range map[string]func(*testing.T, *testredis.Server, *faultlink.Link){
		"closed": func(t *testing.T, s *testredis.Server, _ *faultlink.Link) {
			rig.Do(t, s, "client", "kill", "type", "pubsub")
		},
		// Only the inbox pings, and nothing more gets through on its connection.
		"silent": func(t *testing.T, _ *testredis.Server, link *faultlink.Link) {
			receive(t, "a ping", link.HoldReply(faultlink.Contains("$4\r\nping\r\n")).Fired())
		},
	} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			s := testredis.New(t)
			access, links := rig.Direct(s).Linked(t, s)
			contests := contendInQueue(t, "", rig.Direct(s).Client(t), access.Client(t))
			old := awaitInbox(t, s, "")
			kill(t, s, links[s])
			awaitInbox(t, s, old)
			handOff(t, contests)
		})
	}
}

// The old primary stays up and answers pings, but nothing is published there.
func TestInboxFollowsASentinelFailover(t *testing.T) {
	t.Parallel()
	d := rig.NewWatched(t)
	s := d.Shard("")
	contests := contendInQueue(t, "", d.Access().Client(t), d.Access().Client(t))
	awaitInbox(t, s.Primary, "")
	// Demoting it would close the old connection, whatever the Client does.
	rig.Do(t, s.Primary, "acl", "setuser", "default", "-multi", "-slaveof", "-replicaof", "-client")
	awaitDurable(t, s)
	d.Promote(s)
	awaitInbox(t, s.Replica, "")
	assert.Equal(t, "master", rig.Info(s.Primary, "replication", "role"))
	awaitRenewal(t, defaultLease, contests)
	handOff(t, contests)
}
