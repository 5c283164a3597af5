package main

import (
	"errors"
	"os/exec"
)

// outcome is how a check or a whole run ended, and is the exit status of its process.
type outcome int

// Go takes 2, for a crash or a bad flag.
const (
	passed    outcome = 0
	failed    outcome = 1
	didNotRun outcome = 3
	hung      outcome = 4
)

var outcomeNames = map[outcome]string{passed: "ok", failed: "failed", didNotRun: "not run", hung: "hung"}

func (o outcome) String() string { return outcomeNames[o] }

//nolint:unparam // The signature is encoding.TextMarshaler's.
func (o outcome) MarshalText() ([]byte, error) { return []byte(o.String()), nil }

// outcomeError is a reason, with the outcome that it leads to. Any other error is a failure.
type outcomeError struct {
	outcome outcome
	reason  string
}

func (e outcomeError) Error() string { return e.reason }

// notRun says why a check, or a part of its claim, cannot be made on this machine.
func notRun(reason string) error { return outcomeError{didNotRun, reason} }

// outcomeOf also passes on the outcome of a child that err came from.
func outcomeOf(err error) outcome {
	if err == nil {
		return passed
	}
	if e, ok := errors.AsType[outcomeError](err); ok {
		return e.outcome
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && outcomeNames[outcome(exit.ExitCode())] != "" {
		return outcome(exit.ExitCode())
	}
	return failed
}
