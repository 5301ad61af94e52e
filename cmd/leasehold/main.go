// Command leasehold runs a command under a lock in Redis, shows who holds
// locks, breaks them, and checks a server. See leasehold --help.
package main

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
)

//go:embed help.txt
var help string

// The statuses from 64 to 77 are those of sysexits.h, and the rest a shell's.
const (
	exitOtherOwner  = 1
	exitUnfit       = 1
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
	e := execute(os.Args[1:])
	if e == nil {
		return
	}
	if e.message != "" {
		say(e.message)
	}
	if e.interrupted {
		dieOfInterrupt()
	}
	os.Exit(e.status)
}

func execute(args []string) *exit {
	ctx, s := context.Background(), &session{}
	var err error
	switch s.options, err = parse(args); {
	case errors.Is(err, flag.ErrHelp):
		return s.explain(ctx, output(help))
	case err != nil:
		return exitf(exitUsage, "%s; see leasehold --help", withoutPasswords(err.Error()))
	case s.version:
		return s.explain(ctx, output(version()))
	}
	if err := s.connect(); err != nil {
		return exitf(exitUsage, "%v", err)
	}
	defer s.close()
	return s.explain(ctx, verbs[s.verb].do(s, ctx))
}

// version names the module's version, which Go stamps from the tag or the commit.
func version() string {
	module := "(unknown)"
	if info, ok := debug.ReadBuildInfo(); ok {
		module = cmp.Or(info.Main.Version, module)
	}
	return fmt.Sprintf("leasehold %s (%s, go-redis %s)\n", module, runtime.Version(), redis.Version())
}
