package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/leasehold/leasehold"
)

// options are what the command line says.
type options struct {
	verb, name string
	command    []string
	given      map[string]bool // the flags that were typed

	url, prefix, label, startsWith, owner string
	plainKey                              string
	redisson, json, force, version        bool
	shared, exclusive, fenced, quiet      bool
	limit, permits, busyStatus            int
	wait, lease, minHold                  time.Duration
}

var commonFlags = []string{"redis", "prefix", "redisson"}

var verbs = map[string]struct {
	do    func(*session, context.Context) error
	flags []string
}{
	"run":    {(*session).run, []string{"wait", "lease", "min-hold", "label", "shared", "exclusive", "limit", "permits", "fenced", "quiet", "busy-status", "plain-key"}},
	"status": {(*session).status, []string{"json", "starts-with"}},
	"unlock": {(*session).unlock, []string{"force", "owner"}},
	"doctor": {(*session).doctor, nil},
}

func (o *options) flags() *flag.FlagSet {
	f := flag.NewFlagSet("", flag.ContinueOnError)
	f.SetOutput(io.Discard)
	f.StringVar(&o.url, "redis", "", "")
	f.StringVar(&o.prefix, "prefix", "", "")
	f.StringVar(&o.plainKey, "plain-key", "", "")
	f.StringVar(&o.label, "label", "", "")
	f.StringVar(&o.startsWith, "starts-with", "", "")
	f.StringVar(&o.owner, "owner", "", "")
	f.BoolVar(&o.redisson, "redisson", false, "")
	f.BoolVar(&o.json, "json", false, "")
	f.BoolVar(&o.force, "force", false, "")
	f.BoolVar(&o.version, "version", false, "")
	f.BoolVar(&o.shared, "shared", false, "")
	f.BoolVar(&o.exclusive, "exclusive", false, "")
	f.BoolVar(&o.fenced, "fenced", false, "")
	f.BoolVar(&o.quiet, "quiet", false, "")
	f.IntVar(&o.limit, "limit", 0, "")
	f.IntVar(&o.permits, "permits", 1, "")
	f.IntVar(&o.busyStatus, "busy-status", exitBusy, "")
	f.Func("wait", "", func(text string) error {
		if text == "forever" {
			o.wait = leasehold.Forever
			return nil
		}
		return setDuration(&o.wait, text)
	})
	f.Func("lease", "", func(text string) error { return setDuration(&o.lease, text) })
	f.Func("min-hold", "", func(text string) error { return setDuration(&o.minHold, text) })
	return f
}

func setDuration(d *time.Duration, text string) (err error) {
	if *d, err = time.ParseDuration(text); err != nil || *d < 0 {
		return errors.New("write a duration with its unit and no sign, as in 30s, 5m or 1h30m")
	}
	return nil
}

// parse reads flags up to the start of the command, wherever they stand.
func parse(args []string) (options, error) {
	o := options{lease: 30 * time.Second, given: map[string]bool{}}
	f := o.flags()
	var words []string
	for len(args) > 0 {
		if err := f.Parse(args); err != nil {
			return o, err
		}
		rest := f.Args()
		dashes := len(rest) < len(args) && args[len(args)-len(rest)-1] == "--"
		if len(words) == 2 || len(rest) == 0 {
			o.command = rest
			break
		}
		// A name that starts with a dash comes after "--", and then so must the command.
		if dashes && slices.Equal(words, []string{"run"}) && (len(rest) < 2 || rest[1] != "--") {
			return o, errors.New("run needs a lock's NAME before --")
		}
		words, args = append(words, rest[0]), rest[1:]
	}
	f.Visit(func(given *flag.Flag) { o.given[given.Name] = true })
	if o.version {
		return o, nil
	}
	if len(words) == 0 {
		return o, errors.New("say run, status, unlock or doctor")
	}
	if o.verb = words[0]; o.verb == "help" {
		return o, flag.ErrHelp
	}
	if len(words) == 2 {
		if o.name = words[1]; o.name == "" {
			return o, errors.New("the lock's NAME is empty")
		}
	}
	return o, o.check()
}

func (o *options) check() error {
	verb, ok := verbs[o.verb]
	if !ok {
		return fmt.Errorf("%q is not run, status, unlock or doctor", o.verb)
	}
	for name := range o.given {
		if !slices.Contains(commonFlags, name) && !slices.Contains(verb.flags, name) {
			return fmt.Errorf("%s has no flag --%s", o.verb, name)
		}
	}
	switch {
	case o.name != "" && o.verb == "doctor":
		return errors.New("doctor takes no NAME; give the server with --redis")
	case o.name == "" && (o.verb == "run" || o.verb == "unlock"):
		return fmt.Errorf("%s needs a lock's NAME", o.verb)
	case o.verb == "run" && len(o.command) == 0:
		return errors.New("run needs a command, as in: leasehold run NAME -- COMMAND")
	case o.verb != "run" && len(o.command) > 0:
		return fmt.Errorf("%s takes only one NAME", o.verb)
	case o.name != "" && o.given["starts-with"]:
		return errors.New("status takes a NAME or --starts-with, not both")
	case o.verb == "unlock" && !o.force:
		return errors.New("unlock needs --force, since the holder may still be working")
	case o.given["owner"] && o.owner == "":
		return errors.New("--owner is empty")
	case o.lease < 100*time.Millisecond:
		return errors.New("--lease must be at least 100ms")
	case o.minHold > 0 && o.minHold < shortestMinHold:
		return errors.New("--min-hold must be 0, or at least 10ms")
	case o.busyStatus < 0 || o.busyStatus > 255:
		return errors.New("--busy-status must be from 0 to 255")
	}
	return o.checkKind()
}

// checkKind checks the flags that choose the kind of lock.
func (o *options) checkKind() error {
	semaphore := o.given["limit"]
	switch {
	case o.shared && o.exclusive, semaphore && (o.shared || o.exclusive):
		return errors.New("choose one of --shared, --exclusive and --limit")
	case o.given["permits"] && !semaphore:
		return errors.New("--permits needs --limit, the number of permits that there are")
	case semaphore && o.limit < 1:
		return errors.New("--limit must be at least 1")
	case semaphore && (o.permits < 1 || o.permits > o.limit):
		return errors.New("--permits must be from 1 to --limit")
	case semaphore && o.minHold > 0:
		// The minimum is added by re-entering, which a semaphore does not allow.
		return errors.New("--min-hold does not go with --limit")
	case o.fenced && (semaphore || o.shared):
		return errors.New("--fenced needs a single holder, so it does not go with --shared or --limit")
	case o.given["plain-key"] && o.plainKey == "":
		return errors.New("the KEY of --plain-key is empty")
	case o.given["plain-key"] && (semaphore || o.shared || o.exclusive || o.fenced || o.redisson):
		return errors.New("--plain-key does not go with --limit, --shared, --exclusive, --fenced or --redisson")
	case o.redisson && (semaphore || o.fenced):
		return errors.New("--redisson does not go with --limit or --fenced")
	}
	return nil
}
