package election_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/election"
	"github.com/leasehold/leasehold/internal/testredis"
	"github.com/leasehold/leasehold/leaseholdtest"
)

const (
	name  = "controller"
	lease = 5 * time.Second
)

var quiet = leasehold.WithLogger(slog.New(slog.DiscardHandler))

// bubble runs a test in virtual time, with two Clients of one server.
func bubble(t *testing.T, test func(t *testing.T, a, b *leasehold.Client)) {
	synctest.Test(t, func(t *testing.T) {
		a := leaseholdtest.New(t, quiet)
		test(t, a, leaseholdtest.Another(t, a))
	})
}

func receive[T any](t *testing.T, ch <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-time.After(30 * time.Second):
		require.FailNow(t, "nothing came")
	}
	return v
}

// A candidate campaigns in the background. Each term lasts until it is sent a result.
type candidate struct {
	terms  chan context.Context
	finish chan error
	done   chan error
	cancel context.CancelFunc
}

func stand(t *testing.T, c *leasehold.Client, identity string, opts ...leasehold.LockOption) candidate {
	ctx, cancel := context.WithCancel(t.Context())
	k := candidate{make(chan context.Context, 8), make(chan error, 1), make(chan error, 1), cancel}
	go func() {
		k.done <- election.New(c, name, lease, opts...).Campaign(ctx, identity, func(ctx context.Context) error {
			k.terms <- ctx
			select {
			case err := <-k.finish:
				return err
			case <-t.Context().Done():
				return nil
			}
		})
	}()
	return k
}

func leader(t *testing.T, c *leasehold.Client) string {
	t.Helper()
	identity, err := election.New(c, name, lease).Leader(t.Context())
	require.NoError(t, err)
	return identity
}

// cause waits for the end of a term's context.
func cause(t *testing.T, term context.Context) error {
	t.Helper()
	receive(t, term.Done())
	return context.Cause(term)
}

func TestCandidatesLeadInOrderOfArrival(t *testing.T) {
	bubble(t, func(t *testing.T, a, b *leasehold.Client) {
		require.Empty(t, leader(t, a))
		identities := []string{"one", "two", "three"}
		var candidates []candidate
		for i, c := range []*leasehold.Client{a, b, a} {
			candidates = append(candidates, stand(t, c, identities[i]))
			time.Sleep(time.Second)
		}
		for i, k := range candidates {
			term := receive(t, k.terms)
			time.Sleep(2 * lease)
			require.NoError(t, term.Err())
			require.Equal(t, identities[i], leader(t, b))
			for _, later := range candidates[i+1:] {
				require.Empty(t, later.terms)
			}
			k.finish <- nil
			require.NoError(t, receive(t, k.done))
		}
		require.Empty(t, leader(t, a))
	})
}

func TestAnErrorFromTheWorkIsNeverTheElections(t *testing.T) {
	for _, err := range []error{
		errors.New("disk full"), context.Canceled, leasehold.ErrBusy, leasehold.ErrUnavailable, leasehold.ErrClosed,
		&leasehold.LockError{Kind: leasehold.KindMutex, Name: name, Err: leasehold.ErrLost},
	} {
		bubble(t, func(t *testing.T, a, _ *leasehold.Client) {
			k := stand(t, a, "a")
			k.finish <- err
			require.Equal(t, err, receive(t, k.done))
			require.Len(t, k.terms, 1)
		})
	}
}

func TestLosingAnInnerLockIsNotLosingTheElection(t *testing.T) {
	bubble(t, func(t *testing.T, a, _ *leasehold.Client) {
		terms := 0
		err := election.New(a, name, lease).Campaign(t.Context(), "a", func(ctx context.Context) error {
			terms++
			require.Equal(t, 1, terms)
			return a.Mutex("inner").Do(ctx, 0, leasehold.AutoRenew, func(ctx context.Context) error {
				leaseholdtest.Lose(t, a, "inner")
				return cause(t, ctx)
			})
		})
		var named *leasehold.LockError
		require.ErrorIs(t, err, leasehold.ErrLost)
		require.ErrorAs(t, err, &named)
		require.Equal(t, "inner", named.Name)
	})
}

