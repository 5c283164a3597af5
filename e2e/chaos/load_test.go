package chaos

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// deadline is far above the longest that a fault should hold a request up, so
	// that a slow machine fails none. See [run.outlast] for why it hides nothing.
	deadline = time.Minute
	// Each model has this many clients at each scheduler. They pause between requests.
	clients      = 3
	longestPause = 400 * time.Millisecond
	streamTokens = 12
)

// request is a question that no other request asks, and its one right answer.
type request struct {
	id, model, priority string
	path                string
	body                any
	want                string
	// giveUp is how its client will give it up, as the outcome that this leads to, or empty.
	giveUp string
}

var lastRequest atomic.Int32

func (r *run) newRequest(model string, random *rand.Rand) request {
	n := lastRequest.Add(1)
	req := request{id: fmt.Sprint("r", n), model: model, priority: []string{"low", "normal", "high", "critical"}[random.IntN(4)]}
	if dice := random.IntN(20); dice < 2 {
		req.giveUp = []string{cancelled, hungUp}[dice]
	}
	if model == joined || model == stream || model == served {
		prompt := "this is " + req.id
		req.path, req.want = "/v1/completions", prompt
		req.body = map[string]any{"model": model, "prompt": prompt, "stream": model != served, "temperature": 0, "max_tokens": streamTokens}
		switch model {
		case stream:
			req.want = babble(prompt)
		case served:
			req.want = completionOf(prompt)
		}
		return req
	}
	var x, y []int32
	rows, addend := 1+random.Int32N(10), int32(r.model(model).Addend) // Some are split, as max_rows is 8.
	for row := range rows {
		x, y = append(x, 10*n, row), append(y, 10*n+addend, row+addend)
	}
	req.path, req.want = "/v2/models/"+model+"/infer", fmt.Sprint(y)
	req.body = map[string]any{"inputs": []any{map[string]any{"name": "x", "datatype": "INT32", "shape": []int32{rows, 2}, "data": x}}}
	return req
}

// babble is what testdata/babble.cu says.
func babble(prompt string) string {
	const letterA = 324
	var hash uint32
	add := func(token uint32) { hash = (hash ^ token) * 16777619 }
	for _, token := range vocabulary.Encode(prompt) {
		add(uint32(token))
	}
	var text []byte
	for range streamTokens {
		letter := hash >> 8 % 26
		text = append(text, 'a'+byte(letter))
		add(letterA + letter)
	}
	return string(text)
}

// startLoad runs the clients, and looks out for second copies of tasks, until stop.
func (r *run) startLoad() (stop func() error) {
	ctx, cancel := context.WithCancel(r.ctx)
	var running sync.WaitGroup
	every := func(pause func() time.Duration, do func() error) {
		running.Go(func() {
			for ctx.Err() == nil {
				time.Sleep(pause())
				if err := do(); err != nil {
					r.fail(err)
				}
			}
		})
	}
	var client uint64
	for _, s := range r.schedulers {
		for _, model := range slices.Repeat(append(slices.Clone(modelNames), joined), clients) {
			client++
			random := rand.New(rand.NewPCG(*seed, client))
			pause := func() time.Duration { return time.Duration(random.Int64N(int64(longestPause))) }
			every(pause, func() error { return r.ask(s, r.newRequest(model, random)) })
		}
	}
	every(func() time.Duration { return 500 * time.Millisecond }, func() error { return secondCopy(processes()) })
	return func() error {
		cancel()
		running.Wait()
		return context.Cause(r.ctx)
	}
}

// ask sends a request, if the scheduler is in use, and judges what comes of it.
func (r *run) ask(s *scheduler, req request) (err error) {
	var l *life
	s.with(func() {
		if s.open {
			l, s.underWay[req.id] = s.life, req.model
		}
	})
	if l == nil {
		return nil
	}
	ctx, hangUp := context.WithCancel(r.ctx)
	var givingUp sync.WaitGroup
	if req.giveUp != "" {
		givingUp.Go(func() { s.giveUp(ctx, req, hangUp) })
	}
	began := time.Now()
	got := send(ctx, l.client, s.url, req)
	hangUp()
	givingUp.Wait()

	r.totals.add(got.outcome, time.Since(began))
	s.with(func() {
		delete(s.underWay, req.id)
		l.seen[series{req.model, got.outcome}]++
		err = judge(req, got, l.killed)
	})
	if err != nil {
		return fmt.Errorf("request %s for %s at %s, sent %v ago: %w", req.id, req.model, s.name, time.Since(began).Round(time.Millisecond), err)
	}
	return nil
}

// giveUp waits until the scheduler has the request, so that it must count it.
func (s *scheduler) giveUp(ctx context.Context, req request, hangUp func()) {
	for ctx.Err() == nil {
		time.Sleep(15 * time.Millisecond)
		switch {
		case !s.knows(ctx, req.id):
			continue
		case req.giveUp == hungUp:
			hangUp()
		default:
			_, _ = s.call(ctx, http.MethodPost, "/api/v1/requests/"+req.id+"/cancel") // It may be too late.
		}
		return
	}
}

func send(ctx context.Context, client *http.Client, url string, req request) reply {
	got, err := post(ctx, client, url, req)
	switch {
	case err == nil:
	case ctx.Err() != nil:
		got.outcome = hungUp
	default:
		got.outcome, got.detail = unanswered, err.Error()
	}
	return got
}

func post(ctx context.Context, client *http.Client, url string, req request) (got reply, err error) {
	body, err := json.Marshal(req.body)
	if err != nil {
		return got, err
	}
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, url+req.path, bytes.NewReader(body))
	if err != nil {
		return got, err
	}
	post.Header = http.Header{"X-Request-Id": {req.id}, "Caravan-Priority": {req.priority}, "Caravan-Timeout": {deadline.String()}}
	resp, err := client.Do(post)
	if err != nil {
		return got, err
	}
	defer resp.Body.Close()
	got.id = resp.Header.Get("X-Request-Id")
	if strings.HasPrefix(resp.Header.Get("Content-Type"), "text/event-stream") {
		return got, got.readStream(resp.Body)
	}
	if body, err = io.ReadAll(resp.Body); err != nil {
		return got, err
	}
	var answer struct{ Outputs []struct{ Data []int32 } }
	switch {
	case resp.StatusCode == 499:
		got.outcome = cancelled
	case resp.StatusCode != http.StatusOK:
		got.outcome, got.detail = resp.Status, string(body)
	case json.Unmarshal(body, &answer) != nil || len(answer.Outputs) != 1:
		got.outcome, got.text = completed, string(body)
	default:
		got.outcome, got.text = completed, fmt.Sprint(answer.Outputs[0].Data)
	}
	return got, nil
}

// readStream reads to the very end, so that anything after the last event is seen too.
func (got *reply) readStream(body io.Reader) error {
	lines := bufio.NewScanner(body)
	for lines.Scan() {
		var event struct {
			Choices []struct{ Text string }
			Error   struct{ Code string }
		}
		switch data := strings.TrimPrefix(lines.Text(), "data: "); {
		case data == "":
		case got.outcome != "":
			got.outcome, got.detail = "a second outcome", data
		case data == "[DONE]":
			got.outcome = completed
		case json.Unmarshal([]byte(data), &event) == nil && len(event.Choices) == 1:
			got.text += event.Choices[0].Text
		case event.Error.Code != "":
			got.outcome, got.detail = event.Error.Code, data
		default:
			return fmt.Errorf("got the event %q", data)
		}
	}
	if got.outcome == "" && lines.Err() == nil {
		return io.ErrUnexpectedEOF
	}
	return lines.Err()
}
