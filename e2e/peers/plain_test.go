package peers

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strconv"
	"sync"

	jsonv2 "github.com/go-json-experiment/json"
)

// plainCommand makes the test binary one of these servers.
const plainCommand = "serve"

func servePlain(role, addr string, args []string) error {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	switch role {
	case "json":
		return http.Serve(listener, echoJSON(
			func(r io.Reader, m any) error { return json.NewDecoder(r).Decode(m) },
			func(w io.Writer, m any) error { return json.NewEncoder(w).Encode(m) }))
	case "json-v2": // This is the library that Caravan uses.
		return http.Serve(listener, echoJSON(
			func(r io.Reader, m any) error { return jsonv2.UnmarshalRead(r, m) },
			func(w io.Writer, m any) error { return jsonv2.MarshalWrite(w, m) }))
	case "bytes":
		return http.Serve(listener, http.HandlerFunc(echoBytes))
	case "proxy", "tuned-proxy":
		proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: args[0]})
		if role == "tuned-proxy" {
			proxy.Transport, proxy.BufferPool = &http.Transport{MaxIdleConnsPerHost: 1024, DisableCompression: true}, &copyBuffers{}
		}
		return http.Serve(listener, proxy)
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go complete(conn)
	}
}

func echoJSON(decode func(io.Reader, any) error, encode func(io.Writer, any) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var m message
		if err := decode(r.Body, &m); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		m.Inputs[0].Name = "y"
		w.Header().Set("Content-Type", "application/json")
		_ = encode(w, message{Outputs: m.Inputs})
	}
}

var bodies = sync.Pool{New: func() any { return new(bytes.Buffer) }}

func echoBytes(w http.ResponseWriter, r *http.Request) {
	body := bodies.Get().(*bytes.Buffer)
	defer bodies.Put(body)
	body.Reset()
	_, _ = body.ReadFrom(r.Body)
	w.Header().Set("Content-Length", strconv.Itoa(body.Len()))
	_, _ = body.WriteTo(w)
}

type copyBuffers struct{ pool sync.Pool }

func (c *copyBuffers) Put(b []byte) { c.pool.Put(&b) }

func (c *copyBuffers) Get() []byte {
	if b, ok := c.pool.Get().(*[]byte); ok {
		return *b
	}
	return make([]byte, 32<<10)
}

// complete is an OpenAI server that costs little, so that the proxies are what is measured.
// Its text is the prompt. A stream gets that as its first event, and then stays open.
func complete(conn net.Conn) {
	defer conn.Close()
	for requests := bufio.NewReader(conn); ; {
		req, err := http.ReadRequest(requests)
		if err != nil {
			return
		}
		body, _ := io.ReadAll(req.Body)
		_, prompt, _ := bytes.Cut(body, []byte(`"prompt":"`))
		prompt, _, _ = bytes.Cut(prompt, []byte(`"`))
		reply := fmt.Appendf(nil, `{"object":"text_completion","choices":[{"index":0,"text":"%s"}],"usage":{"prompt_tokens":8,"completion_tokens":8}}`, prompt)
		if bytes.Contains(body, []byte(`"stream":true`)) {
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: %s\n\n", reply)
		} else {
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(reply), reply)
		}
	}
}
