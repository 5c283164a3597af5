# go-nvml binds functions that NVIDIA has deprecated, and the compiler says so at length.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

TOOLS := $(addprefix .tools/,bin/nomad bin/consul bin/nomad-1.9.7 bin/ptxas lib/libonnxruntime.so bin/python)
INTEROP_PYTHON := .tools/bin/python-interop

.PHONY: help build tools test lint generate gpu-check

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build bin/caravan
	go build -o bin/caravan ./cmd/caravan

tools: $(TOOLS) ## Install the programs and libraries that tests use, under .tools

test: tools ## Run the unit tests, then the end-to-end tests on real Nomad and Consul
	go test -race $$(go list ./... | grep -v '/e2e$$')
	go test -count=1 -timeout=20m ./e2e

lint: ## Check format, vet, lint and go.mod
	go vet ./...
	go tool -modfile=tools/lint/go.mod golangci-lint run
	go mod tidy -diff

generate: ## Regenerate the code that comes from .proto files
	go generate ./...

gpu-check: ## Build dist/gpu-check, a folder that checks a machine's GPU, and run it
	go run ./driver/internal/gpucheck/pack dist/gpu-check
	dist/gpu-check/gpu-check

$(TOOLS) $(INTEROP_PYTHON):
	@go run ./internal/tools $@

$(INTEROP_PYTHON): e2e/interop/requirements.txt
