// Package goredis finds out what kind of go-redis client the library was given,
// and gets from it what go-redis does not offer: a connection that is certainly new.
package goredis

import (
	"context"
	"reflect"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
)

// Layers returns the client, and then each client that the one before embeds, as
// struct{ redis.UniversalClient } does. go-redis's own types end the list. A layer
// that is nil is returned as nil.
func Layers(rdb redis.UniversalClient) (layers []any) {
	const deepest = 16 // A wrapper could embed itself.
	for v := reflect.ValueOf(rdb); len(layers) < deepest; {
		for v.Kind() == reflect.Interface {
			v = v.Elem()
		}
		if !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
			return append(layers, nil)
		}
		if v.Kind() == reflect.Pointer && !v.CanInterface() {
			// It is embedded under an unexported name, and reflect will not hand it out.
			v = reflect.NewAt(v.Type().Elem(), v.UnsafePointer())
		}
		if v.CanInterface() {
			layers = append(layers, v.Interface())
		}
		var ok bool
		if v, ok = embedded(reflect.Indirect(v)); !ok {
			break
		}
	}
	return layers
}

var (
	universal  = reflect.TypeFor[redis.UniversalClient]()
	ownPackage = universal.PkgPath()
)

// embedded returns the field from which a wrapper has its commands.
func embedded(v reflect.Value) (reflect.Value, bool) {
	if v.Kind() != reflect.Struct || v.Type().PkgPath() == ownPackage {
		return v, false
	}
	for i := range v.NumField() {
		if f := v.Type().Field(i); f.Anonymous && (f.Type.Implements(universal) || reflect.PointerTo(f.Type).Implements(universal)) {
			return v.Field(i), true
		}
	}
	return v, false
}

// As returns the outermost of a client's Layers that is a T.
func As[T any](rdb redis.UniversalClient) (T, bool) {
	for _, layer := range Layers(rdb) {
		if t, ok := layer.(T); ok {
			return t, true
		}
	}
	var zero T
	return zero, false
}

// Sibling returns a client with connections of its own to addr, which dials and
// logs in as like does. The caller closes it.
func Sibling(like *redis.Client, addr string, timeout time.Duration) *redis.Client {
	o := like.Options()
	return redis.NewClient(&redis.Options{
		Network: o.Network, Addr: addr, Dialer: o.Dialer, OnConnect: o.OnConnect, TLSConfig: o.TLSConfig,
		ClientName: o.ClientName, Username: o.Username, Password: o.Password,
		CredentialsProvider: o.CredentialsProvider, CredentialsProviderContext: o.CredentialsProviderContext,
		StreamingCredentialsProvider: o.StreamingCredentialsProvider,
		Protocol:                     2, DisableIdentity: true, MaxRetries: -1,
		DialTimeout: timeout, ReadTimeout: timeout, WriteTimeout: timeout,
	})
}

// Queue adds a command to a pipeline. go-redis will not send it a second time.
func Queue(ctx context.Context, pipe redis.Pipeliner, args ...any) *redis.Cmd {
	cmd := redis.NewCmd(ctx, args...)
	_ = pipe.Process(ctx, once{cmd}) // This only queues it.
	return cmd
}

type once struct{ *redis.Cmd }

// NoRetry is how go-redis asks.
func (once) NoRetry() bool { return true }

// A go-redis that is too old to ask would re-send commands, so it must not compile.
var _ = redis.Cmder.NoRetry

// DropDead closes the idle connections that no longer answer. A load balancer may
// have forgotten them all at once, and go-redis finds each only by waiting for its
// read timeout. So all are tried together, with a short one.
func DropDead(ctx context.Context, rdb *redis.Client) {
	const pipelinePool, most, patience = 10, 256, 250 * time.Millisecond
	hasty := rdb.WithTimeout(patience) // It shares the pools, so it is not closed.
	var pings sync.WaitGroup
	for range min(pipelinePool+rdb.PoolStats().IdleConns, most) {
		pings.Go(func() {
			ctx, cancel := context.WithTimeout(ctx, patience)
			defer cancel()
			pipe := hasty.Pipeline()
			Queue(ctx, pipe, "ping", lingering{})
			_, _ = pipe.Exec(ctx) // go-redis closes a connection that times out.
		})
	}
	pings.Wait()
}

// A lingering argument is slow to write, so its command keeps a connection for a moment.
// One live connection could otherwise serve every ping in turn, and hide the dead ones.
type lingering struct{}

// MarshalBinary is called by go-redis once it has a connection.
func (lingering) MarshalBinary() ([]byte, error) {
	time.Sleep(25 * time.Millisecond)
	return nil, nil
}
