// A Llama, for llama2.c's float32 checkpoints.
//
// Reading the weights costs far more than multiplying them, so a step reads them
// once for all of its rows, whichever sequences those belong to. A row's logits
// are the same to the last bit in any step: each sum has one order, and each
// fused multiply-add is written out, since a compiler would choose differently
// for tiles of different sizes.
#include <caravan/generate.h>

#if !CARAVAN_CUDA && defined(__FMA__)
#include <immintrin.h>
#elif !CARAVAN_CUDA && defined(__aarch64__)
#include <arm_neon.h>
#endif

using caravan::Step;
using caravan::warp_size;
using namespace caravan::generation;
namespace shape = caravan::checkpoint;

constexpr int width = shape::width, hidden = shape::hidden, layers = shape::layers, heads = shape::heads;
constexpr int head_size = width / heads, kv_width = shape::kv_heads * head_size;
constexpr float norm_epsilon = 1e-5f, rope_base = 10000, turn = 2 * M_PI;

constexpr int block_threads = 256;
constexpr int block_warps = CARAVAN_CUDA ? block_threads / warp_size : 1;
constexpr unsigned all_lanes = ~0u;

// The checkpoint after its header. A matrix is [outputs][inputs].
struct Weights {
  float embeddings[vocabulary][width];
  float attention_norm[layers][width];
  float query[layers][width][width], key[layers][kv_width][width], value[layers][kv_width][width];
  float output[layers][width][width];
  float feed_norm[layers][width];
  float gate[layers][hidden][width], down[layers][width][hidden], up[layers][hidden][width];
  float final_norm[width];
  float unused[shape::context][head_size];
  float classifier[vocabulary][width];  // only if shape::own_classifier
};

// A lane's scratch. Only the cache matters from one step to the next.
struct State {
  struct Cache {
    float keys[shape::kv_heads][cache_tokens][head_size], values[shape::kv_heads][cache_tokens][head_size];
  } cache[layers];

  alignas(64) float residual[max_rows][width], normal[max_rows][width], attended[max_rows][width];
  alignas(64) float query[max_rows][width], key[max_rows][kv_width], value[max_rows][kv_width];
  alignas(64) float gate[max_rows][hidden], up[max_rows][hidden];
  alignas(64) float logits[max_rows][vocabulary];
  float cosine[max_rows][head_size / 2], sine[max_rows][head_size / 2];
};

__device__ int lane() { return threadIdx.x % warp_size; }

// Does one member's share of rows × columns pieces of work. On a GPU, neighbours
// read neighbouring memory together. A core reads best from a stretch of its own.
template <class Work>
__device__ void share(int member, int members, int rows, int columns, Work work) {
  const int pieces = rows * columns, stretch = (pieces + members - 1) / members;
  const int first = CARAVAN_CUDA ? member : member * stretch, end = CARAVAN_CUDA ? pieces : min(first + stretch, pieces);
  for (int i = first; i < end; i += CARAVAN_CUDA ? members : 1) work(i / columns, i % columns);
}

template <class Work>
__device__ void each_thread(const Step& step, int rows, int columns, Work work) { share(step.thread, step.threads, rows, columns, work); }

template <class Work>
__device__ void each_warp(const Step& step, int rows, int columns, Work work) {
  share(step.thread / warp_size, step.threads / warp_size, rows, columns, work);
}

__device__ float warp_sum(float x) {
  for (int step = warp_size / 2; step > 0; step /= 2) x += __shfl_xor_sync(all_lanes, x, step);
  return x;
}

__device__ float warp_max(float x) {
  for (int step = warp_size / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(all_lanes, x, step));
  return x;
}

// A Pack is the floats that are multiplied at once: on a GPU one in each lane of
// a warp, and on the CPU a vector register. Each backend has these:
//
//   load, store  move its first Floats; load makes the rest zeros
//   fused        a * b + c
//   totals       calls emit(i, the sum of the floats in packs[i]), on one thread for each
//   dot          one thread's product of a query and a key
#if CARAVAN_CUDA

using Pack = float;
constexpr int pack_floats = warp_size, tile_rows = 4;

template <int Floats>
__device__ Pack load(const float* at) { return Floats == pack_floats || lane() < Floats ? at[lane()] : 0; }

