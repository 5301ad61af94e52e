// Package otellock turns what happens to a [leasehold.Client]'s locks into
// OpenTelemetry metrics and spans.
//
// The metrics are:
//
//	leasehold.acquire.duration  histogram, s  each call for a lock, by leasehold.outcome
//	leasehold.hold.duration     histogram, s  each hold, when it is released
//	leasehold.holds             up-down       holds not yet released
//	leasehold.waiters           up-down       calls that are waiting now
//	leasehold.waits             counter       calls that had to wait
//	leasehold.renewals          counter       leases renewed
//	leasehold.losses            counter       holds lost before their release
//	leasehold.grace.time        counter, s    time in which a new primary granted nothing
//	leasehold.no_replica.time   counter, s    time in which a replica was away
//
// The last two are about a server and have no attributes. The others have
// leasehold.kind, and the histograms have error.type after a failure. A call that
// had to wait has leasehold.waited=true on its duration and its span.
// Names and labels are unbounded, so no metric has them unless
// [WithMetricAttributes] adds them.
//
// The spans leasehold.acquire and leasehold.hold are children of the span in the
// context that was given to the lock. Each is recorded when it ends, so the work
// under a lock is a sibling of its hold's span.
package otellock

import (
	"context"
	"errors"
	"fmt"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/leasehold/leasehold"
)

const scope = "github.com/leasehold/leasehold/otellock"

// An Option configures an [Observer].
type Option func(*config)

type config struct {
	meters  metric.MeterProvider
	tracers trace.TracerProvider
	extra   func(name, label string) []attribute.KeyValue
}

// WithMeterProvider sets where metrics go. The default, also for nil, is the
// global provider.
func WithMeterProvider(p metric.MeterProvider) Option {
	return func(c *config) { c.meters = p }
}

// WithTracerProvider sets where spans go. The default, also for nil, is the
// global provider.
func WithTracerProvider(p trace.TracerProvider) Option {
	return func(c *config) { c.tracers = p }
}

// WithMetricAttributes adds what f returns for a lock's name and label to every
// measurement of that lock. Each distinct result is a time series of its own, so
// keep them few. f must be safe for concurrent use, and always give one lock the
// same attributes.
func WithMetricAttributes(f func(name, label string) []attribute.KeyValue) Option {
	return func(c *config) { c.extra = f }
}

// An Observer is a [leasehold.Observer]. Several clients may share one.
type Observer struct {
	metrics *metrics
	tracer  trace.Tracer
}

// New returns an Observer to pass to [leasehold.WithObserver].
func New(opts ...Option) (*Observer, error) {
	var c config
	for _, opt := range opts {
		if opt == nil {
			return nil, fmt.Errorf("otellock: %w: an Option is nil", leasehold.ErrInvalid)
		}
		opt(&c)
	}
	if c.meters == nil {
		c.meters = otel.GetMeterProvider()
	}
	if c.tracers == nil {
		c.tracers = otel.GetTracerProvider()
	}
	m, err := newMetrics(c.meters.Meter(scope), c.extra)
	if err != nil {
		return nil, fmt.Errorf("otellock: %w", err)
	}
	return &Observer{metrics: m, tracer: c.tracers.Tracer(scope)}, nil
}

// Observe records one event.
func (o *Observer) Observe(ctx context.Context, e leasehold.Event) {
	s := seriesOf(e)
	o.metrics.record(ctx, e, s)
	switch e.Type {
	case leasehold.EventAcquired, leasehold.EventBusy, leasehold.EventFailed:
		o.span(ctx, "leasehold.acquire", e, s)
	case leasehold.EventReleased:
		o.span(ctx, "leasehold.hold", e, s)
	}
}

// A series is the part of an event that has few values.
type series struct {
	kind    leasehold.Kind
	outcome leasehold.EventType // only at the end of a call for a lock
	waited  bool
	failure string // busy is an answer, not a failure
}

func seriesOf(e leasehold.Event) series {
	s := series{kind: e.Kind, waited: e.Waited}
	switch e.Type {
	case leasehold.EventAcquired, leasehold.EventBusy:
		s.outcome = e.Type
	case leasehold.EventFailed:
		s.outcome, s.failure = e.Type, errorType(e.Err)
	case leasehold.EventReleased:
		s.failure = errorType(e.Err)
	}
	return s
}

func (s series) attributes() []attribute.KeyValue {
	attrs := []attribute.KeyValue{attribute.String("leasehold.kind", string(s.kind))}
	if s.outcome != "" {
		attrs = append(attrs, attribute.String("leasehold.outcome", string(s.outcome)))
	}
	if s.waited {
		attrs = append(attrs, attribute.Bool("leasehold.waited", true))
	}
	if s.failure != "" {
		attrs = append(attrs, attribute.String("error.type", s.failure))
	}
	return attrs
}

// errorType tries the library's errors first, since they may wrap a context's.
func errorType(err error) string {
	switch {
	case err == nil:
		return ""
	case errors.Is(err, leasehold.ErrLost):
		return "lost"
	case errors.Is(err, leasehold.ErrUnavailable):
		return "unavailable"
	case errors.Is(err, leasehold.ErrInvalid):
		return "invalid"
	case errors.Is(err, leasehold.ErrClosed):
		return "closed"
	case errors.Is(err, context.Canceled):
		return "canceled"
	case errors.Is(err, context.DeadlineExceeded):
		return "deadline_exceeded"
	}
	return "_OTHER"
}
