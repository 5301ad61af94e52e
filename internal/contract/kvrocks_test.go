package contract

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// notOnKvrocks has the tests that cannot be set up on Kvrocks, as patterns for -skip.
// Those for subtests come last, since the first pattern that may match decides.
var notOnKvrocks = []struct{ why, tests string }{
	{"it has no ACL", "AccessControl|AUserWithoutChannels|WhatWaitingCannotMend|WhereCommandsAreDenied|ADeniedCommand|RotatedPassword"},
	{"it has no maxmemory", "WhenMemoryIsFull|OnAFullServer|Eviction"},
	{"it has no CLIENT PAUSE", "UnlockDuringAPause"},
	{"its INFO has no count of writes", "WriteNothing"},
	{"its MONITOR does not show a script's commands", "TheFirstPassLeaves"},
	{"it does not answer a client that has hung up", "HandOverIsNotUndoneByALateFirstRequest"},
	{"its PEXPIRE 0 does not remove a key at once", "LatchExpiredThoughAnotherOpened"},
	{"it has no CLUSTER MEET", "FollowsItsSlot|SurviveASlotMove"},
	{"it has no sentinel mode", "RideOutAFailover"},
	{"it has neither of those two", "/^(cluster|sentinel)$"},
	{"its scripts may not call PUBSUB", "WantedIsClosedWhenSomeoneWaits/^(quorum|redisson)$"},
	{"they do not run on the server under test", "/^miniredis$"},
}

// useKvrocks makes Kvrocks the server under test, if LEASEHOLD_KVROCKS names its binary.
func useKvrocks() error {
	if os.Getenv("LEASEHOLD_KVROCKS") == "" {
		return nil
	}
	var patterns []string
	for _, skip := range notOnKvrocks {
		fmt.Fprintf(os.Stderr, "On Kvrocks, %s is skipped: %s.\n", skip.tests, skip.why)
		patterns = append(patterns, skip.tests)
	}
	starter, err := filepath.Abs("testdata/kvrocks")
	return errors.Join(err, os.Setenv("LEASEHOLD_REDIS_SERVER", starter), flag.Set("test.skip", strings.Join(patterns, "|")))
}
