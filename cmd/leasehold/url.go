package main

import (
	"errors"
	"net/url"
	"strings"

	"github.com/redis/go-redis/v9"
)

// encodingAdvice lists no characters, since which are special depends on where the password stands.
const encodingAdvice = "percent-encode all of a password but its letters and digits, as in p%40ss for p@ss"

var (
	errBadURL = errors.New("not a valid URL: write HOST:PORT or redis://USER:PASSWORD@HOST:PORT/DB, and " + encodingAdvice)
	// go-redis would take localhost, where each machine would get a lock of its own.
	errNoHost = errors.New("the URL has no host, as when a variable in it is unset; for this machine, write localhost")
)

// An address is what a URL says. Exactly one of its fields is set.
type address struct {
	plain    *redis.Options
	cluster  *redis.ClusterOptions
	sentinel *redis.FailoverOptions
}

func (a address) open() redis.UniversalClient {
	switch {
	case a.cluster != nil:
		return redis.NewClusterClient(a.cluster)
	case a.sentinel != nil:
		return redis.NewFailoverClient(a.sentinel)
	}
	return redis.NewClient(a.plain)
}

// literally protects what only a web form gives a meaning to. Go would read a
// plus as a space, and would drop an option that has a semicolon.
var literally = strings.NewReplacer("+", "%2B", ";", "%3B")

// parseURL does no I/O. Its errors repeat no part that could be a password.
func parseURL(text string) (a address, err error) {
	if !strings.Contains(text, "://") {
		text = "redis://" + text
	}
	u, err := url.Parse(text)
	if err != nil || spills(u) {
		return a, errBadURL
	}
	u.RawQuery = literally.Replace(u.RawQuery)
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return a, errBadURL // go-redis would go on without that option
	}
	if u.Scheme != "unix" && u.Hostname() == "" {
		return a, errNoHost
	}
	switch scheme := u.Scheme; scheme {
	case "redis", "rediss", "unix":
		a.plain, err = redis.ParseURL(u.String())
	case "redis+cluster", "rediss+cluster":
		u.Scheme = strings.TrimSuffix(scheme, "+cluster")
		a.cluster, err = redis.ParseClusterURL(u.String())
	case "redis+sentinel", "rediss+sentinel":
		if query.Get("master_name") == "" {
			return a, errors.New("a Sentinel URL needs ?master_name=NAME")
		}
		u.Scheme = strings.TrimSuffix(scheme, "+sentinel")
		a.sentinel, err = redis.ParseFailoverURL(u.String())
	default:
		return a, errors.New("the URL's scheme must be redis, redis+cluster, redis+sentinel, one of those with rediss, or unix")
	}
	// go-redis quotes the path and the options, but never the user's part.
	if err != nil && strings.Contains(strings.ToLower(u.Path+u.RawQuery), "pass") {
		return a, errors.New("the URL has a bad database or option, which is not shown because a password is among them; " + passwordAdvice(query.Has("master_name")))
	}
	return a, err
}

// passwordAdvice says where a password goes, and how it is written.
func passwordAdvice(sentinel bool) string {
	if sentinel {
		return "the server's password goes in &password=PASSWORD, and the sentinels' own in :PASSWORD@ before the host; " + encodingAdvice
	}
	return "write USER:PASSWORD@ or :PASSWORD@ before the host, and " + encodingAdvice
}

// spills reports whether part of a password may have been read as the host, the
// path or an option, where later errors would show it.
func spills(u *url.URL) bool {
	rest := u.Opaque + u.RawQuery
	if u.Scheme != "unix" || u.Host != "" {
		rest += u.Path
	}
	return strings.Contains(rest, "@") || u.Fragment != "" || strings.ContainsAny(u.Host, ",;=")
}
