package httplock_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/httplock"
	"github.com/leasehold/leasehold/internal/embedded"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
	"github.com/leasehold/leasehold/leaseholdtest"
)

type rule = leasehold.Rule[*http.Request]

const (
	patience = 20 * time.Second
	route    = "/orders/{id}"
	busy     = "<b>Order</b> is 100% taken."
)

var (
	byID  = rule{Name: "order", Key: httplock.PathValue("id"), Busy: busy}
	quiet = leasehold.WithLogger(slog.New(slog.DiscardHandler))
)

func embeddedAddr(t *testing.T) string {
	s, err := embedded.Start()
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return s.Addr()
}

func connect(t *testing.T, addr string, opts ...leasehold.Option) (*leasehold.Client, *redis.Client) {
	rdb := redis.NewClient(&redis.Options{Addr: addr})
	t.Cleanup(func() { _ = rdb.Close() })
	c, err := leasehold.New(rdb, append(opts, quiet)...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c, rdb
}

func routed(c *leasehold.Client, r rule, h http.HandlerFunc, opts ...httplock.Option) http.Handler {
	mux := http.NewServeMux()
	mux.Handle(route, httplock.Middleware(c, r, opts...)(h))
	return mux
}

func get(ctx context.Context, h http.Handler, target string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, target, nil))
	return w
}

// open starts a real server, and returns once the response's header has come.
func open(t *testing.T, h http.Handler) *http.Response {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	server.Client().Timeout = patience
	resp, err := server.Client().Get(server.URL + "/orders/42")
	require.NoError(t, err)
	return resp
}

func accept(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusAccepted) }

func neverRun(t *testing.T) http.HandlerFunc {
	return func(http.ResponseWriter, *http.Request) { t.Error("the handler ran") }
}

func isLocked(t *testing.T, c *leasehold.Client) bool {
	locked, err := c.Mutex("order:42").IsLocked(t.Context())
	assert.NoError(t, err)
	return locked
}

