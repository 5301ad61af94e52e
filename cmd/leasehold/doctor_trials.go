package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/leasehold/leasehold"
)

const (
	// trialLease is soon renewed, and is how long a lock outlives a doctor that is killed.
	trialLease = 3 * time.Second
	// trialWithin leaves room for the pause of a primary that has just been promoted.
	trialWithin = 20 * time.Second
	// crowd is how many names are taken at once. They then share calls, which a
	// proxy over several shards might send to the wrong one.
	crowd = 32
)

var (
	errTwoHolders = errors.New("a second client got a lock that the first one held")
	errSlow       = errors.New("slow")
)

// trials are locks taken in earnest, by two clients that know nothing of each other.
type trials struct {
	*exam
	holder, rival *leasehold.Client
	shards        int
	// waiting is told when the rival begins to wait.
	waiting chan struct{}
}

func (t *trials) Observe(_ context.Context, e leasehold.Event) {
	if e.Type == leasehold.EventWaited && e.Name == t.stem+"hand-off" {
		select {
		case t.waiting <- struct{}{}:
		default:
		}
	}
}

// tryLocks adds a finding for each trial, and for each warning of the library.
func (e *exam) tryLocks(ctx context.Context, shards int) (err error) {
	t := &trials{exam: e, shards: shards, waiting: make(chan struct{}, 1)}
	warn := func(message string) { e.add(finding{note, "library", message}) }
	if t.holder, err = e.newClient(warn, leasehold.WithLease(trialLease)); err != nil {
		return err
	}
	defer t.holder.Close()
	if t.rival, err = e.newClient(warn, leasehold.WithLease(trialLease), leasehold.WithObserver(t)); err != nil {
		return err
	}
	defer t.rival.Close()

	for i, trial := range []struct {
		topic string
		run   func(context.Context) (string, error)
	}{{"lock", t.exclusion}, {"hand-off", t.handOff}, {"renewal", t.renewal}, {"kinds", t.kinds}} {
		ctx, cancel := context.WithTimeout(ctx, trialWithin)
		text, err := trial.run(ctx)
		cancel()
		f := graded(trial.topic, text, err)
		if e.add(f); i == 0 && f.grade == fault {
			break // the others would fail for the same reason
		}
	}
	return nil
}

// graded turns a trial's outcome into a finding.
func graded(topic, text string, err error) finding {
	switch {
	case errors.Is(err, errSlow):
		return finding{note, topic, text + " That is slow: it may have waited for the lease to run out."}
	case err != nil:
		return finding{fault, topic, err.Error()}
	}
	return finding{good, topic, text}
}

// names returns a crowd of names, and more until every shard of a cluster has one.
func (t *trials) names(ctx context.Context) (names []string) {
	cluster, _ := t.rdb.(*redis.ClusterClient)
	covered := map[*redis.Client]bool{}
	// The search is bounded, since a prefix with a hash tag keeps all names on one shard.
	for i := 0; i < crowd || cluster != nil && len(covered) < t.shards && i < 100*t.shards; i++ {
		name, wanted := t.stem+strconv.Itoa(i), i < crowd
		if cluster != nil {
			if shard, err := cluster.MasterForKey(ctx, t.holder.Mutex(name).Key()); err == nil && !covered[shard] {
				covered[shard], wanted = true, true
			}
		}
		if wanted {
			names = append(names, name)
		}
	}
	return names
}

func (t *trials) exclusion(ctx context.Context) (string, error) {
	names := t.names(ctx)
	errs := make([]error, len(names))
	var wg sync.WaitGroup
	for i, name := range names {
		wg.Go(func() {
			_, hold, err := t.holder.Mutex(name).TryLock(ctx, 0, leasehold.AutoRenew)
			if errs[i] = err; err == nil {
				errs[i] = cmp.Or(refused(t.rival.Mutex(name).TryLock(ctx, 0, leasehold.AutoRenew)), hold.Unlock())
			}
		})
	}
	wg.Wait()
	return fmt.Sprintf("Took %d locks at once, and a second client was refused each of them.", len(names)), cmp.Or(errs...)
}

// refused turns a call for a lock that is held into nil if it was refused.
func refused(_ context.Context, hold *leasehold.Hold, err error) error {
	switch {
	case err == nil:
		hold.Unlock()
		return errTwoHolders
	case errors.Is(err, leasehold.ErrBusy):
		return nil
	}
	return err
}

// released releases what a call for a lock got, and returns the first error.
func released(_ context.Context, hold *leasehold.Hold, err error) error {
	if err != nil {
		return err
	}
	return hold.Unlock()
}

func (t *trials) handOff(ctx context.Context) (string, error) {
	name := t.stem + "hand-off"
	_, hold, err := t.holder.Mutex(name).TryLock(ctx, 0, leasehold.AutoRenew)
	if err != nil {
		return "", err
	}
	var entered time.Time
	outcome := make(chan error, 1)
	go func() {
		held, hold, err := t.rival.Mutex(name).Lock(ctx)
		entered = time.Now()
		outcome <- released(held, hold, err)
	}()
	select {
	case err := <-outcome:
		hold.Unlock()
		return "", cmp.Or(err, errTwoHolders)
	case <-t.waiting:
	}
	freed := time.Now()
	if err := cmp.Or(hold.Unlock(), <-outcome); err != nil {
		return "", err
	}
	return handedOff(entered.Sub(freed))
}

// handedOff judges the time from the start of a release to the waiter's entry.
func handedOff(took time.Duration) (text string, err error) {
	switch {
	case took < 0:
		err = errTwoHolders
	case took > trialLease*2/3:
		err = errSlow
	}
	return fmt.Sprintf("A waiter had the lock %v after its release began.", took.Round(100*time.Microsecond)), err
}

// renewal believes the server, not the holder: what is left of the lease there has to go up.
func (t *trials) renewal(ctx context.Context) (string, error) {
	name := t.stem + "renewal"
	watch := func(held context.Context) error {
		for least := leasehold.Forever; ; time.Sleep(trialLease / 30) {
			info, err := t.rival.Inspect(held, name)
			if err != nil {
				return fmt.Errorf("no renewal was seen: %w", err)
			}
			for _, holder := range info.Holders {
				if least = min(least, holder.Remaining); holder.Remaining > least+trialLease/30 {
					return nil
				}
			}
		}
	}
	return fmt.Sprintf("A lease of %v was renewed on the server.", trialLease), t.holder.Mutex(name).Do(ctx, 0, leasehold.AutoRenew, watch)
}

// kinds tries the other kinds of lock, whose scripts use other commands.
func (t *trials) kinds(ctx context.Context) (string, error) {
	shared := released(t.holder.RWMutex(t.stem+"shared").TryRLock(ctx, 0, leasehold.AutoRenew))
	if t.redisson {
		return "A read-write lock works too.", shared
	}
	return "A read-write lock, a semaphore and a fencing token work too.", cmp.Or(shared,
		released(t.holder.Semaphore(t.stem+"permits", 2).TryAcquire(ctx, 1, 0, leasehold.AutoRenew)),
		released(t.holder.Mutex(t.stem+"fenced", leasehold.Fenced()).TryLock(ctx, 0, leasehold.AutoRenew)))
}
