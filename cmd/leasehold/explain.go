package main

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
)

var errClusterNode = exitf(exitUsage, "the server is part of a cluster; write its URL as redis+cluster://HOST:PORT")

// explain gives a verb's error its exit status, and says what to change where that is known.
func (s *session) explain(ctx context.Context, err error) *exit {
	var e *exit
	_, moved := redis.IsMovedError(err)
	switch {
	case err == nil, errors.As(err, &e):
		return e
	case moved:
		return errClusterNode
	case redis.IsAuthError(err):
		return exitf(exitDenied, "%v (check the user and the password in the URL: %s)", err, passwordAdvice(s.address.sentinel != nil))
	case redis.IsPermissionError(err):
		return exitf(exitDenied, "%v", err)
	case errors.Is(err, leasehold.ErrInvalid):
		return exitf(exitInvalid, "%v", err)
	}
	// go-redis calls sentinels unreachable when they answer that they know no such name.
	if o := s.address.sentinel; o != nil {
		if names, answered := watchedNames(ctx, o); answered && !slices.Contains(names, o.MasterName) {
			return exitf(exitUsage, "the sentinels know no master_name %q; they watch %q", withoutPasswords(o.MasterName), names)
		}
	}
	return exitf(exitUnavailable, "%v", err)
}

// watchedNames returns the names of the primaries that the sentinels watch.
func watchedNames(ctx context.Context, o *redis.FailoverOptions) (names []string, answered bool) {
	answers := askSentinels(ctx, o, func(ctx context.Context, sentinel *redis.Client) (string, error) {
		return sentinel.Info(ctx, "sentinel").Result()
	})
	for _, text := range answers {
		info := parseInfo(text)
		answered = answered || info["sentinel_masters"] != ""
		for _, value := range info {
			if rest, ok := strings.CutPrefix(value, "name="); ok {
				name, _, _ := strings.Cut(rest, ",status=")
				names = append(names, name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names), answered
}

// askSentinels asks all the sentinels of a URL at once, and returns the answers that come within a moment.
func askSentinels(ctx context.Context, o *redis.FailoverOptions, ask func(context.Context, *redis.Client) (string, error)) []string {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	answers := make([]string, len(o.SentinelAddrs))
	var wg sync.WaitGroup
	for i, addr := range o.SentinelAddrs {
		wg.Go(func() {
			sentinel := redis.NewClient(&redis.Options{Addr: addr, Username: o.SentinelUsername, Password: o.SentinelPassword,
				TLSConfig: o.TLSConfig, ContextTimeoutEnabled: true, MaxRetries: -1, DialerRetries: 1})
			defer sentinel.Close()
			answers[i], _ = ask(ctx, sentinel) // one that fails has no answer
		})
	}
	wg.Wait()
	return slices.DeleteFunc(answers, func(answer string) bool { return answer == "" })
}

// isOneShard reports whether a plain URL leads to a node that has only some of a cluster's keys.
func (s *session) isOneShard(ctx context.Context) bool {
	if s.address.plain == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, askWithin)
	defer cancel()
	slots, err := s.rdb.ClusterSlots(ctx).Result()
	if redis.IsPermissionError(err) {
		return parseInfo(s.rdb.Info(ctx, "cluster").Val())["cluster_enabled"] == "1"
	}
	primaries := map[string]bool{}
	for _, slot := range slots {
		if len(slot.Nodes) > 0 {
			primaries[slot.Nodes[0].Addr] = true
		}
	}
	return len(primaries) > 1
}

// askWithin bounds the plain commands that are sent beside the library's.
const askWithin = 5 * time.Second

// parseInfo returns the fields of an answer to INFO.
func parseInfo(text string) map[string]string {
	fields := map[string]string{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), ":"); ok {
			fields[name] = value
		}
	}
	return fields
}
