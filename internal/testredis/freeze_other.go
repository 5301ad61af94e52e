//go:build !unix

package testredis

import (
	"errors"
	"os"
)

func setFrozen(*os.Process, bool) error { return errors.ErrUnsupported }
