package scheduler

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/nomad-caravan/caravan/internal/replica"
	"github.com/nomad-caravan/caravan/scheduler/internal/access"
	"github.com/nomad-caravan/caravan/scheduler/internal/gateway"
	"github.com/nomad-caravan/caravan/scheduler/internal/reload"
)

// security is the part of the config that says who may call the scheduler, and how.
type security struct {
	KeysFile       string `json:"keys_file"`
	AllowAnonymous bool   `json:"allow_anonymous"`
	TLS            struct {
		CertFile string `json:"cert_file"`
		KeyFile  string `json:"key_file"`
	} `json:"tls"`
}

func (s security) validate() error {
	switch {
	case s.KeysFile != "" && s.AllowAnonymous:
		return errors.New("allow_anonymous: got both this and keys_file, want one: with keys, every caller needs one")
	case (s.TLS.CertFile == "") != (s.TLS.KeyFile == ""):
		return errors.New("tls: want both cert_file and key_file")
	}
	return nil
}

// secretPath is a file's path. It refuses what belongs in such a file, which the
// failure to open it would quote in the log.
type secretPath struct{ into *string }

func (p secretPath) UnmarshalText(text []byte) error {
	_, notKey := replica.ParseSigningKey(string(text))
	if notKey == nil || access.SecretPattern.Match(text) || bytes.Contains(text, []byte("-----BEGIN")) || bytes.ContainsRune(text, '\n') {
		return errors.New("got what belongs in the file, want its path")
	}
	*p.into = string(text)
	return nil
}

const howToAddAKey = `make one with

    caravan key new NAME --admin --file %s

which prints the key, for CARAVAN_TOKEN`

// listenAddr returns where to listen, unless that would leave the scheduler open by accident.
func (c config) listenAddr() (*net.TCPAddr, error) {
	addr, err := net.ResolveTCPAddr("tcp", string(c.Listen))
	if err != nil || addr.IP.IsLoopback() || c.KeysFile != "" || c.AllowAnonymous {
		return addr, err
	}
	return nil, fmt.Errorf("will not listen on %s with no keys, since anyone who reached it could call every model and steer every request; "+
		howToAddAKey+". Then put keys_file = \"keys.hcl\" in the file that --config names.\n"+
		"To serve without keys, put allow_anonymous = true there instead", c.Listen, "keys.hcl")
}

// credentials holds the keys and the certificate that are in force.
type credentials struct {
	security
	keys        atomic.Pointer[access.Keys]
	certificate atomic.Pointer[tls.Certificate]
}

// followCredentials loads them and the other files, and keeps them up to date until stop.
func followCredentials(c config, files []reload.File, metrics prometheus.Registerer, log hclog.Logger) (cr *credentials, stop func(), err error) {
	cr = &credentials{security: c.security}
	if c.KeysFile != "" {
		files = append(files, cr.keysFile(c.Namespace))
	}
	if c.TLS.CertFile != "" {
		files = append(files, cr.certificateFiles(metrics))
	}
	follower, err := reload.New(files, metrics, log)
	if err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	hangups := make(chan os.Signal, 1)
	var following sync.WaitGroup
	if len(files) > 0 { // Or else SIGHUP ends the process, as when its terminal closes.
		signal.Notify(hangups, syscall.SIGHUP)
		following.Go(func() { follower.Run(ctx, hangups) })
	}
	return cr, func() {
		cancel()
		following.Wait()
		signal.Stop(hangups)
	}, nil
}

func (cr *credentials) keysFile(namespace string) reload.File {
	return reload.File{Name: "keys", Paths: []string{cr.KeysFile}, Load: func(texts [][]byte) error {
		all, err := parseKeys(texts[0], cr.KeysFile, namespace)
		if err != nil {
			return err
		}
		if len(all) == 0 && cr.keys.Load() == nil { // Later on, that is how the last key is revoked.
			return fmt.Errorf("%s has no key; "+howToAddAKey, cr.KeysFile, cr.KeysFile)
		}
		cr.keys.Store(&all)
		return nil
	}}
}

func (cr *credentials) certificateFiles(metrics prometheus.Registerer) reload.File {
	expiry := promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
		Name: "caravan_certificate_expiry_timestamp_seconds", Help: "When the TLS certificate in force expires.",
	})
	return reload.File{Name: "certificate", Paths: []string{cr.TLS.CertFile, cr.TLS.KeyFile}, Load: func(texts [][]byte) error {
		certificate, err := tls.X509KeyPair(withoutBOM(texts[0]), withoutBOM(texts[1]))
		if err != nil {
			return fmt.Errorf("load %s with %s: %w", cr.TLS.CertFile, cr.TLS.KeyFile, err)
		}
		cr.certificate.Store(&certificate)
		expiry.Set(float64(certificate.Leaf.NotAfter.Unix()))
		return nil
	}}
}

func withoutBOM(text []byte) []byte { return bytes.TrimPrefix(text, []byte("\uFEFF")) }

func (cr *credentials) guard() gateway.Guard {
	if cr.KeysFile != "" {
		return gateway.Guard{Keys: &cr.keys}
	}
	// A page that has rebound its name gets no further than the certificate.
	return gateway.Guard{AnyHost: cr.AllowAnonymous || cr.TLS.CertFile != ""}
}

// secure adds TLS, if there is a certificate.
func (cr *credentials) secure(listener net.Listener) net.Listener {
	if cr.TLS.CertFile == "" {
		return listener
	}
	return tls.NewListener(listener, &tls.Config{
		NextProtos:     []string{"h2", "http/1.1"},
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return cr.certificate.Load(), nil },
	})
}

// warn says what is left open to a network.
func (s security) warn(addr net.Addr, log hclog.Logger) {
	switch tcp, ok := addr.(*net.TCPAddr); {
	case !ok || tcp.IP.IsLoopback():
	case s.KeysFile == "":
		log.Warn("anyone who can reach this address can call every model, and steer every request")
	case s.TLS.CertFile == "":
		log.Warn("keys and requests cross the network unencrypted; add a tls block")
	}
}
