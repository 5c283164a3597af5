package server

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"os"
	"regexp"
	"slices"

	"github.com/nomad-caravan/caravan/internal/replica"
)

// keyVariables are where servers look for a key. It is never put in the command, which every process can read.
var keyVariables = []string{"CARAVAN_SERVER_KEY", "LLAMA_API_KEY", "VLLM_API_KEY"}

var keyFlag = regexp.MustCompile(`--api[-_]key\b`)

// newKey returns a random key, and adds its variables. A job that has a key of its own gets
// none: its clients send that key, and the worker must not let in those who lack it.
func newKey(command []string, variables map[string]string) string {
	if slices.ContainsFunc(command, keyFlag.MatchString) || slices.ContainsFunc(keyVariables, isSet) {
		return ""
	}
	key := rand.Text()
	for _, name := range keyVariables {
		variables[name] = key
	}
	return key
}

func isSet(variable string) bool {
	_, ok := os.LookupEnv(variable)
	return ok
}

func (s *Server) authorize(r *http.Request) {
	if s.key != "" {
		r.Header.Set("Authorization", "Bearer "+s.key)
	}
}

var errUnauthorized = errors.New("401 Unauthorized")

// dropRefusedKey finds a key of the job's that [newKey] cannot see, as in a script or a config file.
func (s *Server) dropRefusedKey(ctx context.Context) {
	if _, err := s.get(ctx, replica.ModelsPath); s.key != "" && errors.Is(err, errUnauthorized) {
		s.log.Info("the server has a key of its own, which its clients must send")
		s.key = ""
	}
}
