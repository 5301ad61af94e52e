package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	"github.com/leasehold/leasehold/internal/testredis"
)

func describeMachine(ctx context.Context) (string, error) {
	s, err := testredis.Start()
	if err != nil {
		return "", err
	}
	defer s.Close()
	info := s.Client().InfoMap(ctx, "server")
	server := "Redis " + info.Item("Server", "redis_version")
	if version := info.Item("Server", "valkey_version"); version != "" {
		server = "Valkey " + version
	}
	return fmt.Sprintf("%d cores, %s/%s, %s, %s", runtime.NumCPU(), runtime.GOOS, runtime.GOARCH, runtime.Version(), server), info.Err()
}

func preamble(c *config, machine string) string {
	var versions []string
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, dep := range build.Deps {
			for _, name := range []string{"redsync", "redislock", "rueidis", "go-redis"} {
				if slices.Contains(strings.Split(dep.Path, "/"), name) {
					versions = append(versions, name+" "+dep.Version)
				}
			}
		}
	}
	return fmt.Sprintf(`%s; %s.

Each figure is the median of %d turns; a plain turn lasts %v. The range is that of the first figure. A lead is how many
times better the first row is than this one: under 1, this row wins. "Far" is a loopback link that adds %v a round trip.
`, machine, strings.Join(append(versions, "Redisson "+redissonVersion), ", "), c.rounds, c.duration, farLatency)
}

func listing(workloads []workload) string {
	var b strings.Builder
	for _, w := range workloads {
		fmt.Fprintf(&b, "%s: %s\n", w.name, w.about)
		for _, e := range w.entrants {
			fmt.Fprintf(&b, "\t%s\n", e.name)
		}
	}
	return b.String()
}

func (t table) markdown() string {
	header := []string{""}
	for i, m := range t.metrics {
		header = append(header, m.name)
		if i == 0 {
			header = append(header, "range")
		}
		if m.better != neither {
			header = append(header, "lead")
		}
	}
	var b strings.Builder
	fmt.Fprintf(&b, "\n### %s\n\n%s\n\n|%s |\n|---%s|\n", t.name, t.about, strings.Join(header, " | "), strings.Repeat("|--:", len(header)-1))
	for i, r := range t.rows {
		fmt.Fprintf(&b, "| %s | %s |\n", r.name, strings.Join(t.cells(i), " | "))
	}
	return b.String()
}

func (t table) cells(i int) (cells []string) {
	r, first := t.rows[i], t.rows[0]
	if errors.Is(r.err, errSkipped) {
		return []string{r.err.Error()}
	}
	if r.err != nil {
		return []string{"failed"}
	}
	for j, m := range t.metrics {
		cells = append(cells, number(r.median(m)))
		if j == 0 {
			cells = append(cells, number(slices.Min(r.values(m)))+"–"+number(slices.Max(r.values(m))))
		}
		switch {
		case m.better == neither:
		case i == 0 || first.err != nil:
			cells = append(cells, "")
		default:
			cells = append(cells, lead(m, first.median(m), r.median(m)))
		}
	}
	return cells
}

func lead(m metric, first, other float64) string {
	if first <= 0 || other <= 0 {
		return ""
	}
	if m.better == lower {
		first, other = other, first
	}
	return fmt.Sprintf("%.2f×", first/other)
}

// number keeps about three digits, and all of a whole part.
func number(v float64) string {
	switch size := math.Abs(v); {
	case size >= 100 || v == math.Trunc(v):
		digits := strconv.FormatFloat(size, 'f', 0, 64)
		for i := len(digits) - 3; i > 0; i -= 3 {
			digits = digits[:i] + "," + digits[i:]
		}
		if v < 0 {
			return "-" + digits
		}
		return digits
	case size >= 10:
		return strconv.FormatFloat(v, 'f', 1, 64)
	default:
		return strconv.FormatFloat(v, 'f', 2, 64)
	}
}
