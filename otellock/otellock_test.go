package otellock_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/embedded"
	"github.com/leasehold/leasehold/otellock"
)

const patience, poll = 20 * time.Second, 5 * time.Millisecond

// A rig is a client whose observer reports to the real SDK.
type rig struct {
	t        *testing.T
	server   *embedded.Server
	locks    *leasehold.Client
	observer *otellock.Observer
	reader   *sdkmetric.ManualReader
	meters   *sdkmetric.MeterProvider
	spans    *tracetest.SpanRecorder
	tracers  *sdktrace.TracerProvider
}

func newRig(t *testing.T, opts ...otellock.Option) *rig {
	r := &rig{t: t, reader: sdkmetric.NewManualReader(), spans: tracetest.NewSpanRecorder()}
	r.meters = sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.reader))
	r.tracers = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans))
	var err error
	r.observer, err = otellock.New(append([]otellock.Option{otellock.WithMeterProvider(r.meters), otellock.WithTracerProvider(r.tracers)}, opts...)...)
	require.NoError(t, err)
	r.server, err = embedded.Start()
	require.NoError(t, err)
	t.Cleanup(r.server.Close)
	rdb := redis.NewClient(&redis.Options{Addr: r.server.Addr()})
	t.Cleanup(func() { _ = rdb.Close() })
	r.locks, err = leasehold.New(rdb, leasehold.WithObserver(r.observer), leasehold.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(t, err)
	t.Cleanup(func() { _ = r.locks.Close() })
	return r
}

func (r *rig) collect() (all []metricdata.Metrics) {
	var data metricdata.ResourceMetrics
	assert.NoError(r.t, r.reader.Collect(context.Background(), &data))
	for _, s := range data.ScopeMetrics {
		all = append(all, s.Metrics...)
	}
	return all
}

// values returns each series' value, or a histogram's count.
func (r *rig) values() map[string]int64 {
	values := map[string]int64{}
	for _, m := range r.collect() {
		key := func(set attribute.Set) string {
			return strings.ReplaceAll(m.Name+" "+set.Encoded(attribute.DefaultEncoder()), "leasehold.", "")
		}
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range data.DataPoints {
				values[key(p.Attributes)] = p.Value
			}
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				values[key(p.Attributes)] = int64(p.Count)
			}
		}
	}
	return values
}

func (r *rig) await(series string, least int64) {
	r.t.Helper()
	require.Eventually(r.t, func() bool { return r.values()[series] >= least }, patience, poll, series)
}

func attributesOf(span sdktrace.ReadOnlySpan) map[string]string {
	attrs := map[string]string{}
	for _, a := range span.Attributes() {
		attrs[string(a.Key)] = a.Value.AsString()
	}
	return attrs
}

func nothing(context.Context) error { return nil }

func TestEveryOutcomeIsCounted(t *testing.T) {
	r, ctx := newRig(t), t.Context()
	mu := r.locks.Mutex("order:42")
	_, hold, err := mu.Lock(ctx)
	require.NoError(t, err)
	assert.Equal(t, int64(1), r.values()["holds kind=mutex"])
	require.ErrorIs(t, mu.Do(ctx, 0, 0, nothing), leasehold.ErrBusy)
	require.ErrorIs(t, mu.Do(ctx, 0, 10, nothing), leasehold.ErrInvalid)

	waiting, cancel := context.WithCancel(ctx)
	done := make(chan error)
	go func() { done <- mu.Do(waiting, leasehold.Forever, 0, nothing) }()
	r.await("waits kind=mutex", 1)
	assert.Equal(t, int64(1), r.values()["waiters kind=mutex"])
	cancel()
	require.ErrorIs(t, <-done, context.Canceled)
	require.NoError(t, hold.Unlock())

	require.NoError(t, r.locks.RWMutex("rw").Do(ctx, 0, 0, nothing))
	_, _, err = r.locks.Semaphore("pool", 3).Acquire(ctx, 2)
	require.NoError(t, err)

	assert.Equal(t, map[string]int64{
		"acquire.duration kind=mutex,outcome=acquired":                               1,
		"acquire.duration kind=mutex,outcome=busy":                                   1,
		"acquire.duration error.type=invalid,kind=mutex,outcome=failed":              1,
		"acquire.duration error.type=canceled,kind=mutex,outcome=failed,waited=true": 1,
		"waiters kind=mutex":                               0,
		"acquire.duration kind=rwmutex,outcome=acquired":   1,
		"acquire.duration kind=semaphore,outcome=acquired": 1,
		"hold.duration kind=mutex":                         1,
		"hold.duration kind=rwmutex":                       1,
		"holds kind=mutex":                                 0,
		"holds kind=rwmutex":                               0,
		"holds kind=semaphore":                             1,
		"losses kind=mutex":                                0,
		"losses kind=rwmutex":                              0,
		"losses kind=semaphore":                            0,
		"waits kind=mutex":                                 1,
	}, r.values())
}

