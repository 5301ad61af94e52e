package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/internal/faultlink"
	"github.com/leasehold/leasehold/internal/testredis"
)

func TestServerFromFlagOrEnvironment(t *testing.T) {
	s := newSite(t)
	s.hold("job")
	for _, url := range []string{s.addr, " " + s.addr + "\n", "redis://" + s.addr, "REDIS://" + s.addr + "/0?protocol=2"} {
		p := command(t, binary, "status")
		p.Env = append(p.Env, "REDIS_URL="+url)
		assert.Contains(t, p.run().stdout, "job", url)
	}
	p := s.command("status")
	p.Env = append(p.Env, "REDIS_URL=nonsense://")
	assert.Contains(t, p.run().stdout, "job", "the flag wins")
	command(t, binary, "status").run().requireOneLine(t, exitUsage, "no server")
}

// None of these opens a connection.
func TestBadURLsHideTheirPasswords(t *testing.T) {
	for url, why := range map[string]string{
		"redis://:hunter2@HOST:port":                              "not a valid URL",
		"redis://:hunter2%zz@HOST":                                "not a valid URL",
		"redis://:hunter2/x@HOST":                                 "not a valid URL",
		"redis://:12/hunter2@HOST":                                "not a valid URL",
		"redis://:12?hunter2@HOST":                                "not a valid URL",
		"redis://:12#hunter2@HOST":                                "not a valid URL",
		"redis://:a@hunter2/b@HOST":                               "not a valid URL",
		"redis://user:hunter2":                                    "not a valid URL",
		"redis:/:hunter2@HOST":                                    "not a valid URL",
		"HOST,password=hunter2":                                   "not a valid URL",
		"localhost,password=hunter2":                              "not a valid URL",
		"hunter2://HOST":                                          "scheme must be",
		"redis://:hunter2@HOST/db":                                `database number: "db"`,
		"redis://:hunter2@HOST?nope=1":                            "unexpected option: nope",
		"redis+cluster://:hunter2@HOST?addr=x":                    "addr param",
		"redis+sentinel://:hunter2@HOST":                          "master_name",
		"redis+sentinel://HOST?master_name=m&password=a&hunter2=": "not shown",
		"redis+sentinel://HOST/0&password=hunter2?master_name=m":  "not shown",
	} {
		_, err := open(strings.ReplaceAll(url, "HOST", "127.0.0.1:1"))
		require.ErrorContains(t, err, why, url)
		assert.NotContains(t, err.Error(), "hunter2", url)
	}
}

func TestMisplacedURLsHideTheirPasswords(t *testing.T) {
	s := newSite(t)
	for _, line := range []string{"URL status", "status ---redis=URL", "status --redisURL", "run a --wait URL", "status a URL", "run a URL", "status --redis URL:x"} {
		o := s.do(strings.Fields(strings.ReplaceAll(line, "URL", "redis://:hunter2@"+s.addr))...)
		assert.NotZero(t, o.status, line)
		assert.Regexp(t, `^leasehold: [^\n]+\n$`, o.stderr)
		assert.NotContains(t, o.stdout+o.stderr, "hunter2", line)
	}
}

func TestTLSSchemes(t *testing.T) {
	for _, url := range []string{"rediss://127.0.0.1:1", "rediss+cluster://127.0.0.1:1", "rediss+sentinel://127.0.0.1:1?master_name=m"} {
		rdb, err := open(url)
		require.NoError(t, err)
		if cluster, ok := rdb.(*redis.ClusterClient); ok {
			assert.NotNil(t, cluster.Options().TLSConfig, url)
		} else {
			assert.NotNil(t, rdb.(*redis.Client).Options().TLSConfig, url)
		}
		require.NoError(t, rdb.Close())
	}
}

var everyVerb = [][]string{{"status"}, {"status", "a"}, {"unlock", "--force", "a"}, {"run", "--wait", "1h", "a", "--", "go", "version"}}

