// What Go calls in a kernel built for the CPU. Lanes get threads of their own,
// not Go's, so that a crash ends the worker by its signal and without a Go trace.
#pragma once

#include <pthread.h>

namespace caravan::detail {

struct Thread {
  const Launch* launch;
  uint64_t lane;
  pthread_t id;
};
static_assert(sizeof(Thread) == 24);

}  // namespace caravan::detail

#pragma GCC visibility push(default)
extern "C" {

caravan::detail::Manifest caravan_manifest = caravan::detail::manifest;

// Returns an errno.
int caravan_start(caravan::detail::Thread* thread) {
  const auto serve = [](void* arg) -> void* {
    const auto* self = static_cast<caravan::detail::Thread*>(arg);
    caravan::detail::serve(*self->launch, self->lane, 0, 1);
    return nullptr;
  };
  return pthread_create(&thread->id, nullptr, serve, thread);
}

int caravan_join(caravan::detail::Thread* thread) { return pthread_join(thread->id, nullptr); }
}
#pragma GCC visibility pop