func TestRenewalAndLoss(t *testing.T) {
	r := newRig(t)
	mu := r.locks.Mutex("job", leasehold.Renewed())
	_, hold, err := mu.TryLock(t.Context(), 0, 2*time.Second)
	require.NoError(t, err)
	r.await("renewals kind=mutex", 1)
	_, err = mu.ForceUnlock(t.Context())
	require.NoError(t, err)
	r.await("losses kind=mutex", 1)
	require.ErrorIs(t, hold.Unlock(), leasehold.ErrLost)

	values := r.values()
	assert.Equal(t, int64(1), values["losses kind=mutex"])
	assert.Equal(t, int64(1), values["hold.duration error.type=lost,kind=mutex"])
	assert.Zero(t, values["holds kind=mutex"])
	spans := r.spans.Ended()
	require.Len(t, spans, 2, "renewals make no spans")
	assert.Equal(t, codes.Error, spans[1].Status().Code)
	assert.Equal(t, "lost", attributesOf(spans[1])["error.type"])
}

func TestOutage(t *testing.T) {
	r := newRig(t)
	r.server.Close()
	err := r.locks.Mutex("job").Do(t.Context(), 0, 0, nothing)
	require.ErrorIs(t, err, leasehold.ErrUnavailable)
	assert.Equal(t, map[string]int64{"acquire.duration error.type=unavailable,kind=mutex,outcome=failed": 1}, r.values())
	require.Len(t, r.spans.Ended(), 1)
	assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: err.Error()}, r.spans.Ended()[0].Status())
}

func TestErrorTypes(t *testing.T) {
	for want, err := range map[string]error{
		"closed":            leasehold.ErrClosed,
		"deadline_exceeded": context.DeadlineExceeded,
		"unavailable":       fmt.Errorf("%w: %w", leasehold.ErrUnavailable, context.DeadlineExceeded),
		"_OTHER":            errors.New("order:42"),
	} {
		r := newRig(t)
		r.observer.Observe(t.Context(), leasehold.Event{Type: leasehold.EventFailed, Kind: leasehold.KindMutex, Err: err})
		assert.Equal(t, map[string]int64{"acquire.duration error.type=" + want + ",kind=mutex,outcome=failed": 1}, r.values())
	}
}

func TestNamesAndLabelsAreNotMetricAttributes(t *testing.T) {
	r := newRig(t)
	for i := range 20 {
		require.NoError(t, r.locks.Mutex(fmt.Sprint("order:", i), leasehold.Label(fmt.Sprint("job ", i))).Do(t.Context(), 0, 0, nothing))
	}
	assert.Equal(t, map[string]int64{
		"acquire.duration kind=mutex,outcome=acquired": 20,
		"hold.duration kind=mutex":                     20,
		"holds kind=mutex":                             0,
		"losses kind=mutex":                            0,
	}, r.values())
}

func TestWithMetricAttributes(t *testing.T) {
	r := newRig(t, otellock.WithMetricAttributes(func(name, label string) []attribute.KeyValue {
		family, _, _ := strings.Cut(name, ":")
		return []attribute.KeyValue{attribute.String("family", family+"/"+label)}
	}))
	for _, name := range []string{"order:1", "order:2", "user:1"} {
		require.NoError(t, r.locks.Mutex(name, leasehold.Label("api")).Do(t.Context(), 0, 0, nothing))
	}
	values := r.values()
	assert.Equal(t, int64(2), values["hold.duration family=order/api,kind=mutex"])
	assert.Equal(t, int64(1), values["acquire.duration family=user/api,kind=mutex,outcome=acquired"])
	assert.Len(t, values, 8)
}

