package otellock

import (
	"context"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/leasehold/leasehold"
)

// span records the span that ends with e. Nothing is kept between events, so a
// hold that is never released leaks nothing here.
func (o *Observer) span(ctx context.Context, name string, e leasehold.Event, s series) {
	end := time.Now()
	_, span := o.tracer.Start(ctx, name, trace.WithTimestamp(end.Add(-e.Duration)))
	if !span.IsRecording() {
		span.End()
		return
	}
	attrs := append(s.attributes(), attribute.String("leasehold.name", text(e.Name)))
	if e.Label != "" {
		attrs = append(attrs, attribute.String("leasehold.label", text(e.Label)))
	}
	span.SetAttributes(attrs...)
	if s.failure != "" {
		span.SetStatus(codes.Error, text(e.Err.Error()))
	}
	span.End(trace.WithTimestamp(end))
}

// WithoutRedisTraces returns an option for [leasehold.New] that keeps the Client's
// commands out of the traces of a go-redis hook such as redisotel. It gives them a
// parent that is not sampled, so it needs a sampler that follows the parent, as the
// default one does. An [Observer]'s spans are not affected.
func WithoutRedisTraces() leasehold.Option {
	// A parent counts only if its IDs are not zero.
	parent := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{1}})
	return leasehold.WithRedisContext(trace.ContextWithSpanContext(context.Background(), parent))
}

// text makes any bytes safe to export: OTLP refuses a whole batch over one
// string that is not UTF-8.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }
