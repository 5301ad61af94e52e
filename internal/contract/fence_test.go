package contract

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/testredis"
)

var fencedKinds = []lockKind{asMutex, asWriter}

func (s scene) fenced() subject { return s.lock(s.client(), leasehold.Fenced()) }

// token takes and releases the lock, and returns the token that it had.
func (l subject) token() int64 {
	l.e.t.Helper()
	a := l.enter()
	a.release()
	return a.hold.Token()
}

func TestTheTokenRisesWithEveryOwner(t *testing.T) {
	contract(t, fencedKinds, queuedTopologies, func(t *testing.T, s scene) {
		a, b := s.fenced(), s.fenced()
		tokens := []int64{time.Now().UnixMicro() - 1, a.token(), b.token(), a.token()}

		// After an expiry, on an offer, and on a claim.
		_, expires := a.hold(shortLease)
		first, second, third := b.queue(), a.queue(), b.queueIn(t.Context(), shortLease)
		inTurn(t, first.granted().hold, second, third)

		tokens = append(tokens, expires.Token(), first.hold.Token(), second.hold.Token(), third.hold.Token(), a.token())
		assert.IsIncreasing(t, append(tokens, time.Now().UnixMicro()+1))
	})
}

func TestTheTokenIsTheSameOnReentryAndInTheContext(t *testing.T) {
	contract(t, fencedKinds, oneServer, func(t *testing.T, s scene) {
		c := s.client()
		a := s.lock(c, leasehold.Fenced())
		carries := func(ctx context.Context, want int64) {
			t.Helper()
			token, ok := leasehold.TokenFrom(ctx)
			assert.Equal(t, want, token)
			assert.Equal(t, want != 0, ok)
		}
		ctx, plain := s.named(c, "plain").hold(longLease)
		assert.Zero(t, plain.Token())
		carries(t.Context(), 0)
		carries(ctx, 0)
		_ = s.named(c, "plain", leasehold.Fenced()).fails(ctx, 0, longLease, leasehold.ErrInvalid)

		ctx, outer := a.hold(longLease)
		require.Positive(t, outer.Token())
		for _, l := range []subject{a, s.lock(c)} {
			var inner *leasehold.Hold
			ctx, inner = l.holdIn(ctx, longLease)
			assert.Equal(t, outer.Token(), inner.Token())
		}
		ctx, _ = s.named(c, "unfenced").holdIn(ctx, longLease)
		carries(ctx, outer.Token())
		ctx, innermost := s.named(c, "fenced", leasehold.Fenced()).holdIn(ctx, longLease)
		carries(ctx, innermost.Token())
	})
}

func TestAReaderHasNoToken(t *testing.T) {
	contract(t, []lockKind{asReader}, oneServer, func(t *testing.T, s scene) {
		assert.Zero(t, s.fenced().token())
	})
}

func TestAResentRequestKeepsItsToken(t *testing.T) {
	contract(t, fencedKinds, oneServer, func(t *testing.T, s scene) {
		c, link := s.linked()
		a := s.lock(c, leasehold.Fenced())
		before := a.token()
		rule := link.DropReply(sends("take"))
		resent := a.token()
		receive(t, rule.Fired())
		assert.IsIncreasing(t, []int64{before, resent, a.token()})
	})
}

func TestTheTokenRisesThoughTheClockHasGoneBack(t *testing.T) {
	contract(t, fencedKinds, oneServer, func(t *testing.T, s scene) {
		a := s.fenced()
		counter, ahead := a.keys[0]+":token", time.Now().Add(time.Hour).UnixMicro()
		s.command("set", counter, ahead, "ex", 60)
		assert.Equal(t, ahead+1, a.token())
		assert.Equal(t, ahead+2, a.token())
		assert.Greater(t, s.rdb.PTTL(t.Context(), counter).Val(), time.Hour, "the counter must last until the clock has passed it")
	})
}

func TestTheTokenRisesAfterAFlushOrARestart(t *testing.T) {
	onOwnServer(t, fencedKinds, func(t *testing.T, s scene, server *testredis.Server) {
		a := s.fenced()
		tokens := []int64{a.token()}
		s.command("flushall")
		tokens = append(tokens, a.token())
		require.NoError(t, server.Restart())
		assert.IsIncreasing(t, append(tokens, a.token()))
	})
}

func TestFencedIsRefusedWhereItCannotWork(t *testing.T) {
	contract(t, exclusiveKinds, []topology{onRedis, onRedisson, onQuorum}, func(t *testing.T, s scene) {
		if s.queued() && (s.kind == asMutex || s.kind == asWriter) {
			assert.Positive(t, s.fenced().token())
			return
		}
		_ = s.fenced().fails(t.Context(), patience, longLease, leasehold.ErrInvalid)
		assert.Empty(t, s.storedKeys())
	})
}