func TestDurationsAreSeconds(t *testing.T) {
	r := newRig(t)
	for _, event := range []leasehold.EventType{leasehold.EventBusy, leasehold.EventReleased} {
		r.observer.Observe(t.Context(), leasehold.Event{Type: event, Kind: leasehold.KindMutex, Duration: 1500 * time.Millisecond})
	}
	histograms := 0
	for _, m := range r.collect() {
		if h, ok := m.Data.(metricdata.Histogram[float64]); ok {
			histograms++
			assert.Equal(t, "s", m.Unit)
			assert.InDelta(t, 1.5, h.DataPoints[0].Sum, 1e-9)
			assert.Less(t, h.DataPoints[0].Bounds[0], 0.001)
		}
	}
	assert.Equal(t, 2, histograms)
	require.Len(t, r.spans.Ended(), 2)
	for _, span := range r.spans.Ended() {
		assert.Equal(t, 1500*time.Millisecond, span.EndTime().Sub(span.StartTime()))
	}
}

func TestSpans(t *testing.T) {
	r := newRig(t)
	ctx, request := r.tracers.Tracer("test").Start(t.Context(), "request")
	defer request.End()
	mu := r.locks.Mutex("order:\xff42", leasehold.Label("checkout\xfe"))
	_, hold, err := mu.Lock(ctx)
	require.NoError(t, err)
	require.ErrorIs(t, mu.Do(ctx, 0, 0, nothing), leasehold.ErrBusy)
	require.NoError(t, hold.Unlock())

	spans := r.spans.Ended()
	require.Len(t, spans, 3)
	for i, want := range []struct{ name, outcome string }{{"leasehold.acquire", "acquired"}, {"leasehold.acquire", "busy"}, {"leasehold.hold", ""}} {
		attrs := map[string]string{"leasehold.kind": "mutex", "leasehold.name": "order:\uFFFD42", "leasehold.label": "checkout\uFFFD"}
		if want.outcome != "" {
			attrs["leasehold.outcome"] = want.outcome
		}
		assert.Equal(t, want.name, spans[i].Name())
		assert.Equal(t, attrs, attributesOf(spans[i]))
		assert.Equal(t, request.SpanContext(), spans[i].Parent())
		assert.Equal(t, codes.Unset, spans[i].Status().Code)
	}
}

func TestGlobalProvidersAreTheDefault(t *testing.T) {
	r := newRig(t)
	otel.SetMeterProvider(r.meters)
	otel.SetTracerProvider(r.tracers)
	observer, err := otellock.New(otellock.WithMeterProvider(nil))
	require.NoError(t, err)
	observer.Observe(t.Context(), leasehold.Event{Type: leasehold.EventBusy, Kind: leasehold.KindMutex})
	assert.Equal(t, map[string]int64{"acquire.duration kind=mutex,outcome=busy": 1}, r.values())
	assert.Len(t, r.spans.Ended(), 1)
}

func TestTimeInTrouble(t *testing.T) {
	r := newRig(t, otellock.WithMetricAttributes(func(string, string) []attribute.KeyValue {
		t.Error("a server has no lock's name")
		return nil
	}))
	for _, event := range []leasehold.EventType{leasehold.EventGrace, leasehold.EventNoReplica, leasehold.EventGrace} {
		r.observer.Observe(t.Context(), leasehold.Event{Type: event, Duration: 1500 * time.Millisecond})
	}
	seconds := map[string]float64{}
	for _, m := range r.collect() {
		seconds[m.Name] = m.Data.(metricdata.Sum[float64]).DataPoints[0].Value
	}
	assert.Equal(t, map[string]float64{"leasehold.grace.time": 3, "leasehold.no_replica.time": 1.5}, seconds)
}

// A tracingHook starts a span for each command from its context, as redisotel does.
type tracingHook struct{ *rig }

func (tracingHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h tracingHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		ctx, span := h.tracers.Tracer("redis").Start(ctx, cmd.Name())
		defer span.End()
		return next(ctx, cmd)
	}
}

func (h tracingHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		ctx, span := h.tracers.Tracer("redis").Start(ctx, "pipeline")
		defer span.End()
		return next(ctx, cmds)
	}
}

func TestWithoutRedisTraces(t *testing.T) {
	spans := func(opts ...leasehold.Option) int {
		r := newRig(t)
		rdb := redis.NewClient(&redis.Options{Addr: r.server.Addr()})
		defer rdb.Close()
		rdb.AddHook(tracingHook{r})
		locks, err := leasehold.New(rdb, opts...)
		require.NoError(t, err)
		require.NoError(t, locks.Mutex("job").Do(t.Context(), 0, 0, nothing))
		require.NoError(t, locks.Close())
		return len(r.spans.Started())
	}
	assert.Positive(t, spans())
	assert.Zero(t, spans(otellock.WithoutRedisTraces()))
}

func TestNilOption(t *testing.T) {
	_, err := otellock.New(nil)
	assert.ErrorIs(t, err, leasehold.ErrInvalid)
}
