package leasehold

import (
	"errors"
	"fmt"

	"github.com/leasehold/leasehold/internal/valuekey"
)

// ValueKey returns a [Rule]'s Key for "the same request twice": a SHA-256 of the
// argument's whole value, in hex, the same in every process that has the same T.
//
// Every field counts, exported or not, whatever its tags. So does the type in an
// interface, and nil is not empty. A pointer counts by what it points to, a
// [time.Time] by its instant, and a protobuf message by its fields.
//
// Functions, channels and raw addresses cannot be told apart. If T has room for
// one, ValueKey panics with an error that matches [ErrInvalid]. If such a type
// turns up in an interface, the Key returns that error, as it does for a value
// over 64 MiB or 10,000 levels deep.
func ValueKey[T any]() func(T) (string, error) {
	keyOf, err := valuekey.For[T]()
	if err != nil {
		panic(fmt.Errorf("leasehold: %w", invalidValue(err)))
	}
	return func(arg T) (string, error) {
		key, err := keyOf(arg)
		if err != nil {
			return "", invalidValue(err)
		}
		return key, nil
	}
}

// invalidValue makes the encoder's refusal an ErrInvalid. Where it was found comes first.
func invalidValue(err error) error {
	if inside := (*valuekey.InterfaceError)(nil); errors.As(err, &inside) {
		return fmt.Errorf("in an interface: %w", invalid("%w", inside.Err))
	}
	return invalid("%w", err)
}