// captureLog is for tests that are not parallel.
func captureLog(t *testing.T) *bytes.Buffer {
	var logged bytes.Buffer
	before := slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(&logged, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return &logged
}

func TestOneRequestAtATimeAcrossReplicas(t *testing.T) {
	for name, start := range map[string]func(*testing.T) string{
		"miniredis": embeddedAddr,
		"redis":     func(t *testing.T) string { return testredis.New(t).Addr() },
	} {
		t.Run(name, func(t *testing.T) {
			addr, ctx := start(t), t.Context()
			a, _ := connect(t, addr)
			b, _ := connect(t, addr)
			other := routed(b, byID, accept)

			first := get(ctx, routed(a, byID, func(w http.ResponseWriter, r *http.Request) {
				refused := get(ctx, other, "/orders/42")
				assert.Equal(t, http.StatusConflict, refused.Code)
				assert.Equal(t, busy+"\n", refused.Body.String())
				assert.Equal(t, "1", refused.Header().Get("Retry-After"))
				assert.Equal(t, "text/plain; charset=utf-8", refused.Header().Get("Content-Type"))
				assert.Equal(t, http.StatusAccepted, get(ctx, other, "/orders/43").Code)
				accept(w, r)
			}), "/orders/42")

			require.Equal(t, http.StatusAccepted, first.Code)
			require.Empty(t, first.Header())
			require.Equal(t, http.StatusAccepted, get(ctx, other, "/orders/42").Code)
		})
	}
}

func TestARequestWaitsItsTurn(t *testing.T) {
	c, patient := leaseholdtest.New(t), byID
	patient.Wait = patience
	release, done := leaseholdtest.Busy(t, c.Mutex("order:42")), make(chan int, 1)
	go func() { done <- get(t.Context(), routed(c, patient, accept), "/orders/42").Code }()
	require.Eventually(t, func() bool {
		info, err := c.Inspect(t.Context(), "order:42")
		return err == nil && len(info.Waiters) == 1
	}, patience, 5*time.Millisecond)
	release()
	require.Equal(t, http.StatusAccepted, <-done)
}

func TestTheRulesLeaseAndOptionsApply(t *testing.T) {
	c, r := leaseholdtest.New(t), byID
	r.Lease, r.Options = time.Hour, []leasehold.LockOption{leasehold.MinHold(time.Minute)}
	h := routed(c, r, func(w http.ResponseWriter, r *http.Request) {
		info, err := c.Inspect(r.Context(), "order:42")
		assert.NoError(t, err)
		assert.Greater(t, info.Holders[0].Remaining, 50*time.Minute)
		accept(w, r)
	})
	require.Equal(t, http.StatusAccepted, get(t.Context(), h, "/orders/42").Code)
	require.Equal(t, http.StatusConflict, get(t.Context(), h, "/orders/42").Code)
}

func TestBusyWithoutAMessageNamesNoLock(t *testing.T) {
	c := leaseholdtest.New(t)
	leaseholdtest.Busy(t, c.Mutex("order"))
	w := get(t.Context(), routed(c, rule{Name: "order"}, neverRun(t)), "/orders/42")
	require.Equal(t, http.StatusConflict, w.Code)
	require.Equal(t, "another request is in progress\n", w.Body.String())
}

func TestKeys(t *testing.T) {
	c := leaseholdtest.New(t)
	for want, key := range map[string]func(*http.Request) (string, error){
		"order:a/b%3Ac":    httplock.PathValue("id"),
		"order:first":      httplock.Header("idempotency-key"),
		"order:café 5%25!": httplock.Query("cart"),
	} {
		const form = "cart=from-the-body"
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders/a%2Fb:c?cart=caf%C3%A9+5%25!&cart=2", strings.NewReader(form))
		r.Header = http.Header{"Idempotency-Key": {"first", "second"}, "Content-Type": {"application/x-www-form-urlencoded"}}
		routed(c, rule{Name: "order", Key: key}, func(w http.ResponseWriter, r *http.Request) {
			assert.True(t, c.Mutex(want).IsHeld(r.Context()), want)
			_, _ = io.Copy(w, r.Body)
		}).ServeHTTP(w, r)
		require.Equal(t, form, w.Body.String())
	}
}

func TestNoKeyIs400(t *testing.T) {
	c := leaseholdtest.New(t)
	failing := func(*http.Request) (string, error) { return "", fmt.Errorf("db-7.internal: %w", leasehold.ErrBusy) }
	for _, test := range []struct {
		key  func(*http.Request) (string, error)
		want string
	}{
		{httplock.PathValue("user"), `the path value "user" is missing or empty`},
		{httplock.Header("Idempotency-Key"), `the header "Idempotency-Key" is missing or empty`},
		{httplock.Query("empty"), `the query parameter "empty" is missing or empty`},
		{httplock.Query("long"), "the request has no usable key"},
		{failing, "the request has no usable key"},
	} {
		w := get(t.Context(), routed(c, rule{Name: "order", Key: test.key}, neverRun(t)), "/orders/42?empty=&long="+strings.Repeat("k", 5000))
		require.Equal(t, http.StatusBadRequest, w.Code)
		require.Equal(t, test.want+"\n", w.Body.String())
		require.Empty(t, w.Header().Get("Retry-After"))
	}
}

func TestAnOutageIs503AndOnlyTheLogSaysWhy(t *testing.T) {
	logged, link := captureLog(t), faultlink.New(t, embeddedAddr(t))
	link.Refuse()
	c, _ := connect(t, link.Addr(), leasehold.WithTimeout(100*time.Millisecond))
	for _, cause := range []error{leasehold.ErrUnavailable, leasehold.ErrClosed} {
		w := get(t.Context(), routed(c, byID, neverRun(t)), "/orders/42")
		require.Equal(t, http.StatusServiceUnavailable, w.Code)
		require.Equal(t, "Service Unavailable\n", w.Body.String())
		require.Contains(t, logged.String(), cause.Error())
		require.NoError(t, c.Close())
	}
}

func TestAnEndedRequestIs503(t *testing.T) {
	logged := captureLog(t)
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(leasehold.ErrBusy)
	require.Equal(t, http.StatusServiceUnavailable, get(ctx, routed(leaseholdtest.New(t), byID, neverRun(t)), "/orders/42").Code)
	require.Empty(t, logged.String())
}

func TestAKeyThatIsNotALockIs500(t *testing.T) {
	logged := captureLog(t)
	c, rdb := connect(t, embeddedAddr(t))
	require.NoError(t, rdb.Set(t.Context(), c.Mutex("order:42").Key(), "cached", 0).Err())
	w := get(t.Context(), routed(c, byID, neverRun(t)), "/orders/42")
	require.Equal(t, http.StatusInternalServerError, w.Code)
	require.Equal(t, "Internal Server Error\n", w.Body.String())
	require.Contains(t, logged.String(), "not a lock")
}

func TestOnRefusalReplacesTheResponses(t *testing.T) {
	c := leaseholdtest.New(t)
	leaseholdtest.Busy(t, c.Mutex("order:42"))
	var got httplock.Refusal
	h := routed(c, rule{Name: "order", Key: httplock.Query("id"), Busy: busy}, neverRun(t),
		httplock.OnRefusal(func(w http.ResponseWriter, _ *http.Request, refusal httplock.Refusal) {
			got = refusal
			w.WriteHeader(http.StatusLocked)
		}))

	w := get(t.Context(), h, "/orders/x?id=42")
	require.Equal(t, http.StatusLocked, w.Code)
	require.Empty(t, w.Body.String())
	require.Equal(t, "1", w.Header().Get("Retry-After"))
	require.Equal(t, http.StatusConflict, got.Status)
	require.Equal(t, busy, got.Message)
	require.ErrorIs(t, got.Err, leasehold.ErrBusy)

	require.Equal(t, http.StatusLocked, get(t.Context(), h, "/orders/x").Code)
	require.Equal(t, http.StatusBadRequest, got.Status)
	require.ErrorIs(t, got.Err, leasehold.ErrInvalid)
}

func TestTheHandlerGetsTheWriterAndTheRoute(t *testing.T) {
	var got http.ResponseWriter
	w := get(t.Context(), routed(leaseholdtest.New(t), byID, func(w http.ResponseWriter, r *http.Request) {
		got = w
		assert.Equal(t, "42", r.PathValue("id"))
		assert.Equal(t, route, r.Pattern)
	}), "/orders/42")
	require.Same(t, w, got)
}

func TestOuterMiddlewareSeesTheInnerRoute(t *testing.T) {
	c := leaseholdtest.New(t)
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "/orders/42", nil)
	httplock.Middleware(c, rule{Name: "all"})(routed(c, byID, accept)).ServeHTTP(w, r)
	require.Equal(t, http.StatusAccepted, w.Code)
	require.Equal(t, route, r.Pattern)
	require.NoError(t, r.Context().Err())
}

