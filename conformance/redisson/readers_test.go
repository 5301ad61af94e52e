package redisson

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// noWriter returns a check that writers of both languages are kept out.
func (s *stage) noWriter(n string) func() {
	writers := []owner{s.owner(golang, write, n), s.owner(java, write, n)}
	return func() {
		s.t.Helper()
		for _, w := range writers {
			require.False(s.t, try(w, long), "a writer (%T) got in beside a reader", w)
		}
	}
}

// timeoutKey is where Redisson keeps the lease of one of its readers.
func timeoutKey(reader *javaOwner) string {
	stem := reader.names[0]
	if !strings.Contains(stem, "{") {
		stem = "{" + stem + "}"
	}
	return stem + ":" + reader.ask("owner") + ":rwlock_timeout:1"
}

func TestRedissonReadersHoldTogether(t *testing.T) {
	eachOf(t, []side{java, golang}, func(t *testing.T, s *stage, first side) {
		names := []string{name(), "{tenant}" + name()}
		if !s.cluster {
			names = append(names, "a{b"+name(), "a}b"+name())
		}
		for _, n := range names {
			for _, order := range [][]int{{0, 1, 2, 3}, {0, 2, 1, 3}, {3, 1, 2, 0}} {
				var readers []owner
				for _, d := range []side{first, first.other(), first, first.other()} {
					readers = append(readers, s.holder(d, read, long, n))
				}
				info, err := s.client.Inspect(t.Context(), n)
				require.NoError(t, err)
				require.Len(t, info.Holders, 4)
				check := s.noWriter(n)
				for _, i := range order {
					check()
					readers[i].unlock()
				}
				require.False(t, s.exists(n))
			}
		}
	})
}

// A brief reader's release, or its lapse, leaves a longer one its whole lease.
func TestRedissonBriefReaderDropsNoOther(t *testing.T) {
	t.Parallel()
	eachOf(t, []side{java, golang}, func(t *testing.T, s *stage, d side) {
		n := name()
		lasting := s.holder(d, read, long, n)
		s.holder(d.other(), read, lease, n).unlock()
		require.Greater(t, s.ttl(n), long/2)
		s.holder(d.other(), read, 2*time.Second, n)
		throughout(lease+time.Second, s.noWriter(n))
		require.Greater(t, s.ttl(n), long/2)
		lasting.unlock()
		require.False(t, s.exists(n), "the lapsed reader was kept")
	})
}

// A long reader's release leaves a briefer one no more than its own lease.
func TestRedissonLongReaderProlongsNoOther(t *testing.T) {
	t.Parallel()
	eachOf(t, []side{java, golang}, func(t *testing.T, s *stage, d side) {
		const brief = time.Minute
		for _, briefFirst := range []bool{true, false} {
			n := name()
			if briefFirst {
				s.holder(d.other(), read, brief, n)
			}
			lasting := s.holder(d, read, long, n)
			if !briefFirst {
				s.holder(d.other(), read, brief, n)
			}
			// Passers-by make each side rewrite the hash's TTL.
			s.holder(java, read, long/2, n).unlock()
			s.holder(golang, read, long/2, n).unlock()
			lasting.unlock()
			require.Less(t, s.ttl(n), brief+time.Second)
			require.Greater(t, s.ttl(n), brief-patience)
		}
	})
}

// Java's renewal cuts the hash's TTL to its own lease, whoever else reads.
func TestRedissonJavaRenewalDropsNoGoReader(t *testing.T) {
	t.Parallel()
	everywhere(t, func(t *testing.T, s *stage) {
		n := name()
		reader := s.goOwner(read, n)
		require.True(t, try(reader, long))
		renewing := s.holder(java, read, renewed, n)
		await(t, "Java's renewal", func() bool { return s.ttl(n) <= lease })
		renewing.unlock()
		require.WithinDuration(t, time.Now(), reader.holds[0].Until(), lease, "Go relies on more than Java may leave it")

		// Only Java asks, so nothing but the reader itself can repair its lease.
		require.False(t, s.owner(java, write, n).start(2*lease, long)())
		require.Greater(t, s.ttl(n), long/2)
		s.holder(java, read, lease, n).unlock()
		require.Greater(t, s.ttl(n), long/2)
		reader.unlock()
		require.False(t, s.exists(n))
	})
}

