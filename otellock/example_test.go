package otellock_test

import (
	"log"
	"strings"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/attribute"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/otellock"
)

func Example() {
	rdb := redis.NewClient(&redis.Options{Addr: "localhost:6379"})
	defer rdb.Close()

	observer, err := otellock.New() // uses the global providers
	if err != nil {
		log.Panic(err)
	}
	locks, err := leasehold.New(rdb, leasehold.WithObserver(observer))
	if err != nil {
		log.Panic(err)
	}
	defer locks.Close()
}

func ExampleWithMetricAttributes() {
	byFamily := otellock.WithMetricAttributes(func(name, _ string) []attribute.KeyValue {
		family, _, _ := strings.Cut(name, ":") // "order:42" counts as "order"
		return []attribute.KeyValue{attribute.String("family", family)}
	})
	if _, err := otellock.New(byFamily); err != nil {
		log.Panic(err)
	}
}
