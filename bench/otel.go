package main

import (
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/otellock"
)

var (
	otelMetrics = library{"otellock, metrics", observed(false)}
	otelSpans   = library{"otellock, metrics and every span", observed(true)}
)

// observed records with the real SDK, and exports nowhere.
func observed(spans bool) opener {
	return func(t *turn, at target, terms terms) (locker, error) {
		meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
		t.atEnd(func() { _ = meters.Shutdown(t.ctx) })
		opts := []otellock.Option{otellock.WithMeterProvider(meters)}
		if spans {
			tracers := sdktrace.NewTracerProvider(sdktrace.WithBatcher(tracetest.NewNoopExporter()))
			t.atEnd(func() { _ = tracers.Shutdown(t.ctx) })
			opts = append(opts, otellock.WithTracerProvider(tracers))
		}
		observer, err := otellock.New(opts...)
		if err != nil {
			return nil, err
		}
		return usage("", mutex(), leasehold.WithObserver(observer)).open(t, at, terms)
	}
}
