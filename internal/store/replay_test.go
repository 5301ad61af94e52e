package store

import (
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/primary"
)

// Nothing is durable while one replica is away. If that one takes over, it lacks the
// oldest releases. If another does, it lacks the newest.
func TestAFullLogKeepsTheOldestAndTheNewest(t *testing.T) {
	const releases = 2 * maxPages
	var log releaseLog
	standing, op := &primary.Standing{Server: &primary.Server{}, At: 1}, &Op{}
	op.Key = strings.Repeat("k", pageBytes/2) // Each takes a page.
	for i := range releases {
		op.ID = strconv.Itoa(i)
		log.add(standing, op)
	}
	pages, _ := log.sweep(func(*primary.Server) bool { return true })
	require.Len(t, pages, maxPages)
	var kept []string
	for _, p := range pages {
		_, rest := cutText(p.data[1:])
		id, _ := cutText(rest)
		kept = append(kept, id)
	}
	for _, i := range []int{0, maxPages / 2, releases - maxPages/16, releases - 1} {
		require.True(t, slices.Contains(kept, strconv.Itoa(i)), "release %d", i)
	}
}
