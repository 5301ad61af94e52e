package main

import (
	"context"
	"encoding/xml"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold/internal/testredis"
)

func TestRunPrintsTablesAndAChart(t *testing.T) {
	testredis.New(t).Close() // skips without a server
	svg := filepath.Join(t.TempDir(), "chart.svg")
	var out strings.Builder
	require.NoError(t, run(t.Context(), []string{
		"-workloads", "^(trips|many-64|hot-16x1|waiters|list)$", "-entrants", "^leasehold$|^redsync$|Wrap|waiters|locks",
		"-rounds", "1", "-duration", "20ms", "-holds", "1000", "-svg", svg,
	}, &out))
	assert.Contains(t, out.String(), "| leasehold | 1 | 1–1 | 1 |\n")
	assert.Contains(t, out.String(), "| Wrap | 1 | 1–1 | 1 |\n")
	assert.Contains(t, out.String(), "| 1,000 locks |")

	data, err := os.ReadFile(svg)
	require.NoError(t, err)
	var chart struct {
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(data, &chart))
	assert.Contains(t, chart.Texts, "redsync")
}

func TestBesideAddsTheLibraryAtACommit(t *testing.T) {
	testredis.New(t).Close()
	if err := exec.Command("git", "cat-file", "-e", "56f5ae3").Run(); err != nil && os.Getenv("CI") != "true" {
		t.Skip("it needs a git clone with the project's history")
	}
	var out strings.Builder
	args := []string{"-workloads", "^trips$", "-entrants", "^leasehold$|^redsync$", "-rounds", "2", "-duration", "20ms", "-svg", "", "-beside"}
	require.NoError(t, run(t.Context(), append(args, "56f5ae3"), &out))
	assert.Contains(t, out.String(), "| leasehold at 56f5ae3 | 1 | 1–1 |")
	assert.NotContains(t, out.String(), "redsync at")
	require.ErrorContains(t, run(t.Context(), append(args, "no-such-commit"), &out), "-beside no-such-commit")
}

func TestALockThatDoesNotExcludeFails(t *testing.T) {
	testredis.New(t).Close()
	noLock := library{"no lock", func(*turn, target, terms) (locker, error) {
		return func(ctx context.Context, _ string, work func(context.Context) error) error { return work(ctx) }, nil
	}}
	w := workload{metrics: []metric{cycleRate}, entrants: load{goroutines: 4, hot: true, works: true, far: true}.entrants(noLock)}
	result := w.run(t.Context(), &config{rounds: 1, duration: 100 * time.Millisecond}, nil)
	require.ErrorIs(t, result.err(), errOverlap)
	assert.Contains(t, result.markdown(), "| no lock | failed |")
}

func TestEntrantsTakeTurnsAndTheMedianIsShown(t *testing.T) {
	var order string
	scripted := func(name string, figures ...float64) entrant {
		return entrant{name, func(*turn) (sample, error) {
			figure := figures[strings.Count(order, name)]
			order += name
			return sample{cycleRate: figure * 1000, worstWait: figure}, nil
		}}
	}
	w := workload{metrics: []metric{cycleRate, worstWait}, entrants: []entrant{scripted("a", 9, 4, 1), scripted("b", 2, 1.5, 7)}}
	text := w.run(t.Context(), &config{rounds: 3}, nil).markdown()
	assert.Equal(t, "abbaab", order)
	assert.Contains(t, text, "| a | 4,000 | 1,000–9,000 |  | 4 |  |\n")
	assert.Contains(t, text, "| b | 2,000 | 1,500–7,000 | 2.00× | 2 | 0.50× |\n")
}
