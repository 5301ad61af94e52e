package main

import (
	"cmp"
	"context"
	"maps"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

// helloChannel is where sentinels say which server is the primary.
const helloChannel = "__sentinel__:hello"

// A server is what one primary says of itself, and what it refuses.
type server struct {
	addr string
	// info has the fields of INFO, and config the settings, as far as they are shown.
	info, config map[string]string
	// sentinels is how many listen on the server. watched is set if any are known to.
	sentinels int64
	watched   bool
	// routed is set if the client finds a new primary by itself.
	routed   bool
	redisson bool
	refuses  refusals
}

// refusals has the error that each command gave, or nil. Only scripts ask for INFO and TIME.
type refusals struct{ scripts, info, time, wait, scan, pubSub, hello error }

// survey only reads, but for one message on a channel of its own.
func (e *exam) survey(ctx context.Context, rdb *redis.Client) server {
	s := server{addr: rdb.Options().Addr, config: map[string]string{}, routed: e.address.plain == nil, redisson: e.redisson}
	// Each question has its own time, so that a proxy which ignores one is still asked the rest.
	ask := func(args ...any) *redis.Cmd {
		ctx, cancel := context.WithTimeout(ctx, askWithin)
		defer cancel()
		return rdb.Do(ctx, args...)
	}
	key := e.locks.Mutex(e.stem + "survey").Key()
	eval := func(script string) *redis.Cmd {
		if e.address.cluster != nil {
			return ask("EVAL", script, 0) // the key may be another node's
		}
		return ask("EVAL", script, 1, key) // a proxy needs a key to route by
	}

	text, _ := ask("INFO").Text()
	s.info = parseInfo(text)
	for _, name := range []string{"maxmemory", "maxmemory-policy", "appendonly", "appendfsync", "save"} {
		maps.Copy(s.config, rdb.ConfigGet(ctx, name).Val())
	}
	s.refuses.scripts = eval("return 1").Err()
	s.refuses.info = eval("return redis.call('INFO', 'replication')").Err()
	s.refuses.time = eval("return redis.call('TIME')").Err()
	s.refuses.wait = ask("WAIT", 1, 1).Err() // Kvrocks refuses to wait for no replicas
	s.refuses.scan = ask("SCAN", 0, "COUNT", 1).Err()

	channel := key
	if e.redisson {
		channel = "redisson_lock__channel:{" + key + "}"
	}
	s.refuses.pubSub = cmp.Or(confirmed(ctx, rdb.Subscribe(ctx, channel)), ask("PUBLISH", channel, "").Err())

	listeners, err := rdb.PubSubNumSub(ctx, helloChannel).Result()
	s.sentinels = listeners[helloChannel]
	if s.watched = s.sentinels > 0 || e.address.sentinel != nil; s.watched {
		s.refuses.hello = cmp.Or(err, confirmed(ctx, rdb.PSubscribe(ctx, helloChannel)))
	}
	return s
}

// confirmed waits for the server's answer to a subscription, and ends it.
func confirmed(ctx context.Context, subscription *redis.PubSub) error {
	defer subscription.Close()
	_, err := subscription.ReceiveTimeout(ctx, askWithin)
	return err
}

func (s server) replicas() (n int, known bool) {
	n, err := strconv.Atoi(s.info["connected_slaves"])
	return n, err == nil
}

// product names the server. The others give a version of Redis too, so that one comes last.
func (s server) product() string {
	for _, name := range []string{"Valkey", "Dragonfly", "Kvrocks", "Garnet", "Redis"} {
		if version := s.info[strings.ToLower(name)+"_version"]; version != "" {
			return name + " " + version
		}
	}
	return "a server that does not give its version"
}
