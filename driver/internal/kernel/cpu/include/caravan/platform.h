// CUDA's built-ins for a team of one thread, so that a kernel's source compiles
// unchanged with the system's C++ compiler.
#pragma once

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#define CARAVAN_CUDA 0

#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __shared__ static thread_local
#define __expf expf
#define __logf logf

namespace caravan {
constexpr int warp_size = 1;
}

constexpr struct { unsigned x, y, z; } threadIdx{0, 0, 0}, blockDim{1, 1, 1};
constexpr int warpSize = caravan::warp_size;

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

inline void __syncthreads() {}
inline void __syncwarp(unsigned = ~0u) {}
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
[[noreturn]] inline void __trap() { __builtin_trap(); }

template <class T> T __shfl_sync(unsigned, T value, int) { return value; }
template <class T> T __shfl_xor_sync(unsigned, T value, int) { return value; }
template <class T> T __shfl_up_sync(unsigned, T value, unsigned) { return value; }
template <class T> T __shfl_down_sync(unsigned, T value, unsigned) { return value; }
inline int __any_sync(unsigned, int vote) { return vote != 0; }
inline int __all_sync(unsigned, int vote) { return vote != 0; }
inline unsigned __ballot_sync(unsigned, int vote) { return vote != 0; }

template <class A, class B> constexpr auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> constexpr auto max(A a, B b) { return a < b ? b : a; }
template <class T> T __ldg(const T* at) { return *at; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
// A template, so that it gives way to the one in C libraries that follow C23.
template <class = void> float rsqrtf(float value) { return 1 / sqrtf(value); }

namespace caravan::detail {

// Lanes share a kernel's global variables, so these must really be atomic.
template <class T, class Change>
T atomically(T* at, Change change) {
  T old, next;
  __atomic_load(at, &old, __ATOMIC_RELAXED);
  do next = change(old);
  while (!__atomic_compare_exchange(at, &old, &next, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}

// Scaling by a power of two moves the exponent, and handles subnormals with it.
inline float half_value(uint16_t bits) {
  const uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = uint32_t(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest);
  return __uint_as_float(sign | rest) * 0x1p112f;
}

inline uint16_t half_bits(float value) {
  const uint32_t sign = __float_as_uint(value) >> 16 & 0x8000, wide = __float_as_uint(fabsf(value));
  if (value != value) return 0x7fff;
  if (fabsf(value) >= 0x1p16f) return sign | 0x7c00;
  if (fabsf(value) < 0x1p-14f) return sign | lrintf(fabsf(value) * 0x1p24f);
  return sign | (wide - (112u << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
}

}  // namespace caravan::detail

template <class T, class V> T atomicAdd(T* at, V v) { return caravan::detail::atomically(at, [=](T old) { return old + T(v); }); }
template <class T, class V> T atomicMin(T* at, V v) { return caravan::detail::atomically(at, [=](T old) { return min(old, T(v)); }); }
template <class T, class V> T atomicMax(T* at, V v) { return caravan::detail::atomically(at, [=](T old) { return max(old, T(v)); }); }
template <class T, class V> T atomicExch(T* at, V v) { return caravan::detail::atomically(at, [=](T) { return T(v); }); }
template <class T, class U, class V> T atomicCAS(T* at, U expected, V v) {
  return caravan::detail::atomically(at, [=](T old) { return old == T(expected) ? T(v) : old; });
}
