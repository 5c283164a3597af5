package infer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/sync/errgroup"

	"github.com/nomad-caravan/caravan/internal/tensor"
	"github.com/nomad-caravan/caravan/scheduler/internal/api"
	"github.com/nomad-caravan/caravan/scheduler/internal/kserve"
)

const (
	// partBytes keeps requests of large rows well within a gateway's limit and its queue.
	partBytes = 4 << 20
	// patience is how long a request waits for room in a full queue, without --timeout.
	patience = 10 * time.Minute
	// grace lets the scheduler report a passed deadline, with its reason, before we hang up.
	grace = 2 * time.Second
)

type sender struct {
	*options
	client   *api.Client
	path     string
	request  kserve.Request
	progress io.Writer // nil for no bar
}

// sendAll stops at the first part that fails.
func (s *sender) sendAll(ctx context.Context, divisible bool) (kserve.Response, error) {
	if !divisible || s.rows == 0 {
		return s.send(ctx, s.request.Inputs)
	}
	parts := divide(s.request.Inputs, s.rows)
	if len(parts) == 1 {
		return s.send(ctx, parts[0])
	}
	bar := s.newBar(s.request.Inputs[0].Rows())
	responses := make([]kserve.Response, len(parts))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(s.parallel)
	for i, first := 0, 1; i < len(parts) && groupCtx.Err() == nil; i++ {
		from, rows := first, parts[i][0].Rows()
		first += rows
		group.Go(func() (err error) {
			if responses[i], err = s.send(groupCtx, parts[i]); err != nil {
				return fmt.Errorf("rows %d to %d: %w", from, from+rows-1, err)
			}
			_ = bar.Add(rows) // a bar that cannot be drawn is no reason to stop
			return nil
		})
	}
	if err := group.Wait(); err != nil || ctx.Err() != nil {
		_ = bar.Exit()
		return kserve.Response{}, cmp.Or(context.Cause(ctx), err)
	}
	return join(responses)
}

func (s *sender) newBar(rows int) *progressbar.ProgressBar {
	if s.progress == nil {
		return progressbar.DefaultSilent(int64(rows))
	}
	return progressbar.NewOptions(rows,
		progressbar.OptionSetWriter(s.progress),
		progressbar.OptionShowCount(),
		progressbar.OptionShowIts(),
		progressbar.OptionSetItsString("rows"),
		progressbar.OptionSetWidth(20),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionOnCompletion(func() { fmt.Fprintln(s.progress) }))
}

func divide(inputs []tensor.Tensor, maxRows int) (parts [][]tensor.Tensor) {
	rowBytes := max(1, tensor.TotalBytes(inputs)/inputs[0].Rows())
	rows := max(1, min(maxRows, partBytes/rowBytes))
	for inputs[0].Rows() > rows {
		head, tail := make([]tensor.Tensor, len(inputs)), make([]tensor.Tensor, len(inputs))
		for i, t := range inputs {
			head[i], tail[i] = t.Cut(rows)
		}
		parts, inputs = append(parts, head), tail
	}
	return append(parts, inputs)
}

func join(responses []kserve.Response) (whole kserve.Response, err error) {
	whole = responses[0]
	for i, first := range whole.Outputs {
		var parts []tensor.Tensor
		for _, r := range responses {
			j := tensor.Index(r.Outputs, first.Name)
			if j < 0 {
				return whole, fmt.Errorf("a reply lacks output %q", first.Name)
			}
			parts = append(parts, r.Outputs[j])
		}
		if whole.Outputs[i], err = tensor.Join(parts); err != nil {
			return whole, fmt.Errorf("output %q: %w; --rows 0 sends all rows in one request", first.Name, err)
		}
	}
	return whole, nil
}

// send makes one request, again after each wait that a full queue asks for.
func (s *sender) send(ctx context.Context, inputs []tensor.Tensor) (kserve.Response, error) {
	request := s.request
	request.Inputs = inputs
	body, err := kserve.EncodeRequest(request, true)
	if err != nil {
		return kserve.Response{}, err
	}
	header, data := http.Header{}, body.Bytes()
	body.SetHeader(header)
	if s.priority != "" {
		header.Set(api.HeaderPriority, s.priority)
	}
	for deadline := time.Now().Add(cmp.Or(s.timeout, patience)); ; {
		response, err := s.post(ctx, header, data, deadline)
		refusal, _ := errors.AsType[*api.Refusal](err)
		if refusal == nil || refusal.Status != http.StatusTooManyRequests {
			return response, err
		}
		// Spread out, or the parts that were refused together return together.
		wait := max(refusal.RetryAfter, time.Second) + rand.N(time.Second/4)
		if time.Until(deadline) < wait {
			return response, err
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return response, context.Cause(ctx)
		}
	}
}

func (s *sender) post(ctx context.Context, header http.Header, body []byte, deadline time.Time) (kserve.Response, error) {
	if s.timeout > 0 {
		header.Set(api.HeaderTimeout, max(time.Until(deadline).Round(time.Millisecond), time.Millisecond).String())
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadlineCause(ctx, deadline.Add(grace), fmt.Errorf("the scheduler did not answer within %v", s.timeout))
		defer cancel()
	}
	replyHeader, reply, err := s.client.Do(ctx, http.MethodPost, s.path, header, body)
	if err != nil {
		return kserve.Response{}, cmp.Or(context.Cause(ctx), err)
	}
	text, binary, err := kserve.SplitBody(replyHeader, reply)
	if err != nil {
		return kserve.Response{}, err
	}
	return kserve.DecodeResponse(text, binary)
}
