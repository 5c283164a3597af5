// How a lane waits on a GPU, which no futex can wake: it polls.
#pragma once

namespace caravan::detail {

// A busy lane never sleeps, and an idle one spares the bus and the power.
__device__ inline void back_off(unsigned polls) {
  if (polls > 64) __nanosleep(500);
}

class Waiter {
 public:
  __device__ Waiter(Lane&, uint64_t) {}
  __device__ void rest(uint64_t) { back_off(polls_++); }

 private:
  unsigned polls_ = 0;
};

__device__ inline void publish(Lane& lane, int slot, uint32_t receipt) { store_release(lane.receipt[slot], receipt); }

}  // namespace caravan::detail
