package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
)

// A session is one invocation's options and its way to Redis.
type session struct {
	options
	rdb   redis.UniversalClient
	locks *leasehold.Client
}

// connect does no I/O.
func (s *session) connect() (err error) {
	source := "--redis"
	if !s.given["redis"] {
		source, s.url = "REDIS_URL", os.Getenv("REDIS_URL")
	}
	// With localhost as a default, hosts whose cron jobs lack the variable would
	// each take a lock of their own.
	if s.url = strings.TrimSpace(s.url); s.url == "" {
		return errors.New("no server: pass --redis HOST:PORT or a URL, or set REDIS_URL")
	}
	if s.rdb, err = open(s.url); err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	opts := []leasehold.Option{leasehold.WithLease(s.lease), leasehold.WithLogger(slog.New(warnings{}))}
	if s.given["prefix"] {
		opts = append(opts, leasehold.WithPrefix(s.prefix))
	}
	if s.redisson {
		opts = append(opts, leasehold.WithRedisson())
	}
	if isTerminal(os.Stderr) {
		opts = append(opts, leasehold.WithObserver(s))
	}
	s.locks, err = leasehold.New(s.rdb, opts...)
	return err
}

func (s *session) close() {
	_ = s.locks.Close()
	_ = s.rdb.Close()
}

var errBadURL = errors.New("not a valid URL: write HOST:PORT or redis://USER:PASSWORD@HOST:PORT/DB, " +
	"with any of / ? # % & @ in the password percent-encoded")

// open returns a client for a URL. Its errors repeat no part that could be a password.
func open(text string) (redis.UniversalClient, error) {
	if !strings.Contains(text, "://") {
		text = "redis://" + text
	}
	u, err := url.Parse(text)
	if err != nil || spills(u) {
		return nil, errBadURL
	}
	var rdb redis.UniversalClient
	switch scheme := u.Scheme; scheme {
	case "redis", "rediss", "unix":
		rdb, err = openWith(text, redis.ParseURL, redis.NewClient)
	case "redis+cluster", "rediss+cluster":
		u.Scheme = strings.TrimSuffix(scheme, "+cluster")
		rdb, err = openWith(u.String(), redis.ParseClusterURL, redis.NewClusterClient)
	case "redis+sentinel", "rediss+sentinel":
		if u.Query().Get("master_name") == "" {
			return nil, errors.New("a Sentinel URL needs ?master_name=NAME")
		}
		u.Scheme = strings.TrimSuffix(scheme, "+sentinel")
		rdb, err = openWith(u.String(), redis.ParseFailoverURL, redis.NewFailoverClient)
	default:
		return nil, errors.New("the URL's scheme must be redis, redis+cluster, redis+sentinel, one of those with rediss, or unix")
	}
	// go-redis quotes the path and the options, but never the user's part.
	if err != nil && strings.Contains(strings.ToLower(u.Path+u.RawQuery), "pass") {
		return nil, errors.New("the URL has a bad database or option, which is not shown because a password is among them")
	}
	return rdb, err
}

func openWith[O any, C redis.UniversalClient](text string, parse func(string) (O, error), client func(O) C) (redis.UniversalClient, error) {
	opts, err := parse(text)
	if err != nil {
		return nil, err
	}
	return client(opts), nil
}

// spills reports whether part of a password may have been read as the host, the
// path or an option, where later errors would show it.
func spills(u *url.URL) bool {
	rest := u.Opaque + u.RawQuery
	if u.Scheme != "unix" || u.Host != "" {
		rest += u.Path
	}
	return strings.Contains(rest, "@") || u.Fragment != "" || strings.ContainsAny(u.Host, ",;=")
}
