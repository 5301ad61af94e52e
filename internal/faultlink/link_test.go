package faultlink_test

import (
	"bufio"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/faultlink"
)

const patience = 10 * time.Second

// client speaks to Redis with no handshake and no retries.
type client struct {
	net.Conn
	tb      testing.TB
	replies *bufio.Reader
}

func setUp(tb testing.TB) (*miniredis.Miniredis, *faultlink.Link, *client) {
	tb.Helper()
	server := miniredis.RunT(tb)
	link := faultlink.New(tb, server.Addr())
	return server, link, dial(tb, link)
}

func dial(tb testing.TB, link *faultlink.Link) *client {
	tb.Helper()
	conn, err := net.Dial("tcp", link.Addr())
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = conn.Close() })
	return &client{conn, tb, bufio.NewReader(conn)}
}

const incr = "*2\r\n$4\r\nINCR\r\n$1\r\nk\r\n"

func (c *client) send() {
	_, err := io.WriteString(c, incr)
	require.NoError(c.tb, err)
}

func (c *client) receive(wait time.Duration) (string, error) {
	require.NoError(c.tb, c.SetReadDeadline(time.Now().Add(wait)))
	return c.replies.ReadString('\n')
}

func (c *client) expect(want string) {
	got, err := c.receive(patience)
	require.NoError(c.tb, err)
	assert.Equal(c.tb, want+"\r\n", got)
}

func (c *client) expectNothing() {
	_, err := c.receive(30 * time.Millisecond)
	require.ErrorIs(c.tb, err, os.ErrDeadlineExceeded)
}

func (c *client) expectClosed() {
	_, err := c.receive(patience)
	require.Error(c.tb, err)
	require.NotErrorIs(c.tb, err, os.ErrDeadlineExceeded)
}

func await(t *testing.T, event <-chan struct{}) {
	t.Helper()
	select {
	case <-event:
	case <-time.After(patience):
		t.Fatal("the event never came")
	}
}

func TestLatencyAndStats(t *testing.T) {
	_, link, c := setUp(t)
	for i, latency := range []time.Duration{time.Millisecond, 30 * time.Millisecond} {
		link.SetLatency(latency)
		sent := time.Now()
		c.send()
		c.expect([]string{":1", ":2"}[i])
		assert.GreaterOrEqual(t, time.Since(sent), latency)
	}
	assert.Equal(t, faultlink.Stats{
		Requests: 2, RoundTrips: 2, RequestBytes: 2 * int64(len(incr)), ReplyBytes: 8, Accepted: 1, Open: 1,
	}, link.Stats())
	require.NoError(t, c.Close())
	assert.Eventually(t, func() bool { return link.Stats().Open == 0 }, patience, time.Millisecond)
}

func TestSilence(t *testing.T) {
	server, link, c := setUp(t)
	link.Silence(faultlink.Requests)
	c.send()
	c.expectNothing()
	assert.False(t, server.Exists("k"))
	link.Resume()
	c.expect(":1")

	link.Silence(faultlink.Replies)
	c.send()
	require.Eventually(t, func() bool { n, _ := server.Get("k"); return n == "2" }, patience, time.Millisecond)
	c.expectNothing()
	link.Resume()
	c.expect(":2")
}

func TestRefuseAndCut(t *testing.T) {
	_, link, c := setUp(t)
	c.send()
	c.expect(":1")
	link.Refuse()
	if refused, err := net.Dial("tcp", link.Addr()); err == nil { // the reset may beat the dial
		(&client{refused, t, bufio.NewReader(refused)}).expectClosed()
		_ = refused.Close()
	}
	c.send()
	c.expect(":2")
	link.Cut()
	c.expectClosed()

	link.Resume()
	c = dial(t, link)
	c.send()
	c.expect(":3")
}

func TestDropsStrikeOnce(t *testing.T) {
	server, link, c := setUp(t)
	link.DropRequest(faultlink.Contains("INCR", "another key"))
	request, reply := link.DropRequest(faultlink.Contains("INCR")), link.DropReply(faultlink.Contains("INCR"))
	c.send()
	await(t, request.Fired())
	c.expectClosed()
	assert.False(t, server.Exists("k"))

	c = dial(t, link)
	c.send()
	await(t, reply.Fired())
	c.expectClosed()

	c = dial(t, link)
	c.send()
	c.expect(":2")
}

func TestHoldReply(t *testing.T) {
	server, link, c := setUp(t)
	rule := link.HoldReply(faultlink.Contains())
	c.send()
	await(t, rule.Fired())
	assert.True(t, server.Exists("k"))
	c.expectNothing()
	rule.Release()
	c.expect(":1")
}

func TestHeldRequestOutlivesItsClient(t *testing.T) {
	server, link, c := setUp(t)
	rule := link.HoldRequest(faultlink.Contains())
	c.send()
	await(t, rule.Fired())
	require.NoError(t, c.Close())
	require.Eventually(t, func() bool { return link.Stats().Open == 0 }, patience, time.Millisecond)

	c = dial(t, link)
	c.send()
	c.expect(":1")
	rule.Release()
	await(t, rule.Answered())
	server.CheckGet(t, "k", "2")
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, latency := range []time.Duration{0, time.Millisecond} {
		b.Run(latency.String(), func(b *testing.B) {
			_, link, c := setUp(b)
			link.SetLatency(latency)
			for b.Loop() {
				c.send()
				_, err := c.receive(patience)
				require.NoError(b, err)
			}
		})
	}
}

func TestRetargetMovesOnlyNewConnections(t *testing.T) {
	_, link, old := setUp(t)
	old.send()
	old.expect(":1")
	link.Retarget(miniredis.RunT(t).Addr())
	fresh := dial(t, link)
	fresh.send()
	fresh.expect(":1")
	old.send()
	old.expect(":2")
}
