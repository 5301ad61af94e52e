package prometheus

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/leaseholdtest"
)

// The default registry takes only one exporter, however often the test is run.
var observer, errObserver = prometheusObserver()

func TestAScrapeShowsAHold(t *testing.T) {
	require.NoError(t, errObserver)
	scrape := func() string {
		w := httptest.NewRecorder()
		promhttp.Handler().ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		return w.Body.String()
	}
	mu := leaseholdtest.New(t, leasehold.WithObserver(observer)).Mutex("order:42")
	require.NoError(t, mu.Do(t.Context(), 0, leasehold.AutoRenew, func(context.Context) error {
		require.Regexp(t, `(?m)^leasehold_holds\{.*\} 1$`, scrape())
		return nil
	}))
	require.Regexp(t, `(?m)^leasehold_holds\{.*\} 0$`, scrape())
	require.Regexp(t, `(?m)^leasehold_losses_total\{.*\} 0$`, scrape())
}