func TestRedissonRenewingReadersOutliveEachOther(t *testing.T) {
	t.Parallel()
	eachOf(t, []side{java, golang}, func(t *testing.T, s *stage, d side) {
		n := name()
		leaving, staying := s.holder(d, read, renewed, n), s.holder(d.other(), read, renewed, n)
		require.True(t, try(staying, renewed))
		throughout(lease+time.Second, s.noWriter(n))
		leaving.unlock()
		throughout(lease+time.Second, s.noWriter(n))
		staying.unlock()
		staying.unlock()
		require.False(t, s.exists(n))
	})
}

// A Go reader whose lease is over is out for Go, whatever Java has renewed.
func TestRedissonLapsedGoReaderBesideJavaRenewals(t *testing.T) {
	t.Parallel()
	everywhere(t, func(_ *testing.T, s *stage) {
		n := name()
		renewing := s.holder(java, read, renewed, n)
		s.holder(golang, read, lease, n)
		time.Sleep(lease + time.Second)
		renewing.unlock()
		s.holder(golang, write, long, n)
	})
}

func TestRedissonJavaReaderOfManyLocks(t *testing.T) {
	t.Parallel()
	together(t, append([]setup{{version: batching}}, setups...), func(t *testing.T, at setup) {
		s := at.open(t)
		// The tag puts all in one slot, and so in one batch of renewals.
		tag := "{" + name() + "}"
		var (
			readers   []*javaOwner
			besides   []owner
			noWriters []func()
		)
		for i := range 6 {
			reader := s.jvm.owner(t, read, tag+name())
			require.True(t, try(reader, renewed))
			readers, noWriters = append(readers, reader), append(noWriters, s.noWriter(reader.names[0]))
			if i >= 2 {
				besides = append(besides, s.holder(golang, read, []time.Duration{renewed, long}[i%2], reader.names...))
			}
		}
		check := func() {
			for i, reader := range readers {
				noWriters[i]()
				if i%3 == 0 {
					s.holder(golang, read, renewed, reader.names...).unlock()
				}
			}
		}
		throughout(2*lease, check)

		var bare int
		for _, reader := range readers {
			if !s.exists(timeoutKey(reader)) {
				bare++
			}
		}
		require.Equal(t, s.version == batching, bare > 0, "%d living readers have no timeout key", bare)
		for _, reader := range besides {
			reader.unlock()
		}
		throughout(time.Second, check)
		for _, reader := range readers {
			info, err := s.client.Inspect(t.Context(), reader.names[0])
			require.NoError(t, err)
			require.Len(t, info.Holders, 1)
			require.Equal(t, 1, reader.depth())
			reader.unlock()
			require.False(t, s.exists(reader.names[0]))
		}
	})
}

// A Java writer may take the read lock too, and keep it after the write lock.
func TestRedissonJavaWriterDowngrades(t *testing.T) {
	t.Parallel()
	everywhere(t, func(t *testing.T, s *stage) {
		n := name()
		writer := s.jvm.owner(t, write, n)
		reader := writer.as(read)
		require.True(t, try(writer, long))
		require.True(t, try(reader, time.Second))
		require.False(t, try(s.goOwner(read, n), long))

		// To Java the reader now holds for as long as the hash lasts.
		key := timeoutKey(reader)
		await(t, "the timeout key to go", func() bool { return !s.exists(key) })
		got := s.goOwner(read, n)
		entered := got.start(patience, long)
		writer.unlock()
		require.True(t, entered())
		got.unlock()
		s.noWriter(n)()
		reader.unlock()
		s.holder(golang, write, long, n)
	})
}

func TestRedissonBreakOneReader(t *testing.T) {
	everywhere(t, func(t *testing.T, s *stage) {
		n := name()
		broken := s.jvm.owner(t, read, n)
		require.True(t, try(broken, long))
		others := []owner{s.holder(java, read, long/4, n), s.holder(golang, read, long/4, n)}
		require.True(t, s.breakOwner(n, broken.ask("owner")))
		require.Less(t, s.ttl(n), long/2)
		requireLost(t, broken)
		for _, reader := range others {
			s.noWriter(n)()
			reader.unlock()
		}
		require.False(t, s.exists(n))
	})
}
