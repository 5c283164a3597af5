package gateway

import (
	"context"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// calls times the API's calls by their route's pattern, which no client can add to.
type calls struct{ seconds *prometheus.HistogramVec }

func newCalls(registry prometheus.Registerer) calls {
	return calls{promauto.With(registry).NewHistogramVec(prometheus.HistogramOpts{
		Name: "caravan_api_call_seconds", Help: "Time that a call to the API took.", Buckets: prometheus.ExponentialBuckets(0.0001, 4, 10),
	}, []string{"method", "route", "code"})}
}

func (c calls) timeHTTP(method, route string, handler http.HandlerFunc) http.HandlerFunc {
	series := func(status int) prometheus.Observer {
		return c.seconds.WithLabelValues(strings.ToLower(method), route, strconv.Itoa(status))
	}
	// promhttp would look the labels up for every call.
	succeeded := sync.OnceValue(func() prometheus.Observer { return series(http.StatusOK) })
	return func(w http.ResponseWriter, r *http.Request) {
		start, reply := time.Now(), &statusWriter{w, http.StatusOK}
		if handler(reply, r); reply.status == http.StatusOK {
			succeeded().Observe(time.Since(start).Seconds())
		} else {
			series(reply.status).Observe(time.Since(start).Seconds())
		}
	}
}

type statusWriter struct {
	http.ResponseWriter
	status int
}

func (w *statusWriter) WriteHeader(status int) {
	w.status = status
	w.ResponseWriter.WriteHeader(status)
}

// Unwrap is for [http.ResponseController].
func (w *statusWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (c calls) timeGRPC(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	start := time.Now()
	reply, err := handler(ctx, req)
	c.seconds.WithLabelValues("grpc", info.FullMethod, status.Code(err).String()).Observe(time.Since(start).Seconds())
	return reply, err
}
