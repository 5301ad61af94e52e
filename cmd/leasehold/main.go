// Command leasehold runs a command under a lock in Redis, shows who holds
// locks, and breaks them. See leasehold --help.
package main

import (
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/leasehold/leasehold"
)

//go:embed help.txt
var help string

// The statuses from 64 to 77 are those of sysexits.h, and the rest a shell's.
const (
	exitOtherOwner  = 1
	exitUsage       = 64
	exitInvalid     = 65
	exitUnavailable = 69
	exitOS          = 71
	exitOutput      = 74
	exitBusy        = 75
	exitLost        = 76
	exitDenied      = 77
	exitCannotRun   = 126
	exitNotFound    = 127
	exitSignal      = 128 // plus the signal's number
)

// An exit is an error with its own status. Without a message it is silent.
type exit struct {
	status  int
	message string
	// interrupted is set if Ctrl-C ended the run.
	interrupted bool
}

func (e *exit) Error() string { return e.message }

func exitf(status int, format string, args ...any) *exit {
	return &exit{status: status, message: fmt.Sprintf(format, args...)}
}

func main() {
	serveAsGuard()
	logging.Disable()
	err := execute(os.Args[1:])
	if err == nil {
		return
	}
	e := exitFor(err)
	if e.message != "" {
		say(e.message)
	}
	if e.interrupted {
		dieOfInterrupt()
	}
	os.Exit(e.status)
}

func execute(args []string) error {
	o, err := parse(args)
	if errors.Is(err, flag.ErrHelp) {
		return output(help)
	}
	if err != nil {
		return exitf(exitUsage, "%s; see leasehold --help", withoutPasswords(err.Error()))
	}
	s := &session{options: o}
	if err := s.connect(); err != nil {
		return exitf(exitUsage, "%v", err)
	}
	defer s.close()
	return verbs[o.verb].do(s, context.Background())
}

func exitFor(err error) *exit {
	if e, ok := errors.AsType[*exit](err); ok {
		return e
	}
	_, moved := redis.IsMovedError(err)
	switch {
	case moved:
		return exitf(exitUsage, "the server is part of a cluster; write its URL as redis+cluster://HOST:PORT")
	case redis.IsAuthError(err):
		return exitf(exitDenied, "%v (check the user and the password in the URL)", err)
	case redis.IsPermissionError(err):
		return exitf(exitDenied, "%v", err)
	case errors.Is(err, leasehold.ErrInvalid):
		return exitf(exitInvalid, "%v", err)
	}
	return exitf(exitUnavailable, "%v", err)
}
