// Package rig starts the deployments that the conformance tests run on, and
// does to each what an operator or a network might. Whatever goes wrong in
// doing so fails the test.
package rig

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/testredis"
)

// Patience bounds each wait for something that must happen. It is no measure
// of speed.
const Patience = 45 * time.Second

// A Shard is a primary and its replicas, as they were at one moment. Spare is
// the second replica, or nil.
type Shard struct{ Primary, Replica, Spare *testredis.Server }

// shardOf returns the Shard that primary leads. The rest of group are its replicas.
func shardOf(primary *testredis.Server, group ...*testredis.Server) Shard {
	replicas := append(slices.DeleteFunc(slices.Clone(group), func(s *testredis.Server) bool { return s == primary }), nil, nil)
	return Shard{primary, replicas[0], replicas[1]}
}

// Replicas returns Replica, and Spare if there is one.
func (s Shard) Replicas() []*testredis.Server {
	return slices.DeleteFunc([]*testredis.Server{s.Replica, s.Spare}, func(s *testredis.Server) bool { return s == nil })
}

// Servers returns the primary, then the replicas.
func (s Shard) Servers() []*testredis.Server {
	return append([]*testredis.Server{s.Primary}, s.Replicas()...)
}

// WithoutSpare returns s for a fault that is to strike one replica only.
func (s Shard) WithoutSpare() Shard { return Shard{Primary: s.Primary, Replica: s.Replica} }

// Replicated is a deployment in which every primary has one replica, or two.
type Replicated interface {
	// AddSpare gives every primary its second replica. It must come before any failover.
	AddSpare()
	// Access leads to the deployment as it is now.
	Access() Access
	// Servers returns every process, sentinels included.
	Servers() []*testredis.Server
	// Shard returns the servers that have key.
	Shard(key string) Shard
	// Stall keeps writes from the replicas of s, which still count as connected.
	// After a promotion, those writes are lost to them for good.
	Stall(s Shard) (resume func())
	// Promote makes the replica the primary, however far behind it is. Sentinels
	// choose between two replicas by themselves, here and in AwaitPromotion.
	Promote(s Shard)
	// AwaitPromotion lets the deployment fail over by itself from a primary that
	// is down, and returns once it has. It does so at no other time, so that a
	// busy machine causes no failover.
	AwaitPromotion(s Shard)
	// Settle returns once all agree on the roles, and every replica acknowledges writes.
	Settle()
}

// Main runs a package's tests. They spend their time waiting for servers, so
// unless -parallel says otherwise, up to parallel run at once on any machine.
func Main(m *testing.M, parallel string) int {
	logging.Disable()
	if err := flag.Set("test.parallel", parallel); err != nil {
		panic(err)
	}
	return m.Run()
}

// Await polls check until it passes, and fails the test after Patience.
func Await(tb testing.TB, what string, check func() error) {
	tb.Helper()
	deadline := time.Now().Add(Patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			tb.Fatalf("waited %v for %s: %v", Patience, what, err)
		}
		time.Sleep(25 * time.Millisecond)
	}
}

// Want returns nil if ok, and otherwise an error that shows what was found.
func Want(ok bool, found any) error {
	if ok {
		return nil
	}
	return fmt.Errorf("found %v", found)
}

var admins sync.Map // *testredis.Server to *redis.Client

// Admin returns the one client with which tests look at s and configure it.
func Admin(s *testredis.Server) *redis.Client {
	admin, ok := admins.Load(s)
	if !ok {
		admin, _ = admins.LoadOrStore(s, s.Client())
	}
	return admin.(*redis.Client)
}

// Do runs a command that must succeed.
func Do(tb testing.TB, s *testredis.Server, args ...any) {
	tb.Helper()
	require.NoError(tb, Admin(s).Do(context.Background(), args...).Err(), "%v on %s", args, s.Addr())
}

// Info returns one field of a section of INFO, or "" if it is missing or s is down.
func Info(s *testredis.Server, section, field string) string {
	_, rest, _ := strings.Cut(Admin(s).Info(context.Background(), section).Val(), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

// Independent starts n servers that know nothing of each other.
func Independent(tb testing.TB, n int) []*testredis.Server {
	tb.Helper()
	servers := make([]*testredis.Server, n)
	for i := range servers {
		servers[i] = testredis.New(tb)
	}
	return servers
}

func port(addr string) string {
	_, port, _ := net.SplitHostPort(addr)
	return port
}

// follows checks that each replica has a working link straight to the primary.
func (s Shard) follows() (err error) {
	for _, replica := range s.Replicas() {
		to, status := Info(replica, "replication", "master_port"), Info(replica, "replication", "master_link_status")
		err = errors.Join(err, Want(to == port(s.Primary.Addr()) && status == "up", replica.Addr()+" with its link to port "+to+" "+status))
	}
	return err
}

func (s Shard) awaitReplicas(tb testing.TB) {
	tb.Helper()
	require.NoError(tb, s.Primary.AwaitReplicas(len(s.Replicas())))
}

// IsPrimary reports whether s is up and calls itself a primary.
func IsPrimary(s *testredis.Server) bool { return Info(s, "replication", "role") == "master" }
