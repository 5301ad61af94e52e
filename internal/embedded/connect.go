package embedded

import (
	"errors"
	"os"

	"github.com/redis/go-redis/v9"
)

// Connect returns a client of the server at REDIS_URL or, when that is unset,
// of a new embedded one. A child process reaches the same server by calling
// Connect with REDIS_URL set to url, which may hold a password. stop closes the
// client, and the server if it is embedded.
func Connect() (rdb *redis.Client, url string, stop func(), err error) {
	stopServer := func() {}
	if url = os.Getenv("REDIS_URL"); url == "" {
		s, err := Start()
		if err != nil {
			return nil, "", nil, err
		}
		url, stopServer = s.URL(), s.Close
	}
	opts, err := redis.ParseURL(url)
	if err != nil {
		stopServer()
		// The parser's error quotes parts of the URL, the password among them.
		return nil, "", nil, errors.New("REDIS_URL is not of the form redis://[user:password@]host:port[/db]")
	}
	rdb = redis.NewClient(opts)
	return rdb, url, func() {
		_ = rdb.Close()
		stopServer()
	}, nil
}
