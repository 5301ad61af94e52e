package main

import (
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/examples/internal/demotest"
)

func TestMain(m *testing.M) { demotest.Main(m, main) }

func TestOneIsServedAndACrashFreesTheLock(t *testing.T) {
	demotest.OnEach(t, func(t *testing.T, out string) {
		pids := demotest.Numbers(t, out, `A is process (\d+).*\n.*B is process (\d+)`)
		require.NotEqual(t, pids[0], pids[1])
		require.Equal(t, 1, strings.Count(out, ": 200 Order 42 is paid.\n"))
		require.Equal(t, 1, strings.Count(out, ": 409 "+payRule.Busy+"\n"))

		n := demotest.Numbers(t, out, `process (\d+) is dead, with (\d+) ms .*\n  B, after (\d+) refusals and (\d+) ms: 200 Order 43 is paid`)
		dead, left, refusals, waited := n[0], n[1], n[2], n[3]
		require.Equal(t, pids[0], dead)
		require.LessOrEqual(t, left, payRule.Lease.Milliseconds())
		require.Positive(t, refusals)
		require.GreaterOrEqual(t, waited+2, left, "B got in before the lease ended, beyond rounding")
	}, "-port-a", "0", "-port-b", "0")
}

func TestAPortInUseIsNamed(t *testing.T) {
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	_, port, err := net.SplitHostPort(taken.Addr().String())
	require.NoError(t, err)

	_, err = demotest.Run(t, "", "-port-a", "0", "-port-b", port)
	require.ErrorContains(t, err, taken.Addr().String())
	require.ErrorContains(t, err, "-port-b")
}