template <int Floats>
__device__ void store(float* at, Pack pack) {
  if (lane() < Floats) at[lane()] = pack;
}

__device__ Pack fused(Pack a, Pack b, Pack c) { return fmaf(a, b, c); }

// Lanes trade half of their sums at each step, so 16 sums take 16 shuffles and not 80.
template <int N, int step = warp_size / 2, class Emit>
__device__ void totals(Pack* packs, Emit emit, int first = 0) {
  if constexpr (N == 1) {
    for (int rest = step; rest > 0; rest /= 2) packs[0] += __shfl_xor_sync(all_lanes, packs[0], rest);
    if (step == 0 || lane() % (2 * step) == 0) emit(first, packs[0]);
  } else {
    const bool upper = lane() & step;
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
      const float kept = upper ? packs[i + N / 2] : packs[i], given = upper ? packs[i] : packs[i + N / 2];
      packs[i] = kept + __shfl_xor_sync(all_lanes, given, step);
    }
    totals<N / 2, step / 2>(packs, emit, first + upper * N / 2);
  }
}

__device__ float dot(const float* query, const float* key) {
  float sum = 0;
  for (int i = 0; i < head_size; i++) sum = fmaf(query[i], key[i], sum);
  return sum;
}

#else

// A tile's sums, its weights and one row must fit in the registers.
#if defined(__AVX512F__)
constexpr int pack_floats = 16, tile_rows = 4;
#elif defined(__FMA__)
constexpr int pack_floats = 8, tile_rows = 2;
#elif defined(__aarch64__)
constexpr int pack_floats = 4, tile_rows = 4;
#else
constexpr int pack_floats = 4, tile_rows = 2;
#endif
typedef float Pack __attribute__((vector_size(4 * pack_floats)));

template <int Floats>
Pack load(const float* at) {
  Pack pack = {};
  __builtin_memcpy(&pack, at, Floats * sizeof(float));
  return pack;
}

template <int Floats>
void store(float* at, Pack pack) { __builtin_memcpy(at, &pack, Floats * sizeof(float)); }

inline Pack fused(Pack a, Pack b, Pack c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;  // This processor cannot fuse them.
#endif
}

__forceinline__ float total(Pack pack) {
  typedef float Four __attribute__((vector_size(16)));
  Four fours[pack_floats / 4];
  __builtin_memcpy(fours, &pack, sizeof pack);
  for (int i = 1; i < pack_floats / 4; i++) fours[0] += fours[i];
  return (fours[0][0] + fours[0][2]) + (fours[0][1] + fours[0][3]);
}

template <int N, class Emit>
__forceinline__ void totals(const Pack* packs, Emit emit) {
#pragma GCC unroll 16
  for (int i = 0; i < N; i++) emit(i, total(packs[i]));
}

inline float dot(const float* query, const float* key) {
  constexpr int rest = head_size % pack_floats, whole = head_size - rest;
  Pack sums = fused(load<rest>(query + whole), load<rest>(key + whole), Pack{});
  for (int at = 0; at < whole; at += pack_floats) sums = fused(load<pack_floats>(query + at), load<pack_floats>(key + at), sums);
  return total(sums);
}

#endif

constexpr int tile_outputs = 4;

// Adds the products of one pack of inputs to a tile's sums.
template <int Floats, int Rows, int Inputs>
__device__ __forceinline__ void accumulate(Pack* sums, const float* const* weights, const float (*in)[Inputs], int at) {
  Pack packs[tile_outputs];
  for (int o = 0; o < tile_outputs; o++) {
    packs[o] = load<Floats>(weights[o] + at);
#if !CARAVAN_CUDA
    __builtin_prefetch(weights[0] + tile_outputs * (Inputs + at) + o * pack_floats);  // the next tile's
#endif
  }
  for (int r = 0; r < Rows; r++) {
    const Pack x = load<Floats>(in[r] + at);
    for (int o = 0; o < tile_outputs; o++) sums[r * tile_outputs + o] = fused(packs[o], x, sums[r * tile_outputs + o]);
  }
}

