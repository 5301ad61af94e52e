package conformance

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/leasehold/leasehold"
	"github.com/leasehold/leasehold/conformance/internal/rig"
	"github.com/leasehold/leasehold/internal/testredis"
)

// selfSigned writes a certificate for loopback and its key to one file, and
// returns a configuration that trusts and presents it.
func selfSigned(t *testing.T) (file string, config *tls.Config) {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "loopback"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	file = filepath.Join(t.TempDir(), "loopback.pem")
	require.NoError(t, os.WriteFile(file, text, 0o600))

	pair, err := tls.X509KeyPair(text, text)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(pair.Leaf)
	return file, &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{pair}}
}

// serveTLS opens a second port on s, which asks for a client certificate.
func serveTLS(t *testing.T, s *testredis.Server, file string) (addr string) {
	admin := rig.Admin(s)
	if len(admin.ConfigGet(t.Context(), "tls-port").Val()) == 0 {
		t.Skip("this server was built without TLS")
	}
	for _, setting := range []string{"tls-cert-file", "tls-key-file", "tls-ca-cert-file"} {
		rig.Do(t, s, "config", "set", setting, file)
	}
	rig.Await(t, "a free port", func() error {
		free, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		addr = free.Addr().String()
		require.NoError(t, free.Close())
		_, port, _ := net.SplitHostPort(addr)
		return admin.ConfigSet(t.Context(), "tls-port", port).Err()
	})
	return addr
}

func TestTLS(t *testing.T) {
	t.Parallel()
	const lease = 6 * time.Second
	s := testredis.NewPair(t).Primary
	file, config := selfSigned(t)
	addr := serveTLS(t, s, file)
	open := func(config *tls.Config) *leasehold.Client {
		return rig.Own(t, []redis.UniversalClient{redis.NewClient(&redis.Options{Addr: addr, TLSConfig: config})}, leasehold.WithLease(lease))
	}

	contests := contendInQueue(t, "", open(config), open(config))
	awaitInbox(t, s, "")
	awaitRenewal(t, lease, contests)
	handOff(t, contests)

	w := wait(t, mutex, open(&tls.Config{RootCAs: x509.NewCertPool()}), "a")
	receive(t, "the call to fail", w.done)
	assert.ErrorIs(t, w.err, leasehold.ErrUnavailable)
	assert.ErrorAs(t, w.err, new(*tls.CertificateVerificationError))
}