func TestUploadsLeaveNoTemporaryFile(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	t.Setenv("TMP", dir)
	files := func() int {
		entries, err := os.ReadDir(dir)
		assert.NoError(t, err)
		return len(entries)
	}
	server := httptest.NewServer(routed(leaseholdtest.New(t), byID, func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, r.ParseMultipartForm(1))
		assert.Equal(t, 1, files())
		accept(w, r)
	}))
	defer server.Close()

	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	file, err := form.CreateFormFile("invoice", "invoice.txt")
	require.NoError(t, err)
	fmt.Fprint(file, "two teas")
	require.NoError(t, form.Close())
	resp, err := server.Client().Post(server.URL+"/orders/42", form.FormDataContentType(), &body)
	require.NoError(t, err)
	defer resp.Body.Close()
	require.Equal(t, http.StatusAccepted, resp.StatusCode)
	require.Eventually(t, func() bool { return files() == 0 }, patience, 5*time.Millisecond)
}

func TestStreamingAndHijackingHoldTheLock(t *testing.T) {
	for name, begin := range map[string]func(http.ResponseWriter) (end func() error){
		"flush": func(w http.ResponseWriter) func() error {
			fmt.Fprintln(w, "first")
			w.(http.Flusher).Flush()
			return func() error { return nil }
		},
		"hijack": func(w http.ResponseWriter) func() error {
			conn, _, err := w.(http.Hijacker).Hijack()
			assert.NoError(t, err)
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\nfirst\n")
			return conn.Close
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := leaseholdtest.New(t)
			reading, finish := context.WithCancel(t.Context())
			defer finish()
			resp := open(t, routed(c, byID, func(w http.ResponseWriter, _ *http.Request) {
				end := begin(w)
				<-reading.Done()
				assert.NoError(t, end())
			}))
			defer resp.Body.Close()

			line, err := bufio.NewReader(resp.Body).ReadString('\n')
			require.NoError(t, err)
			require.Equal(t, "first\n", line)
			require.True(t, isLocked(t, c))
			finish()
			require.Eventually(t, func() bool { return !isLocked(t, c) }, patience, 5*time.Millisecond)
		})
	}
}