// A warp works out a few outputs of the rows from row to end, Rows at a time and the rest in smaller tiles.
template <int Rows, int Outputs, int Inputs, class Emit>
__device__ void multiply_tile(const float (&matrix)[Outputs][Inputs], int output, const float (*in)[Inputs], int row, int end, Emit emit) {
  if (row + Rows <= end) {
    constexpr int rest = Inputs % pack_floats;
    const float* weights[tile_outputs];
    for (int o = 0; o < tile_outputs; o++) weights[o] = matrix[min(output + o, Outputs - 1)];
    Pack sums[Rows * tile_outputs] = {};
    for (int at = 0; at < Inputs - rest; at += pack_floats) accumulate<pack_floats, Rows>(sums, weights, in + row, at);
    if constexpr (rest > 0) accumulate<rest, Rows>(sums, weights, in + row, Inputs - rest);
    totals<Rows * tile_outputs>(sums, [&](int i, float sum) {
      if (output + i % tile_outputs < Outputs) emit(row + i / tile_outputs, output + i % tile_outputs, sum);
    });
    row += Rows;
  }
  if constexpr (Rows > 1) multiply_tile<Rows / 2>(matrix, output, in, row, end, emit);
}

// Calls emit(row, output, the product of that row and that output's weights).
// Tiles with the same weights follow each other, and find them in the cache.
template <int Outputs, int Inputs, class Emit>
__device__ void multiply(const Step& step, const float (&matrix)[Outputs][Inputs], const float (*in)[Inputs], int rows, Emit emit) {
  each_warp(step, (Outputs + tile_outputs - 1) / tile_outputs, (rows + tile_rows - 1) / tile_rows, [&](int o, int r) {
    multiply_tile<tile_rows>(matrix, o * tile_outputs, in, r * tile_rows, min((r + 1) * tile_rows, rows), emit);
  });
}

// Two things to emit to. They are types, so that matrices of one shape share their code.
template <int N>
struct Store {
  float (*to)[N];
  __device__ void operator()(int row, int i, float x) const { to[row][i] = x; }
};

struct Add {
  float (*to)[width];
  __device__ void operator()(int row, int i, float x) const { to[row][i] += x; }
};

// A warp scales x to a root mean square of 1, and then by the gains.
__device__ void normalize(float* out, const float* x, const float* gains) {
  float squares = 0;
  for (int i = lane(); i < width; i += warp_size) squares = fmaf(x[i], x[i], squares);
  const float scale = 1 / sqrtf(fmaf(warp_sum(squares), 1.0f / width, norm_epsilon));
  for (int i = lane(); i < width; i += warp_size) out[i] = x[i] * scale * gains[i];
}

// Pass is one step's way through the model. Each part ends with a barrier.
struct Pass {
  const Step& step;
  const Weights& w;
  State& s;

  __device__ void embed() const {
    each_thread(step, step.rows, width, [&](int row, int i) { s.residual[row][i] = w.embeddings[step.token(row)][i]; });
    each_thread(step, step.rows, head_size / 2, [&](int row, int pair) {
      // A GPU's own sine is accurate within half a turn of 0.
      const float turns = step.position(row) / (turn * powf(rope_base, 2.0f * pair / head_size)), angle = turn * (turns - rintf(turns));
      s.cosine[row][pair] = __cosf(angle), s.sine[row][pair] = __sinf(angle);
    });
    step.sync();
  }

  __device__ void normalize_rows(const float* gains) const {
    each_warp(step, step.rows, 1, [&](int row, int) { normalize(s.normal[row], s.residual[row], gains); });
    step.sync();
  }

  // Turns a pair of floats by an angle that tells the row's position.
  __device__ void rotate(float* out, const float* in, int row, int pair) const {
    const float x = in[0], y = in[1], cosine = s.cosine[row][pair], sine = s.sine[row][pair];
    out[0] = fmaf(x, cosine, -y * sine), out[1] = fmaf(x, sine, y * cosine);
  }

  // Every row is in the cache before any attends, so a prompt's rows see each other there.
  __device__ void fill_cache(int layer) const {
    multiply(step, w.query[layer], s.normal, step.rows, Store<width>{s.query});
    multiply(step, w.key[layer], s.normal, step.rows, Store<kv_width>{s.key});
    multiply(step, w.value[layer], s.normal, step.rows, Store<kv_width>{s.value});
    step.sync();
    each_thread(step, step.rows, width / 2, [&](int row, int pair) {
      const int i = 2 * pair, head = i / head_size, d = i % head_size, place = step.place(row, step.position(row));
      rotate(s.query[row] + i, s.query[row] + i, row, d / 2);
      if (i >= kv_width) return;
      rotate(s.cache[layer].keys[head][place] + d, s.key[row] + i, row, d / 2);
      for (int half = 0; half < 2; half++) s.cache[layer].values[head][place][d + half] = s.value[row][i + half];
    });
    step.sync();
  }

