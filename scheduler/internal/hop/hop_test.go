package hop

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func serve(t *testing.T, handler http.HandlerFunc) (*Client, *httptest.Server) {
	server := httptest.NewServer(handler)
	c := &Client{Addr: server.Listener.Addr().String()}
	t.Cleanup(server.Close)
	t.Cleanup(c.Close)
	return c, server
}

var post = Request{Method: http.MethodPost, Target: "/a?b=c", Body: []byte("hello")}

func call(ctx context.Context, c *Client, req Request) (string, error) {
	resp, err := c.Do(ctx, req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return string(text), err
}

func TestARequestArrivesWithoutTheLastHopsHeaders(t *testing.T) {
	c, _ := serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		text, _ := io.ReadAll(r.Body)
		fmt.Fprint(w, r.Method, r.URL, r.Header, string(text))
	})
	req := post
	req.Header = http.Header{"X-Id": {"1\r\nX-More: 2"}, "Content-Length": {"99"}, "Connection": {"close"}, "Expect": {"100-continue"}}
	const want = "POST/a?b=c map[Content-Length:[5] X-Id:[1  X-More: 2]]hello"
	if got, err := call(t.Context(), c, req); got != want || err != nil {
		t.Errorf("got %q and %v, want %q", got, err, want)
	}
}

func TestAConnectionIsKeptUntilTheServerClosesIt(t *testing.T) {
	c, server := serve(t, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.RemoteAddr) })
	var from [3]string
	for i := range from {
		if i == 2 {
			server.CloseClientConnections()
		}
		var err error
		if from[i], err = call(t.Context(), c, post); err != nil {
			t.Fatal(err)
		}
	}
	if from[0] != from[1] || from[1] == from[2] {
		t.Errorf("got calls from %v, want the first two alone on one connection", from)
	}
}

func TestARequestThatFailsOnANewConnectionIsNotSentAgain(t *testing.T) {
	var calls atomic.Int32
	c, _ := serve(t, func(http.ResponseWriter, *http.Request) {
		calls.Add(1)
		panic(http.ErrAbortHandler)
	})
	if _, err := call(t.Context(), c, post); err == nil || calls.Load() != 1 {
		t.Errorf("got %v after %d calls, want an error after 1", err, calls.Load())
	}
}

func TestARequestThatAServerHasWorkedOnIsNotSentAgain(t *testing.T) {
	var calls atomic.Int32
	c, _ := serve(t, func(http.ResponseWriter, *http.Request) {
		if calls.Add(1) == 2 {
			time.Sleep(staleWithin)
			panic(http.ErrAbortHandler)
		}
	})
	for i := range 2 {
		if _, err := call(t.Context(), c, post); (err != nil) != (i == 1) {
			t.Errorf("call %d: got %v, want only the second to fail", i, err)
		}
	}
}

func TestAnAnswerBeforeTheBodyIsReadArrives(t *testing.T) {
	c, _ := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "too large", http.StatusRequestEntityTooLarge)
	})
	req := post
	req.Body = make([]byte, 32<<20)
	if got, err := call(t.Context(), c, req); !strings.Contains(got, "too large") {
		t.Errorf("got %q and %v", got, err)
	}
}

func TestTheServerSeesACallerLeave(t *testing.T) {
	left := make(chan struct{})
	ctx, cancel := context.WithCancel(t.Context())
	c, _ := serve(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if r.Method == http.MethodGet {
			w.(http.Flusher).Flush()
		} else {
			cancel()
		}
		<-r.Context().Done()
		left <- struct{}{}
	})
	if _, err := call(ctx, c, post); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	<-left

	resp, err := c.Do(t.Context(), Request{Method: http.MethodGet, Target: "/"})
	if err != nil {
		t.Fatal(err)
	}
	resp.Body.Close()
	<-left
}

func TestACutBodyIsAnError(t *testing.T) {
	c, _ := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "half")
		w.(http.Flusher).Flush()
		panic(http.ErrAbortHandler)
	})
	if got, err := call(t.Context(), c, post); got != "half" || err == nil {
		t.Errorf("got %q and %v, want half and an error", got, err)
	}
}