func TestTheLockOutlastsACallerThatHangsUp(t *testing.T) {
	t.Parallel()
	const lease = 3 * time.Second
	c, stillLocked := leaseholdtest.New(t, leasehold.WithLease(lease)), make(chan bool, 1)
	resp := open(t, routed(c, byID, func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
		time.Sleep(lease + lease/3)
		stillLocked <- isLocked(t, c)
	}))
	require.NoError(t, resp.Body.Close())
	require.True(t, <-stillLocked)
}

func TestALostLockEndsTheContextAndAddsNoResponse(t *testing.T) {
	t.Parallel()
	c := leaseholdtest.New(t, quiet)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	w := get(ctx, routed(c, byID, func(w http.ResponseWriter, r *http.Request) {
		leaseholdtest.Lose(t, c, "order:42")
		<-r.Context().Done()
		assert.ErrorIs(t, context.Cause(r.Context()), leasehold.ErrLost)
		fmt.Fprint(w, "mine")
	}), "/orders/42")
	require.Equal(t, "mine", w.Body.String())
}

func TestAHandlerThatDoesNotReturnReleases(t *testing.T) {
	c := leaseholdtest.New(t)
	for want, leave := range map[error]func(){http.ErrAbortHandler: func() { panic(http.ErrAbortHandler) }, nil: runtime.Goexit} {
		recovered := make(chan error)
		go func() {
			defer func() {
				err, _ := recover().(error)
				recovered <- err
			}()
			get(t.Context(), routed(c, byID, func(http.ResponseWriter, *http.Request) { leave() }), "/orders/42")
			panic(errors.New("the request returned"))
		}()
		require.Equal(t, want, <-recovered)
		require.False(t, isLocked(t, c))
	}
}

func TestOneMiddlewareGuardsManyHandlers(t *testing.T) {
	locked := httplock.Middleware(leaseholdtest.New(t), rule{Name: "order"})
	first, nested := locked(http.HandlerFunc(accept)), locked(locked(http.NotFoundHandler()))
	require.Equal(t, http.StatusAccepted, get(t.Context(), first, "/").Code)
	require.Equal(t, http.StatusNotFound, get(t.Context(), nested, "/").Code)
}

func TestABadDeclarationPanics(t *testing.T) {
	c := leaseholdtest.New(t)
	for want, declare := range map[string]func(){
		"the Client is nil":     func() { httplock.Middleware(nil, byID) },
		"the name is empty":     func() { httplock.Middleware(c, rule{}) },
		"the lease is 10ns":     func() { httplock.Middleware(c, rule{Name: "a", Lease: 10}) },
		"an Option is nil":      func() { httplock.Middleware(c, byID, nil) },
		"OnRefusal is nil":      func() { httplock.Middleware(c, byID, httplock.OnRefusal(nil)) },
		"the handler is nil":    func() { httplock.Middleware(c, byID)(nil) },
		"pass the one to guard": func() { routed(c, byID, nil) },
		"the header is empty":   func() { httplock.Header("") },
	} {
		t.Run(want, func(t *testing.T) {
			defer func() {
				err, _ := recover().(error)
				require.ErrorIs(t, err, leasehold.ErrInvalid)
				require.ErrorContains(t, err, want)
			}()
			declare()
		})
	}
}
