//go:build !unix

package main

import (
	"errors"
	"os"
)

func setFrozen(*os.Process, bool) error {
	return errors.New("this example freezes a process with SIGSTOP, so it needs Unix")
}
