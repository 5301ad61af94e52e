package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/examples/internal/demotest"
)

func TestMain(m *testing.M) { demotest.Main(m, main) }

func TestEveryExportRunsWithinTheLimit(t *testing.T) {
	demotest.OnEach(t, func(t *testing.T, out string) {
		require.Equal(t, len(needs), strings.Count(out, " takes "))
		require.Contains(t, out, "at most 4 connections were in use, and 4 permits are free again\n")
	})
}
