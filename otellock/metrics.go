package otellock

import (
	"context"
	"errors"
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/leasehold/leasehold"
)

// The SDK's default buckets are for milliseconds. These run from a round trip to
// a long job, in seconds.
var buckets = []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600}

type metrics struct {
	acquire, hold           metric.Float64Histogram
	holds, waiters          metric.Int64UpDownCounter
	waits, renewals, losses metric.Int64Counter
	grace, noReplica        metric.Float64Counter

	extra func(name, label string) []attribute.KeyValue
	known sync.Map // series to *options, so that a measurement need not allocate
}

// options are one set of attributes, as each kind of instrument takes it.
type options struct {
	add    []metric.AddOption
	record []metric.RecordOption
}

func newOptions(attrs []attribute.KeyValue) *options {
	set := metric.WithAttributeSet(attribute.NewSet(attrs...))
	return &options{[]metric.AddOption{set}, []metric.RecordOption{set}}
}

func newMetrics(meter metric.Meter, extra func(name, label string) []attribute.KeyValue) (*metrics, error) {
	var failed error
	histogram := func(name, description string) metric.Float64Histogram {
		h, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(buckets...))
		failed = errors.Join(failed, err)
		return h
	}
	counter := func(name, unit, description string) metric.Int64Counter {
		c, err := meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		failed = errors.Join(failed, err)
		return c
	}
	upDown := func(name, unit, description string) metric.Int64UpDownCounter {
		c, err := meter.Int64UpDownCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		failed = errors.Join(failed, err)
		return c
	}
	seconds := func(name, description string) metric.Float64Counter {
		c, err := meter.Float64Counter(name, metric.WithUnit("s"), metric.WithDescription(description))
		failed = errors.Join(failed, err)
		return c
	}
	m := &metrics{
		acquire:   histogram("leasehold.acquire.duration", "How long calls for a lock took, waiting included."),
		hold:      histogram("leasehold.hold.duration", "How long locks were held."),
		holds:     upDown("leasehold.holds", "{hold}", "Holds not yet released."),
		waiters:   upDown("leasehold.waiters", "{call}", "Calls that are waiting for a lock."),
		grace:     seconds("leasehold.grace.time", "Time in which a new primary granted nothing."),
		noReplica: seconds("leasehold.no_replica.time", "Time in which a replica was away."),
		waits:     counter("leasehold.waits", "{call}", "Calls for a lock that had to wait."),
		renewals:  counter("leasehold.renewals", "{renewal}", "Leases renewed."),
		losses:    counter("leasehold.losses", "{hold}", "Holds lost before their release."),
		extra:     extra,
	}
	return m, failed
}

func (m *metrics) record(ctx context.Context, e leasehold.Event, s series) {
	// An event about a server has no lock to take attributes from.
	switch e.Type {
	case leasehold.EventGrace:
		m.grace.Add(ctx, e.Duration.Seconds())
		return
	case leasehold.EventNoReplica:
		m.noReplica.Add(ctx, e.Duration.Seconds())
		return
	}
	plain := m.options(e, series{kind: s.kind})
	switch e.Type {
	case leasehold.EventAcquired:
		m.holds.Add(ctx, 1, plain.add...)
		// A series that is born at 1 shows no increase, so an alert would miss
		// the first loss.
		m.losses.Add(ctx, 0, plain.add...)
		fallthrough
	case leasehold.EventBusy, leasehold.EventFailed:
		if e.Waited {
			m.waiters.Add(ctx, -1, plain.add...)
		}
		m.acquire.Record(ctx, e.Duration.Seconds(), m.options(e, s).record...)
	case leasehold.EventReleased:
		m.holds.Add(ctx, -1, plain.add...)
		m.hold.Record(ctx, e.Duration.Seconds(), m.options(e, s).record...)
	case leasehold.EventWaited:
		m.waiters.Add(ctx, 1, plain.add...)
		m.waits.Add(ctx, 1, plain.add...)
	case leasehold.EventRenewed:
		m.renewals.Add(ctx, 1, plain.add...)
	case leasehold.EventLost:
		m.losses.Add(ctx, 1, plain.add...)
	}
}

func (m *metrics) options(e leasehold.Event, s series) *options {
	if m.extra != nil {
		return newOptions(append(s.attributes(), m.extra(text(e.Name), text(e.Label))...))
	}
	o, ok := m.known.Load(s)
	if !ok {
		o, _ = m.known.LoadOrStore(s, newOptions(s.attributes()))
	}
	return o.(*options)
}
