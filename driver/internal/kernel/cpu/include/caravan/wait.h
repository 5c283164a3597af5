// How a lane waits on the CPU: it spins for a moment, in case another batch is
// close behind, and then parks on a futex so that an idle replica costs nothing.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

namespace caravan::detail {

struct alignas(16) Chunk { uint64_t low, high; };

inline Chunk load_fresh(const Chunk& chunk) { return chunk; }
inline uint64_t load_acquire(const uint64_t& word) { return __atomic_load_n(&word, __ATOMIC_ACQUIRE); }

inline uint64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ull + now.tv_nsec;
}

inline void back_off(uint64_t) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Each side stores its own word before it loads the other's, in one total order,
// so at least one of them sees that it must not sleep, or must wake the other.
class Waiter {
 public:
  Waiter(Lane& lane, uint64_t spin_ns) : lane_(lane), park_at_(now_ns() + spin_ns) {}

  void rest(uint64_t doorbell) {
    if (now_ns() < park_at_) return back_off(0);
    const uint32_t wakes = __atomic_load_n(&lane_.wakes, __ATOMIC_SEQ_CST);
    __atomic_store_n(&lane_.parked, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&lane_.doorbell, __ATOMIC_SEQ_CST) == doorbell)
      syscall(SYS_futex, &lane_.wakes, FUTEX_WAIT_PRIVATE, wakes, nullptr);
    __atomic_store_n(&lane_.parked, 0, __ATOMIC_SEQ_CST);
  }

 private:
  Lane& lane_;
  const uint64_t park_at_;
};

inline void publish(Lane& lane, int slot, uint32_t receipt) {
  __atomic_store_n(&lane.receipt[slot], receipt, __ATOMIC_SEQ_CST);
  if (__atomic_load_n(&lane.waiting[slot], __ATOMIC_SEQ_CST))
    syscall(SYS_futex, &lane.receipt[slot], FUTEX_WAKE_PRIVATE, 1);
}

}  // namespace caravan::detail
