package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/examples/internal/demotest"
)

func TestMain(m *testing.M) { demotest.Main(m, main) }

func TestTheCoordinatorWaitsForEveryShard(t *testing.T) {
	demotest.OnEach(t, func(t *testing.T, out string) {
		require.Equal(t, shards, strings.Count(out, "has imported"))
		require.Regexp(t, "the coordinator finds 600 rows\n$", out)
	})
}
