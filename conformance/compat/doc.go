// Package compat runs today's library beside an earlier release, on the same
// locks, as happens during a rolling deploy.
//
// It builds the program in ./client twice, once against each, so it needs a git
// clone that has the earlier commit.
package compat
