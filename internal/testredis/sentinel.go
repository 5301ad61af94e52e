package testredis

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// MasterName is the name under which the sentinels know the Pair.
	MasterName = "main"
	// SentinelDownAfter is how long a server may be silent before it counts as down.
	SentinelDownAfter = time.Second
	// SentinelFailoverTimeout bounds one attempt at a failover. A split vote is
	// held again after twice as long.
	SentinelFailoverTimeout = 3 * time.Second
)

// Sentinel is a Pair watched by three sentinels.
type Sentinel struct {
	Pair
	Sentinels []*Server
}

// StartSentinel returns once the sentinels know the replica and one another.
// args go to the Pair.
func StartSentinel(args ...string) (*Sentinel, error) {
	s := new(Sentinel)
	if err := s.start(args); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Sentinel) start(args []string) (err error) {
	if err := s.Pair.start(args); err != nil {
		return err
	}
	config := fmt.Sprintf(`sentinel monitor %[1]s %s %d 2
sentinel down-after-milliseconds %[1]s %[4]d
sentinel failover-timeout %[1]s %[5]d
`, MasterName, host, s.Primary.port, SentinelDownAfter.Milliseconds(), SentinelFailoverTimeout.Milliseconds())
	if s.Sentinels, err = s.owned.startMany(3, config, []string{"--sentinel"}); err != nil {
		return err
	}
	return await("the sentinels to meet", func() (err error) {
		for _, sentinel := range s.Sentinels {
			err = errors.Join(err,
				sentinel.says("slaves=1,sentinels=3", 1, "info", "sentinel"),
				sentinel.says("master-link-status:ok", 1, "sentinel", "replicas", MasterName))
		}
		return err
	})
}

// Addrs returns the sentinels' addresses.
func (s *Sentinel) Addrs() []string { return addrs(s.Sentinels) }

// Client returns a new failover client with default options, which Close closes.
func (s *Sentinel) Client() *redis.Client {
	return own(&s.owned, redis.NewFailoverClient(&redis.FailoverOptions{MasterName: MasterName, SentinelAddrs: s.Addrs()}))
}

// Current returns the server that most sentinels call the primary, and one other.
func (s *Sentinel) Current() (primary, replica *Server, err error) {
	votes := map[string]int{}
	for _, sentinel := range s.Sentinels {
		addr, err := sentinel.admin.Do(context.Background(), "sentinel", "get-master-addr-by-name", MasterName).StringSlice()
		if err != nil {
			continue
		}
		if votes[addr[1]]++; votes[addr[1]] < 2 {
			continue
		}
		if addr[1] == strconv.Itoa(s.Primary.port) {
			return s.Primary, s.Replica, nil
		}
		if s.Spare != nil && addr[1] == strconv.Itoa(s.Spare.port) {
			return s.Spare, s.Primary, nil
		}
		return s.Replica, s.Primary, nil
	}
	return nil, nil, errors.New("no two sentinels agree on a primary")
}

// AwaitPrimary returns once most sentinels call want the primary.
func (s *Sentinel) AwaitPrimary(want *Server) error {
	return await(want.Addr()+" to be the primary", func() error {
		primary, _, err := s.Current()
		if err == nil && primary != want {
			return fmt.Errorf("it is %s", primary.Addr())
		}
		return err
	})
}

// Failover forces a failover and returns the new primary. The old one goes on
// taking writes until the sentinels demote it, about ten seconds later. It is
// for a Pair with no Spare, where the successor is known.
func (s *Sentinel) Failover() (*Server, error) {
	_, replica, err := s.Current()
	if err != nil {
		return nil, err
	}
	if err := await("a failover to start", func() error { return s.Sentinels[0].do("sentinel", "failover", MasterName) }); err != nil {
		return nil, err
	}
	return replica, s.AwaitPrimary(replica)
}
