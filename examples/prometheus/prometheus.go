// Package prometheus is the Prometheus recipe of docs/recipes.md. It is a module of
// its own, so that the library does not depend on Prometheus.
package prometheus

import (
	"go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/otellock"
)

func prometheusObserver() (leasehold.Observer, error) {
	exporter, err := prometheus.New()
	if err != nil {
		return nil, err
	}
	return otellock.New(otellock.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(exporter))))
}