func TestPassword(t *testing.T) {
	t.Parallel()
	server := testredis.New(t)
	require.NoError(t, server.Client().ConfigSet(t.Context(), "requirepass", "p@ss/word").Err())
	for _, args := range everyVerb {
		do := func(user string) outcome {
			return command(t, binary, append([]string{"--redis", "redis://" + user + server.Addr()}, args...)...).run()
		}
		wrong := do(":hunter2@")
		wrong.requireOneLine(t, exitDenied, "WRONGPASS")
		assert.NotContains(t, wrong.stderr, "hunter2")
		do("").requireOneLine(t, exitDenied, "password")
		right := do(":p%40ss%2Fword@")
		assert.Zero(t, right.status, right.stderr)
	}
}

func TestUnavailableIsOneLine(t *testing.T) {
	s := newSite(t)
	link := faultlink.New(t, s.addr)
	link.Refuse()
	var all []*process
	for _, url := range []string{"redis://:hunter2@%s", "redis+cluster://:hunter2@%s", "redis+sentinel://%s?master_name=m&password=hunter2"} {
		for _, args := range everyVerb {
			all = append(all, command(t, binary, append([]string{"--redis", fmt.Sprintf(url, link.Addr())}, args...)...).start())
		}
	}
	for _, p := range all {
		o := p.wait()
		o.requireOneLine(t, exitUnavailable, "redis unavailable")
		assert.NotContains(t, o.stderr, "hunter2")
		assert.Empty(t, o.stdout)
	}
}

// useAll runs each verb against locks that rdb holds.
func useAll(t *testing.T, rdb redis.UniversalClient, url string) {
	locks, names := clientOf(t, rdb), []string{"a", "b", "c"}
	for _, name := range names {
		_, _, err := locks.Mutex(name).Lock(t.Context())
		require.NoError(t, err)
	}
	do := func(args ...string) outcome {
		return command(t, binary, append([]string{"--redis", url}, args...)...).run()
	}
	assert.Regexp(t, `^NAME.*\na .*\nb .*\nc .*\n$`, do("status").stdout)
	do("run", "a", "--", self, "play", "echo", "0").requireOneLine(t, exitBusy, "busy")
	assert.Contains(t, do("unlock", "--force", "a").stdout, `broke "a"`)
	assert.Equal(t, outcome{stdout: "[]\n"}, do("run", "a", "--", self, "play", "echo", "0"))
}

func TestCluster(t *testing.T) {
	t.Parallel()
	cluster := testredis.NewCluster(t, 3, false)
	addrs := cluster.Addrs()
	useAll(t, cluster.Client(), "redis+cluster://"+addrs[0]+"?addr="+addrs[1])
	command(t, binary, "--redis", addrs[0], "status", "a").run().requireOneLine(t, exitUsage, "redis+cluster://")
}

func TestSentinel(t *testing.T) {
	t.Parallel()
	sentinel := testredis.NewSentinel(t)
	addrs := sentinel.Addrs()
	useAll(t, sentinel.Client(), "redis+sentinel://"+addrs[0]+"?master_name="+testredis.MasterName+"&addr="+addrs[1])
}

func TestPrefixAndRedisson(t *testing.T) {
	s := newSite(t)
	for name, c := range map[string]struct {
		option leasehold.Option
		flag   string
	}{
		"a": {leasehold.WithPrefix("app:"), "--prefix=app:"},
		"b": {leasehold.WithPrefix(""), "--prefix="},
		"c": {leasehold.WithRedisson(), "--redisson"},
	} {
		_, _, err := clientOf(t, s.rdb, c.option).Mutex(name).Lock(t.Context())
		require.NoError(t, err)
		s.do("run", name, c.flag, "--", self, "play", "echo", "0").requireOneLine(t, exitBusy, "busy")
		assert.Zero(t, s.do("run", name, "--", self, "play", "echo", "0").status)
	}
}