func TestALossThatTheWorkNeverSawKeepsItsError(t *testing.T) {
	bubble(t, func(t *testing.T, a, _ *leasehold.Client) {
		failed := errors.New("disk full")
		require.Equal(t, failed, election.New(a, name, lease).Campaign(t.Context(), "a", func(context.Context) error {
			leaseholdtest.Lose(t, a, name)
			return failed
		}))
	})
}

func TestALeaderThatIsCutOffStopsFirstAndStandsAgain(t *testing.T) {
	bubble(t, func(t *testing.T, a, b *leasehold.Client) {
		first := stand(t, a, "a")
		term := receive(t, first.terms)
		second, mend := stand(t, b, "b"), leaseholdtest.Outage(t, a)
		receive(t, second.terms)
		require.ErrorIs(t, context.Cause(term), leasehold.ErrLost)

		first.finish <- errors.New("rpc error: canceled")
		time.Sleep(2 * lease)
		mend()
		second.finish <- nil
		require.NoError(t, receive(t, first.terms).Err())
		require.Equal(t, "a", leader(t, b))
	})
}

func TestStoppingKeepsTheLockUntilTheWorkReturns(t *testing.T) {
	cancel := func(_ *testing.T, k candidate, _ *leasehold.Client) { k.cancel() }
	for how, test := range map[string]struct {
		stop func(*testing.T, candidate, *leasehold.Client)
		want error
		opts []leasehold.LockOption
	}{
		"cancel":              {cancel, context.Canceled, nil},
		"cancel, UntilUnlock": {cancel, context.Canceled, []leasehold.LockOption{leasehold.UntilUnlock()}},
		"Shutdown": {func(t *testing.T, _ candidate, c *leasehold.Client) {
			var shutdown sync.WaitGroup
			shutdown.Go(func() { assert.NoError(t, c.Shutdown(context.Background())) })
			t.Cleanup(shutdown.Wait)
		}, leasehold.ErrClosed, nil},
	} {
		t.Run(how, func(t *testing.T) {
			bubble(t, func(t *testing.T, a, b *leasehold.Client) {
				first := stand(t, a, "a", test.opts...)
				term := receive(t, first.terms)
				second := stand(t, b, "b")
				test.stop(t, first, a)
				require.ErrorIs(t, cause(t, term), test.want)

				time.Sleep(3 * lease)
				require.Empty(t, second.terms)
				flush, returned := errors.New("the last flush failed"), time.Now()
				first.finish <- flush
				receive(t, second.terms)
				require.Less(t, time.Since(returned), time.Second)
				err := receive(t, first.done)
				require.ErrorIs(t, err, test.want)
				require.ErrorIs(t, err, flush)
			})
		})
	}
}

func TestShutdownEndsAWaitingCampaign(t *testing.T) {
	bubble(t, func(t *testing.T, a, b *leasehold.Client) {
		receive(t, stand(t, a, "a").terms)
		waiting := stand(t, b, "b")
		time.Sleep(time.Second)
		require.NoError(t, b.Shutdown(t.Context()))
		require.ErrorIs(t, receive(t, waiting.done), leasehold.ErrClosed)
		require.Empty(t, waiting.terms)
	})
}

func TestALeadersContextDoesNotMakeASecondLeader(t *testing.T) {
	bubble(t, func(t *testing.T, a, _ *leasehold.Client) {
		ctx, cancel := context.WithTimeout(receive(t, stand(t, a, "a").terms), lease)
		defer cancel()
		err := election.New(a, name, lease).Campaign(ctx, "twin", func(context.Context) error { return nil })
		require.ErrorIs(t, err, context.DeadlineExceeded)
	})
}

func TestAPanicResigns(t *testing.T) {
	bubble(t, func(t *testing.T, a, b *leasehold.Client) {
		require.PanicsWithValue(t, "bug", func() {
			_ = election.New(a, name, lease).Campaign(t.Context(), "a", func(context.Context) error { panic("bug") })
		})
		require.Empty(t, leader(t, b))
	})
}

func TestLockOptionsApply(t *testing.T) {
	bubble(t, func(t *testing.T, a, _ *leasehold.Client) {
		k := stand(t, a, "a", leasehold.Fenced(), leasehold.MinHold(time.Minute))
		_, fenced := leasehold.TokenFrom(receive(t, k.terms))
		require.True(t, fenced)
		k.finish <- nil
		require.NoError(t, receive(t, k.done))
		require.Empty(t, leader(t, a), "a leader that has resigned does not lead while MinHold lasts")
	})
}

