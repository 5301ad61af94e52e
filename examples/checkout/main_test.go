package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/examples/internal/demotest"
)

func TestMain(m *testing.M) { demotest.Main(m, main) }

func TestOnlyTheLockStopsOverselling(t *testing.T) {
	demotest.OnEach(t, func(t *testing.T, out string) {
		require.Greater(t, demotest.Numbers(t, out, `without the lock: (\d+) sold`)[0], int64(stock))
		require.Contains(t, out, "with the lock: 10 sold, 30 turned away, and the stock says 0\n")
	})
}

func TestABadURLIsNamedWithoutItsPassword(t *testing.T) {
	out, err := demotest.Run(t, "redis://user:secret@127.0.0.1:port")
	require.ErrorContains(t, err, "REDIS_URL")
	require.NotContains(t, out+err.Error(), "secret")
}
