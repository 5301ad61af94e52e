package main

import (
	"context"
	"errors"
	"time"
)

// errBusy is every library's refusal of a lock that someone else holds.
var errBusy = errors.New("busy")

// locker does one cycle: it takes the lock called name, runs work, and releases.
type locker func(ctx context.Context, name string, work func(context.Context) error) error

// terms say how a locker asks. The zero value waits as long as it takes, with a
// lease of 30 s that the library renews if it can.
type terms struct {
	noWait bool
	lease  time.Duration
}

// opener makes a new client of a library, which lasts until the turn ends.
type opener func(*turn, target, terms) (locker, error)

// library is a lock library, used in one way.
type library struct {
	name string
	open opener
}

func (l library) called(name string) library { return library{name, l.open} }

func busyIf(busy bool, err error) error {
	if busy {
		return errBusy
	}
	return err
}

func noWork(context.Context) error { return nil }