func TestWatchFollowsChangesAndOutages(t *testing.T) {
	bubble(t, func(t *testing.T, a, b *leasehold.Client) {
		seen, e := make(chan string, 16), election.New(b, name, lease)
		follow := func(ctx context.Context, show func(string, error)) {
			for leader, err := range e.Watch(ctx) {
				show(leader, err)
			}
		}
		go func() {
			defer close(seen)
			follow(t.Context(), func(leader string, err error) {
				for _, kind := range []error{leasehold.ErrUnavailable, leasehold.ErrClosed} {
					if errors.Is(err, kind) {
						leader = kind.Error()
					}
				}
				seen <- leader
			})
		}()
		next := func(want string) {
			t.Helper()
			require.Equal(t, want, receive(t, seen))
			time.Sleep(lease)
			require.Empty(t, seen)
		}
		next("")
		first := stand(t, a, "one")
		next("one")
		mend := leaseholdtest.Outage(t, b)
		next(leasehold.ErrUnavailable.Error())
		mend()
		next("one")
		first.finish <- nil
		next("")

		brief, cancel := context.WithTimeout(t.Context(), lease)
		defer cancel()
		follow(brief, func(_ string, err error) { require.NoError(t, err) })

		require.NoError(t, b.Close())
		next(leasehold.ErrClosed.Error())
		_, open := <-seen
		require.False(t, open)
	})
}

func TestMistakesAreRefused(t *testing.T) {
	bubble(t, func(t *testing.T, a, _ *leasehold.Client) {
		ctx, e, work := t.Context(), election.New(a, name, lease), func(context.Context) error { return nil }
		leaseholdtest.BusyPermits(t, a.Semaphore("pool", 2), 1)
		_, otherKind := election.New(a, "pool", lease).Leader(ctx)
		for problem, err := range map[string]error{
			"identity is empty": e.Campaign(ctx, "", work),
			"label":             e.Campaign(ctx, strings.Repeat("x", 1025), work),
			"function is nil":   e.Campaign(ctx, "a", nil),
			"name is empty":     election.New(a, "", lease).Campaign(ctx, "a", work),
			"lease is forever":  election.New(a, name, leasehold.Forever).Campaign(ctx, "a", work),
			"semaphore":         otherKind,
		} {
			require.ErrorIs(t, err, leasehold.ErrInvalid, problem)
			require.Contains(t, strings.ToLower(err.Error()), problem)
		}
	})
}

func TestOnRealServers(t *testing.T) {
	for mode, servers := range map[string]int{"one server": 1, "quorum": 3} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			var rdbs []redis.UniversalClient
			for range servers {
				rdb := redis.NewClient(&redis.Options{Addr: testredis.New(t).Addr()})
				t.Cleanup(func() { _ = rdb.Close() })
				rdbs = append(rdbs, rdb)
			}
			connect := func() *leasehold.Client {
				open := func() (*leasehold.Client, error) { return leasehold.New(rdbs[0], quiet) }
				if servers > 1 {
					open = func() (*leasehold.Client, error) { return leasehold.NewQuorum(rdbs, quiet) }
				}
				c, err := open()
				require.NoError(t, err)
				t.Cleanup(func() { _ = c.Close() })
				return c
			}
			a, b := connect(), connect()

			first := stand(t, a, "a")
			term := receive(t, first.terms)
			require.Equal(t, "a", leader(t, b))
			_, err := b.Mutex(name).ForceUnlock(t.Context())
			require.NoError(t, err)
			require.ErrorIs(t, cause(t, term), leasehold.ErrLost)
			first.finish <- nil
			term = receive(t, first.terms)

			second, shutdown := stand(t, b, "b"), make(chan error, 1)
			go func() { shutdown <- a.Shutdown(t.Context()) }()
			require.ErrorIs(t, cause(t, term), leasehold.ErrClosed)
			require.Equal(t, "a", leader(t, b))
			first.finish <- nil
			require.NoError(t, receive(t, shutdown))
			receive(t, second.terms)
			require.Equal(t, "b", leader(t, b))
		})
	}
}
