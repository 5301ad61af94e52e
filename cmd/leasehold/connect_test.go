package main

import (
	"fmt"
	"strings"
	"testing"
	"time"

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
		_, err := parseURL(strings.ReplaceAll(url, "HOST", "127.0.0.1:1"))
		require.ErrorContains(t, err, why, url)
		assert.NotContains(t, err.Error(), "hunter2", url)
	}
}

// Only the parser sees the addresses that go-redis would complete to its default one.
func TestAnAddressNeedsAHost(t *testing.T) {
	for _, url := range []string{":", ":1", "redis://", "redis://:1", "redis:///0", "redis://?db=1", "rediss://:1", "redis://:hunter2@",
		"redis://user:hunter2@:1/0", "redis+cluster://", "redis+cluster://:1?addr=127.0.0.1:1", "redis+sentinel://:1?master_name=m"} {
		_, err := parseURL(url)
		assert.ErrorIs(t, err, errNoHost, url)
	}
	for _, url := range []string{"redis://[]:1", "unix://", "redis+cluster://127.0.0.1:1?addr=:1", "redis+sentinel://127.0.0.1:1?master_name=m&addr=:1"} {
		_, err := parseURL(url)
		assert.Error(t, err, url)
	}
	address, err := parseURL("unix:///run/a.sock?db=2")
	require.NoError(t, err)
	assert.Equal(t, "/run/a.sock", address.plain.Addr)

	s := newSite(t)
	_, port, _ := strings.Cut(s.addr, ":")
	o := s.do("run", "--redis", "redis://:"+port, "job", "--", self, "play", "echo", "0")
	o.requireOneLine(t, exitUsage, "has no host")
	assert.Empty(t, o.stdout)
}

func TestAPasswordIsReadAsTypedOrGetsAdvice(t *testing.T) {
	read := func(form, password string) (string, error) {
		a, err := parseURL(fmt.Sprintf(form, password))
		switch {
		case err != nil:
			return "", err
		case a.sentinel != nil:
			return a.sentinel.Password, nil
		case a.cluster != nil:
			return a.cluster.Password, nil
		}
		return a.plain.Password, nil
	}
	for _, form := range []string{"redis://:%s@127.0.0.1:1", "redis+cluster://:%s@127.0.0.1:1", "redis+sentinel://127.0.0.1:1?master_name=m&password=%s"} {
		for c := ' '; c <= '~'; c++ {
			password := "hunter" + string(c) + "two"
			if got, err := read(form, password); err != nil {
				assert.ErrorContains(t, err, encodingAdvice, form, password)
				assert.NotRegexp(t, "hunter|two", err.Error())
			} else {
				assert.Equal(t, password, got, form)
			}
			got, err := read(form, fmt.Sprintf("hunter%%%02Xtwo", c))
			require.NoError(t, err, "the advice works")
			assert.Equal(t, password, got, form)
		}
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
		address, err := parseURL(url)
		require.NoError(t, err)
		rdb := address.open()
		if cluster, ok := rdb.(*redis.ClusterClient); ok {
			assert.NotNil(t, cluster.Options().TLSConfig, url)
		} else {
			assert.NotNil(t, rdb.(*redis.Client).Options().TLSConfig, url)
		}
		require.NoError(t, rdb.Close())
	}
}

var everyVerb = [][]string{{"doctor"}, {"status"}, {"status", "a"}, {"unlock", "--force", "a"}, {"run", "--wait", "1h", "a", "--", "go", "version"}}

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
		assert.Contains(t, wrong.stderr, encodingAdvice)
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

	require.NoError(t, cluster.Primaries[0].Client().Do(t.Context(), "ACL", "SETUSER", "u", "on", ">p", "~*", "&*", "+@all", "-cluster").Err())
	for _, url := range append(addrs, "u:p@"+addrs[0]) {
		for _, flag := range []string{"--json", "--starts-with=none"} {
			o := command(t, binary, "--redis", url, "status", flag).run()
			o.requireOneLine(t, exitUsage, "redis+cluster://")
			assert.Empty(t, o.stdout, "one node's locks are not the list")
		}
	}
}

func TestSentinel(t *testing.T) {
	t.Parallel()
	sentinel := testredis.NewSentinel(t)
	addrs := sentinel.Addrs()
	useAll(t, sentinel.Client(), "redis+sentinel://"+addrs[0]+"?master_name="+testredis.MasterName+"&addr="+addrs[1])

	for _, args := range everyVerb {
		command(t, binary, append([]string{"--redis", "redis+sentinel://" + addrs[0] + "?master_name=mian"}, args...)...).run().
			requireOneLine(t, exitUsage, `know no master_name "mian"; they watch ["main"]`)
	}

	require.NoError(t, sentinel.Primary.Client().Do(t.Context(), "ACL", "SETUSER", "u", "on", ">a+b;c=", "~*", "&*", "+@all").Err())
	as := func(password string) outcome {
		return command(t, binary, "status", "--redis", "redis+sentinel://"+addrs[0]+"?master_name=main&username=u&password="+password).run()
	}
	for _, password := range []string{"a+b;c=", "a%2Bb%3Bc%3D"} {
		o := as(password)
		assert.Zero(t, o.status, o.stderr)
	}
	as("a%20b;c=").requireOneLine(t, exitDenied, "&password=PASSWORD")
}

func TestPlainKey(t *testing.T) {
	s := newSite(t)
	require.NoError(t, s.rdb.Set(t.Context(), "old:job", "theirs", time.Minute).Err())
	run := []string{"run", "job", "--plain-key", "old:job", "--", self, "play", "echo", "0"}
	s.do(run...).requireOneLine(t, exitBusy, "busy")
	require.Equal(t, "theirs", s.rdb.GetDel(t.Context(), "old:job").Val())
	assert.Zero(t, s.do(run...).status)
	assert.Zero(t, s.rdb.Exists(t.Context(), "old:job").Val())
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
