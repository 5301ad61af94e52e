//go:build unix

package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/examples/internal/demotest"
)

func TestMain(m *testing.M) { demotest.Main(m, main) }

func TestTheStoreRefusesTheStaleWrite(t *testing.T) {
	demotest.OnEach(t, func(t *testing.T, out string) {
		tokens := demotest.Numbers(t, out, `(?s)A writes with token (\d+): accepted.*B writes with token (\d+): accepted.*A writes with token (\d+): refused`)
		require.Greater(t, tokens[1], tokens[0])
		require.Equal(t, tokens[0], tokens[2])
		require.Contains(t, out, `the store has "written by B"`)
	})
}
