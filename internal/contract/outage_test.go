package contract

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/mockproxy"
	"github.com/leasehold/leasehold/internal/testredis"
)

// releasesAfterAll checks that an Unlock which fails is completed once mend has run.
// The lease outlasts the test, so nothing else can let the rival in.
func (s scene) releasesAfterAll(h *leasehold.Hold, mend func()) {
	s.t.Helper()
	requireOnly(s.t, h.Unlock(), leasehold.ErrUnavailable)
	time.Sleep(1500 * time.Millisecond) // A re-send in the background fails too.
	mend()
	s.rival().enter()
}

func TestAnUnlockDuringAnOutageCompletes(t *testing.T) {
	inEachOutage(t, allKinds, []topology{onRedis, onRedisson}, func(_ *testing.T, s scene, outage func(*faultlink.Link)) {
		a, link := s.faulty()
		_, h := a.hold(longLease)
		outage(link)
		s.releasesAfterAll(h, func() {
			link.Cut() // What the link has kept back must not be what releases the lock.
			link.Resume()
		})
	})
}

func TestAnUnlockDuringAPauseCompletes(t *testing.T) {
	onOwnServer(t, layoutKinds, func(_ *testing.T, s scene, _ *testredis.Server) {
		_, h := s.lock(s.client()).hold(longLease)
		s.command("client", "pause", time.Minute.Milliseconds(), "write")
		s.releasesAfterAll(h, func() {
			s.command("client", "kill", "type", "normal") // The paused requests go with their connections.
			s.command("client", "unpause")
		})
	})
}

func TestAnUnlockWithARotatedPasswordCompletes(t *testing.T) {
	onOwnServer(t, layoutKinds, func(t *testing.T, s scene, _ *testredis.Server) {
		var password atomic.Value
		password.Store("old-secret")
		s.command("acl", "setuser", "app", "on", ">old-secret", "~*", "&*", "+@all")
		_, h := s.lock(s.clientWith(redis.UniversalOptions{Addrs: s.addrs, CredentialsProvider: func() (string, string) {
			return "app", password.Load().(string)
		}})).hold(longLease)
		s.command("acl", "setuser", "app", "resetpass", ">new-secret")
		s.command("client", "kill", "user", "app")
		s.releasesAfterAll(h, func() { password.Store("new-secret") })
		assert.NotContains(t, s.logs.String(), "secret")
	})
}

func TestReleasesAndRenewalsGoAheadOfNewRequests(t *testing.T) {
	onEach(t, []topology{onRedis}, func(t *testing.T, e *env) {
		const lease, crowd = 6 * time.Second, 3000
		var (
			gated   atomic.Bool
			gate    = make(chan struct{})
			arrived syncList[[]string]
		)
		open := sync.OnceFunc(func() { close(gate) })
		defer open()
		// Each call that is let through frees its connection for the next batch.
		c := e.clientWith(e.proxied(func(args []string, pass func() mockproxy.Reply) mockproxy.Reply {
			if gated.Load() {
				arrived.add(args)
				if carries(args, "take") {
					<-gate
				}
			}
			return pass()
		}), withPatience, leasehold.WithLease(lease))
		s := scene{e, asMutex}
		leavingCtx, leaving := s.named(c, "leaving").hold(longLease)
		ctx, staying := s.named(c, "staying").hold(leasehold.AutoRenew)
		sent := func(op string) (n int) {
			for _, args := range arrived.all() {
				n += carried(args, op)
			}
			return n
		}

		gated.Store(true)
		for _, name := range numbered(crowd) {
			s.named(c, name).start(t.Context(), 0, longLease)
		}
		eventually(t, "every connection is busy", func() bool { return len(arrived.all()) >= 8 })
		released := make(chan error, 1)
		go func() { released <- leaving.Unlock() }()
		receive(t, leavingCtx.Done())
		eventually(t, "the release and a renewal are sent", func() bool {
			time.Sleep(100 * time.Millisecond)
			if sent("release") == 0 {
				gate <- struct{}{}
			}
			return sent("release") > 0 && sent("renew") > 0
		})
		assert.Less(t, sent("take"), crowd, "they have waited behind every new request")
		open()
		require.NoError(t, receive(t, released))
		require.NoError(t, ctx.Err())
		require.NoError(t, staying.Err())
	})
}

// The work was over in time, so nothing was lost.
func TestAReleaseThatArrivesAfterTheLeaseIsNoLoss(t *testing.T) {
	contract(t, allKinds, oneServer, func(t *testing.T, s scene) {
		c, link := s.linked(withPatience)
		_, h := s.lock(c).hold(2 * time.Second)
		link.Silence(faultlink.Requests)
		unlocked := make(chan error, 1)
		go func() { unlocked <- h.Unlock() }()
		s.drains()
		link.Resume()
		require.NoError(t, receive(t, unlocked))
	})
}
