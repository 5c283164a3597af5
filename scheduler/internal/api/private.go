package api

import "errors"

// Private is an error that may quote a prompt or a tensor. Only the client that
// sent those is told it.
type Private struct {
	// Summary stands for it wherever it is kept.
	Summary string
	Err     error
}

func (p *Private) Error() string { return p.Err.Error() }

func (p *Private) Unwrap() error { return p.Err }

// Public returns what may be kept of a request's error.
func Public(err error) string {
	if p, ok := errors.AsType[*Private](err); ok {
		return p.Summary + "; only the client was told more"
	}
	return err.Error()
}
