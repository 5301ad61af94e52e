package rig

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/testredis"
)

const (
	busPortOffset = 10000
	// Each connection on the cluster bus opens with a header that names its sender.
	senderFrom, senderTo = 40, 80
)

// Isolate cuts the primary off the cluster bus, in both directions, while its
// clients still reach it. Until rejoin, every node announces a relay as its bus
// port, and the relays drop what is to or from the primary.
func (c *Sharded) Isolate(s Shard) (rejoin func()) {
	id, err := Admin(s.Primary).Do(context.Background(), "cluster", "myid").Text()
	require.NoError(c.tb, err)
	running, stop := context.WithCancel(context.Background())
	joined, cut := context.WithCancel(running)
	defer cut()
	var healed atomic.Bool
	var relays sync.WaitGroup
	end := func() {
		stop()
		relays.Wait()
	}
	c.tb.Cleanup(end)

	ports := map[*testredis.Server]string{}
	for _, node := range c.Nodes() {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(c.tb, err)
		context.AfterFunc(running, func() { _ = listener.Close() })
		ports[node] = port(listener.Addr().String())
		lifetime := func(sender string) context.Context {
			if (node == s.Primary || sender == id) && !healed.Load() {
				return joined
			}
			return running
		}
		relays.Go(func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				relays.Go(func() { relay(running, conn, "127.0.0.1:"+busPort(node), lifetime) })
			}
		})
	}
	c.announce(ports)
	// A replica reconnects when its primary's address changes.
	c.Settle()

	return func() {
		healed.Store(true)
		for node := range ports {
			ports[node] = busPort(node)
		}
		c.announce(ports)
		end()
	}
}

func busPort(node *testredis.Server) string {
	n, _ := strconv.Atoi(port(node.Addr()))
	return strconv.Itoa(n + busPortOffset)
}

// announce returns once every node knows every other by its new bus port.
func (c *Sharded) announce(ports map[*testredis.Server]string) {
	for node, bus := range ports {
		Do(c.tb, node, "config", "set", "cluster-announce-bus-port", bus)
	}
	Await(c.tb, "the new bus ports to be known", func() (err error) {
		for node := range ports {
			known := Admin(node).ClusterNodes(context.Background()).Val()
			for other, bus := range ports {
				err = errors.Join(err, Want(other == node || strings.Contains(known, other.Addr()+"@"+bus), known))
			}
		}
		return err
	})
}

// relay forwards one connection for as long as its sender's lifetime lasts.
func relay(running context.Context, from net.Conn, target string, lifetime func(sender string) context.Context) {
	hangUp := func() { _ = from.Close() }
	defer hangUp()
	defer context.AfterFunc(running, hangUp)()
	header := make([]byte, senderTo)
	if _, err := io.ReadFull(from, header); err != nil {
		return
	}
	ctx := lifetime(string(header[senderFrom:]))
	defer context.AfterFunc(ctx, hangUp)()
	to, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	var replies sync.WaitGroup
	replies.Go(func() {
		_, _ = io.Copy(from, to)
		hangUp()
	})
	_, _ = io.Copy(to, io.MultiReader(bytes.NewReader(header), from))
	_ = to.Close()
	replies.Wait()
}
