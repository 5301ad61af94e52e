package main

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
)

// A session is one invocation's options and its way to Redis.
type session struct {
	options
	address address
	rdb     redis.UniversalClient
	locks   *leasehold.Client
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
	if s.address, err = parseURL(s.url); err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	s.rdb = s.address.open()
	opts := []leasehold.Option{leasehold.WithLease(s.lease)}
	if isTerminal(os.Stderr) && !s.quiet {
		opts = append(opts, leasehold.WithObserver(s))
	}
	s.locks, err = s.newClient(say, opts...)
	return err
}

// newClient returns a client for the locks that the flags choose. The library's warnings go to warn.
func (s *session) newClient(warn warnings, opts ...leasehold.Option) (*leasehold.Client, error) {
	opts = append(opts, leasehold.WithLogger(slog.New(warn)))
	if s.given["prefix"] {
		opts = append(opts, leasehold.WithPrefix(s.prefix))
	}
	if s.redisson {
		opts = append(opts, leasehold.WithRedisson())
	}
	if s.plainKey != "" {
		opts = append(opts, leasehold.WithPlainKeys(func(string) string { return s.plainKey }))
	}
	return leasehold.New(s.rdb, opts...)
}

func (s *session) close() {
	_ = s.locks.Close()
	go func() { _ = s.rdb.Close() }() // In go-redis 9.19 this waits for a read from a silent server.
}