  // A warp's lanes share out the positions for the scores, and then the head's floats for the values.
  __device__ void attend_head(const State::Cache& cache, int row, int head) const {
    const int kv_head = head / (heads / shape::kv_heads), length = step.position(row) + 1;
    float* scores = step.block_scratch<float[context]>(step.block)[threadIdx.x / warp_size];
    float most = -FLT_MAX, sum = 0;
    for (int t = lane(); t < length; t += warp_size) {
      scores[t] = dot(s.query[row] + head * head_size, cache.keys[kv_head][step.place(row, t)]) / sqrtf(head_size);
      if (scores[t] > most) most = scores[t];
    }
    most = warp_max(most);
    for (int t = lane(); t < length; t += warp_size) sum += scores[t] = expf(scores[t] - most);
    sum = warp_sum(sum);
    __syncwarp();

    constexpr int packs = head_size / pack_floats, rest = head_size % pack_floats;
    Pack mixed[packs + 1] = {};
    for (int t = 0; t < length; t++) {
      const float* value = cache.values[kv_head][step.place(row, t)];
      const Pack weight = scores[t] - Pack{};  // in each of its floats
      for (int i = 0; i < packs; i++) mixed[i] = fused(weight, load<pack_floats>(value + i * pack_floats), mixed[i]);
      if constexpr (rest > 0) mixed[packs] = fused(weight, load<rest>(value + packs * pack_floats), mixed[packs]);
    }
    float* out = s.attended[row] + head * head_size;
    for (int i = 0; i < packs; i++) store<pack_floats>(out + i * pack_floats, mixed[i] / sum);
    store<rest>(out + packs * pack_floats, mixed[packs] / sum);
    __syncwarp();  // The scores are free again.
  }

  __device__ void attend(int layer) const {
    normalize_rows(w.attention_norm[layer]);
    fill_cache(layer);
    each_warp(step, heads, step.rows, [&](int head, int row) { attend_head(s.cache[layer], row, head); });
    step.sync();
    multiply(step, w.output[layer], s.attended, step.rows, Add{s.residual});
    step.sync();
  }

  __device__ void feed_forward(int layer) const {
    normalize_rows(w.feed_norm[layer]);
    multiply(step, w.gate[layer], s.normal, step.rows, Store<hidden>{s.gate});
    multiply(step, w.up[layer], s.normal, step.rows, Store<hidden>{s.up});
    step.sync();
    each_thread(step, step.rows, hidden, [&](int row, int i) { s.up[row][i] *= s.gate[row][i] / (1 + expf(-s.gate[row][i])); });
    step.sync();
    multiply(step, w.down[layer], s.up, step.rows, Add{s.residual});
    step.sync();
  }

  // Most of a prompt's rows want no token, and skip the largest matrix.
  __device__ void classify() const {
    each_warp(step, step.samples, 1, [&](int i, int) { normalize(s.normal[i], s.residual[step.sampled_row(i)], w.final_norm); });
    step.sync();
    multiply(step, shape::own_classifier ? w.classifier : w.embeddings, s.normal, step.samples, Store<vocabulary>{s.logits});
    step.sync();
  }
};

__device__ void llama(const Step& step) {
  const Pass pass{step, *reinterpret_cast<const Weights*>(step.resident.checkpoint.data), *step.scratch<State>()};
  pass.embed();
  for (int layer = 0; layer < layers; layer++) {
    pass.attend(layer);
    pass.feed_forward(layer);
  }
  pass.classify();
  for (int i = step.block; i < step.samples; i += step.blocks) step.sample(i, pass.s.logits[i]);
}

CARAVAN_KERNEL(llama, .whole_card = true, .block_threads = block_threads, .scratch = sizeof(State),
               .block_scratch = sizeof(float[block_warps][context]));
