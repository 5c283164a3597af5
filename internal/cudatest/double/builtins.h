// CUDA's built-ins on host threads. The double compiles a kernel with this first,
// and loads one copy of it for each block, so that statics are the block's own.
#pragma once

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "thread.h"

#define __device__
#define __host__
#define __global__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __sinf sinf
#define __cosf cosf

static thread_local const Thread* self;
static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

extern "C" void double_enter(const Thread* thread) {
  self = thread;
  threadIdx.x = thread->index, blockDim.x = thread->threads;
  blockIdx.x = thread->block, gridDim.x = thread->blocks;
}

inline void __syncthreads() { pthread_barrier_wait(self->block_barrier); }
inline void __syncwarp(unsigned = ~0u) { pthread_barrier_wait(&self->warp->barrier); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __nanosleep(unsigned ns) { usleep(ns / 100); }  // Longer, to spare the host's few cores.
inline void __trap() { __builtin_trap(); }

// Exchanges alternate between two buffers, so that one barrier is enough.
inline const uint64_t* exchange(uint64_t mine) {
  static thread_local unsigned turn;
  uint64_t* all = self->warp->words[turn++ % 2];
  all[threadIdx.x % 32] = mine;
  __syncwarp();
  return all;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  uint64_t word = 0;
  memcpy(&word, &value, sizeof value);
  memcpy(&value, exchange(word) + (threadIdx.x % 32 ^ mask), sizeof value);
  return value;
}

inline int __any_sync(unsigned, int vote) {
  const uint64_t* votes = exchange(vote != 0);
  return memchr(votes, 1, 32 * sizeof *votes) != nullptr;
}

template <class T> T atomicAdd(T* at, T value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
inline int min(int a, int b) { return a < b ? a : b; }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
