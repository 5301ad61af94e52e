package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/examples/internal/demotest"
)

func TestMain(m *testing.M) { demotest.Main(m, main) }

func TestTheLateReaderWaitsBehindTheWriter(t *testing.T) {
	demotest.OnEach(t, func(t *testing.T, out string) {
		require.Equal(t, 2, strings.Count(out, "an early reader sees the price 10\n"))
		require.Contains(t, out, "2 are inside, and 2 wait\n")
		require.Regexp(t, "the writer sets the price to 12\nthe late reader sees the price 12\n$", out)
	})
}
