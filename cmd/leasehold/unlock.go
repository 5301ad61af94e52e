package main

import (
	"context"
	"fmt"
)

// unlock breaks each holder by its owner id, so that it never breaks one that
// came after the look, and names exactly those that it broke.
func (s *session) unlock(ctx context.Context) error {
	info, err := s.locks.Inspect(ctx, s.name)
	if err != nil {
		return err
	}
	if len(info.Holders) == 0 && s.owner == "" {
		return output(s.noneHeld())
	}
	broken := 0
	for _, holder := range info.Holders {
		if s.owner != "" && s.owner != holder.Owner {
			continue
		}
		broke, err := s.locks.Break(ctx, s.name, holder.Owner)
		if err != nil {
			return fmt.Errorf("%w; the hold of %s may or may not be broken", err, whose(holder))
		}
		if broke {
			broken++
			if err := output(fmt.Sprintf("broke %q: %s\n", s.name, whose(holder))); err != nil {
				return err
			}
		}
	}
	switch {
	case broken > 0:
		return nil
	case s.owner != "":
		return exitf(exitOtherOwner, "%q is not held by %s; nothing was broken", s.name, shown(s.owner))
	}
	return exitf(exitOtherOwner, "the holder of %q left just now; nothing was broken", s.name)
}
