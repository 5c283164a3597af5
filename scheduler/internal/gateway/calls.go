package gateway

import (
	"context"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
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

func (c calls) timeHTTP(route string, handler http.Handler) http.HandlerFunc {
	return promhttp.InstrumentHandlerDuration(c.seconds.MustCurryWith(prometheus.Labels{"route": route}), handler)
}

func (c calls) timeGRPC(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	start := time.Now()
	reply, err := handler(ctx, req)
	c.seconds.WithLabelValues("grpc", info.FullMethod, status.Code(err).String()).Observe(time.Since(start).Seconds())
	return reply, err
}
