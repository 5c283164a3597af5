package server

import (
	"os"
	"path/filepath"
	"time"
)

// cacheVariables name the folders in which a server's libraries keep what they compile.
// Downloads are not among them: one model would evict every build on the node.
var cacheVariables = map[string]string{
	"CUDA_CACHE_PATH":           "cuda",
	"FLASHINFER_WORKSPACE_BASE": "flashinfer",
	"TORCHINDUCTOR_CACHE_DIR":   "inductor",
	"TRITON_CACHE_DIR":          "triton",
	"VLLM_CACHE_ROOT":           "vllm",
}

// cache is one entry of the task's build cache, so that its parts are evicted together.
type cache string

// openCache adds each variable that the job has not set.
func openCache(buildCache string, variables map[string]string) cache {
	dir := filepath.Join(buildCache, "server-v1")
	for name, folder := range cacheVariables {
		if !isSet(name) {
			variables[name] = filepath.Join(dir, folder)
		}
	}
	_ = os.Chtimes(dir, time.Time{}, time.Now()) // It only puts off eviction. Each library makes its own folder.
	return cache(dir)
}

// discard follows a start that failed. A damaged cache would otherwise fail every start on the node.
func (c cache) discard() { _ = os.RemoveAll(string(c)) }
