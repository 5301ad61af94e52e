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

// text makes any bytes safe to export: OTLP refuses a whole batch over one
// string that is not UTF-8.
func text(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }
