package testredis

import (
	"errors"
	"os"
	"testing"
)

// New is Start for a test. With no binary it skips the test, or fails it when
// CI is "true", as the other New functions do.
func New(tb testing.TB, args ...string) *Server {
	tb.Helper()
	s, err := Start(args...)
	return adopt(tb, s, err)
}

// NewPair is StartPair for a test.
func NewPair(tb testing.TB, args ...string) *Pair {
	tb.Helper()
	p, err := StartPair(args...)
	return adopt(tb, p, err)
}

// NewSentinel is StartSentinel for a test.
func NewSentinel(tb testing.TB, args ...string) *Sentinel {
	tb.Helper()
	s, err := StartSentinel(args...)
	return adopt(tb, s, err)
}

// NewCluster is StartCluster for a test.
func NewCluster(tb testing.TB, primaries int, withReplicas bool, args ...string) *Cluster {
	tb.Helper()
	c, err := StartCluster(primaries, withReplicas, args...)
	return adopt(tb, c, err)
}

func adopt[T interface{ Close() }](tb testing.TB, started T, err error) T {
	tb.Helper()
	if errors.Is(err, ErrNoBinary) && os.Getenv("CI") != "true" {
		tb.Skip(err)
	}
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(started.Close)
	return started
}
