package witness

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

// A reply is an error that Redis has sent.
type reply string

func (r reply) Error() string { return string(r) }
func (reply) RedisError()     {}

func TestAServerThatIsOnlyUnwellHasNotDeniedListening(t *testing.T) {
	for text, denied := range map[reply]bool{
		"NOPERM this user has no permissions to run the 'psubscribe' command": true,
		"ERR unknown command 'psubscribe'":                                    true,
		"ERR Pub/Sub is not supported":                                        true,
		"ERR upstream failure":                                                false,
		"BUSY Redis is busy running a script":                                 false,
		"LOADING Redis is loading the dataset in memory":                      false,
		"MASTERDOWN Link with MASTER is down":                                 false,
		"ERR max number of clients reached":                                   false,
	} {
		t.Run(string(text), func(t *testing.T) {
			err := failure(text, false)
			require.ErrorIs(t, err, text)
			require.Equal(t, denied, errors.Is(err, ErrDenied))
		})
	}
}
