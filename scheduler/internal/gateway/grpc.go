package gateway

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/http"

	"google.golang.org/grpc"
	_ "google.golang.org/grpc/encoding/gzip" // For a client that compresses every call, not just inference.
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/nomad-caravan/caravan/scheduler/internal/api"
	"github.com/nomad-caravan/caravan/scheduler/internal/kserve"
	"github.com/nomad-caravan/caravan/scheduler/internal/kserve/pb"
)

// A gRPC message starts with a byte that says whether it is compressed, and its length.
const prefixBytes = 5

type grpcService struct {
	pb.UnimplementedGRPCInferenceServiceServer
	*gateway
}

func newGRPC(g *gateway) *grpc.Server {
	server := grpc.NewServer(grpc.MaxRecvMsgSize(smallBodyBytes), grpc.UnaryInterceptor(g.calls.timeGRPC))
	pb.RegisterGRPCInferenceServiceServer(server, grpcService{gateway: g})
	return server
}

// call is an inference request that the gateway has read, or failed to.
type call struct {
	exchange
	header        http.Header // for the reply
	name, version string
	in            kserve.Request
	err           error
}

type callKey struct{}

// serveGRPC reads an inference request itself, and gives the gRPC server an
// empty one in its place. That server would take any amount of memory, for any
// time, and the limits on bodies must hold for both protocols.
func (g *gateway) serveGRPC(w http.ResponseWriter, r *http.Request) {
	encoding := r.Header.Get("Grpc-Encoding")
	w.Header().Set("Grpc-Accept-Encoding", "gzip,deflate")
	if r.URL.Path == pb.GRPCInferenceService_ModelInfer_FullMethodName {
		c := &call{header: http.Header{}}
		badHeader := g.begin(&c.exchange, r, c.header)
		c.err = cmp.Or(g.readCall(c, w, r, encoding), badHeader)
		r = r.Clone(context.WithValue(r.Context(), callKey{}, c))
		r.Body = io.NopCloser(bytes.NewReader(make([]byte, prefixBytes)))
		r.Header.Del("Grpc-Encoding")
	} else {
		r.Body = http.MaxBytesReader(w, r.Body, smallBodyBytes)
	}
	g.grpc.ServeHTTP(pacedWriter{ResponseWriter: w, stall: g.StallTimeout}, r)
}

func (g *gateway) readCall(c *call, w http.ResponseWriter, r *http.Request, encoding string) error {
	body, _, err := g.readBody(w, r, "")
	if err != nil {
		return err
	}
	defer g.refund(body)
	if len(body) < prefixBytes || int(binary.BigEndian.Uint32(body[1:])) != len(body)-prefixBytes {
		return malformed(errors.New("want exactly one gRPC message"))
	}
	message := body[prefixBytes:]
	if compressed := body[0] != 0; compressed {
		if message, _, err = g.inflate(bytes.NewReader(message), encoding, len(message)); err != nil {
			return err
		}
		defer g.refund(message)
	}

	var p pb.Request
	if err = kserve.CheckWire(message, g.MaxRequestBytes); err == nil {
		err = proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(message, &p)
	}
	if err == nil {
		c.name, c.version = p.Model, p.Version
		c.in, err = kserve.FromProto(&p, g.MaxRequestBytes)
	}
	return malformed(err)
}

func (s grpcService) ModelInfer(ctx context.Context, _ *pb.Request) (*pb.Response, error) {
	c := ctx.Value(callKey{}).(*call)
	out, err := s.answerCall(ctx, c)
	c.end(c.header, err)
	setRetryAfter(c.header, err)
	md := metadata.MD{}
	for name, values := range c.header {
		md.Set(name, values...)
	}
	_ = grpc.SetHeader(ctx, md) // Only a client that left can make it fail.
	if err != nil {
		return nil, grpcError(err)
	}
	return out.Proto(), nil
}

func (g *gateway) answerCall(ctx context.Context, c *call) (out kserve.Response, err error) {
	if c.err != nil && c.name == "" {
		return out, c.err
	}
	c.model, err = g.model(ctx, c.name, c.version)
	if err = cmp.Or(err, c.err); err != nil {
		return out, err
	}
	return g.run(ctx, &c.exchange, c.in, 0)
}

func grpcError(err error) error { return status.Error(statuses[api.OutcomeOf(err)].grpc, err.Error()) }

func (grpcService) ServerLive(context.Context, *pb.Empty) (*pb.Verdict, error) {
	return &pb.Verdict{Yes: true}, nil
}

func (s grpcService) ServerReady(context.Context, *pb.Empty) (*pb.Verdict, error) {
	return &pb.Verdict{Yes: s.Dispatcher.Ready() == nil}, nil
}

func (s grpcService) ModelReady(ctx context.Context, name *pb.ModelName) (*pb.Verdict, error) {
	m, err := s.model(ctx, name.Name, name.Version)
	if api.OutcomeOf(err) == api.Forbidden {
		return nil, grpcError(err)
	}
	return &pb.Verdict{Yes: err == nil && m.Ready()}, nil
}

func (grpcService) ServerMetadata(context.Context, *pb.Empty) (*pb.Server, error) {
	return &pb.Server{Name: serverMetadata.Name, Version: serverMetadata.Version, Extensions: serverMetadata.Extensions}, nil
}

func (s grpcService) ModelMetadata(ctx context.Context, name *pb.ModelName) (*pb.Model, error) {
	m, err := s.metadata(ctx, name.Name, name.Version)
	if err != nil {
		return nil, grpcError(err)
	}
	return m.Proto(), nil
}
