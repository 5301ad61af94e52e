package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/examples/internal/demotest"
)

func TestMain(m *testing.M) { demotest.Main(m, main) }

func TestNoTransferIsLost(t *testing.T) {
	demotest.OnEach(t, func(t *testing.T, out string) {
		require.Contains(t, out, "cash: 80\nsavings: 110\ntax: 110\ntotal: 300\n")
	})
}
