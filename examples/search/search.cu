// Exact search: for each query, the ten resident vectors with the largest inner
// products, best first. Ties go to the lower id.
//
// Reading the vectors costs far more than multiplying them, so a batch reads them
// once: each warp takes a few vectors and scores them against every query while
// they are in its cache. On the CPU a warp is one thread, and a vector register
// holds a sum for each of several queries. A query's sums are added in the same
// order in any batch, so its answer does not depend on its company.
#include <caravan.h>

using caravan::warp_size;

constexpr int dim = caravan::in::query::width;
constexpr int top = caravan::out::ids::width;
static_assert(caravan::resident::vectors::width == dim, "the vectors and the query differ in length");
static_assert(caravan::out::scores::width == top, "ids and scores differ in length");

constexpr int block_threads = 256;
constexpr int block_warps = CARAVAN_CUDA ? block_threads / warp_size : 1;
constexpr int pass_queries = 32;  // served by one read of the vectors
#if CARAVAN_CUDA
constexpr int tile_vectors = 4;
#elif defined(__AVX512F__) || defined(__aarch64__)
constexpr int tile_vectors = 12;  // Two sums for each must fit in the 32 registers.
#else
constexpr int tile_vectors = 6;
#endif
constexpr unsigned all_lanes = ~0u;

struct Hit {
  float score;
  int id;

  __device__ bool beats(Hit other) const {
    return score > other.score || (score == other.score && unsigned(id) < unsigned(other.id));
  }
};

// The best hits so far, best first. Places that no vector fills have id -1.
struct Ranking {
  Hit hits[top];

  __device__ void clear() {
    for (Hit& hit : hits) hit = {-FLT_MAX, -1};
  }

  __device__ bool wants(Hit hit) const { return hit.beats(hits[top - 1]); }

  __device__ void insert(Hit hit) {
    int at = top - 1;
    for (; at > 0 && hit.beats(hits[at - 1]); at--) hits[at] = hits[at - 1];
    hits[at] = hit;
  }
};

// A tile is some vectors, starting at an id. The last one repeats the last vector
// to fill itself, and count says how many are real.
struct Tile {
  const float* vectors[tile_vectors];
  int id, count;
};

#if CARAVAN_CUDA

constexpr int tile_queries = warp_size / tile_vectors;
constexpr int pack_floats = dim % 4 == 0 ? 4 : 1;
struct alignas(4 * pack_floats) Pack { float at[pack_floats]; };

// Adds each of N sums across the warp, and leaves the total of sum i in the i-th
// group of lanes. Lanes trade half of their sums at each step, so 32 sums take 31
// shuffles and not 160.
template <int N, int step = warp_size / 2>
__device__ float warp_totals(float* sums, int lane) {
  if constexpr (step == 0) {
    return sums[0];
  } else if constexpr (N == 1) {
    sums[0] += __shfl_xor_sync(all_lanes, sums[0], step);
    return warp_totals<1, step / 2>(sums, lane);
  } else {
    const bool upper = lane & step;
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
      const float kept = upper ? sums[i + N / 2] : sums[i], given = upper ? sums[i] : sums[i + N / 2];
      sums[i] = kept + __shfl_xor_sync(all_lanes, given, step);
    }
    return warp_totals<N / 2, step / 2>(sums, lane);
  }
}

template <int Queries>
__device__ void score_tile(const Tile& tile, const float* queries, Ranking* rankings) {
  constexpr int scores = Queries * tile_vectors, group = warp_size / scores;
  const int lane = threadIdx.x % warp_size;
  float sums[scores] = {};
#pragma unroll 4
  for (int d = lane; d < dim / pack_floats; d += warp_size) {
    Pack vectors[tile_vectors];
#pragma unroll
    for (int v = 0; v < tile_vectors; v++) vectors[v] = reinterpret_cast<const Pack*>(tile.vectors[v])[d];
#pragma unroll
    for (int q = 0; q < Queries; q++) {
      const Pack query = reinterpret_cast<const Pack*>(queries + q * dim)[d];
#pragma unroll
      for (int v = 0; v < tile_vectors; v++)
#pragma unroll
        for (int i = 0; i < pack_floats; i++) sums[q * tile_vectors + v] += vectors[v].at[i] * query.at[i];
    }
  }

  const int v = lane / group % tile_vectors;
  Ranking& ranking = rankings[lane / group / tile_vectors];
  const Hit hit{warp_totals<scores>(sums, lane), tile.id + v};
  const bool wanted = lane % group == 0 && v < tile.count && ranking.wants(hit);
  if (!__any_sync(all_lanes, wanted)) return;
  // Lanes that share a query take turns.
  for (int turn = 0; turn < tile_vectors; turn++) {
    __syncwarp();
    if (wanted && v == turn && ranking.wants(hit)) ranking.insert(hit);
  }
  __syncwarp();
}

// Scores as many queries at a time as it can, and the rest in smaller groups.
template <int Queries = tile_queries>
__device__ void score(const Tile& tile, const float* queries, int count, Ranking* rankings) {
  int q = 0;
  for (; q + Queries <= count; q += Queries) score_tile<Queries>(tile, queries + q * dim, rankings + q);
  if constexpr (Queries > 1) score<Queries / 2>(tile, queries + q * dim, count - q, rankings + q);
}

__device__ const float* arrange(const float* queries, int) { return queries; }

#else

#if defined(__AVX512F__)
constexpr int pack_floats = 16;
#elif defined(__AVX__)
constexpr int pack_floats = 8;
#else
constexpr int pack_floats = 4;
#endif
typedef float Pack __attribute__((vector_size(4 * pack_floats)));
typedef uint64_t Pairs __attribute__((vector_size(4 * pack_floats)));

// A column is some queries side by side, and each of its packs holds a pair of elements
// from each. With single elements, a lone query would take twice as long.
constexpr int column_queries = pack_floats / 2, pairs = (dim + 1) / 2;
using Column = Pack[pairs];

const Column* arrange(const float* queries, int count) {
  __shared__ Column columns[pass_queries / column_queries];
  __builtin_memset(columns, 0, sizeof columns);
  for (int q = 0; q < count; q++)
    for (int d = 0; d < dim; d++) columns[q / column_queries][d / 2][q % column_queries * 2 + d % 2] = queries[q * dim + d];
  return columns;
}

template <int Columns>
void score_tile(const Tile& tile, const Column* columns, int count, Ranking* rankings) {
  Pack sums[Columns][tile_vectors] = {};
  const auto multiply = [&](int p, int floats) {
#pragma GCC unroll 12
    for (int v = 0; v < tile_vectors; v++) {
      uint64_t pair = 0;
      __builtin_memcpy(&pair, tile.vectors[v] + 2 * p, floats * sizeof(float));
      for (int c = 0; c < Columns; c++) sums[c][v] += Pack(Pairs{} + pair) * columns[c][p];
    }
  };
  for (int p = 0; p < dim / 2; p++) {
    // The next tile arrives from memory while this one is multiplied.
    for (int at = 0; at < 2 * tile_vectors; at += 16) __builtin_prefetch(tile.vectors[0] + tile_vectors * (dim + 2 * p) + at, 0, 2);
    multiply(p, 2);
  }
  if (dim % 2) multiply(dim / 2, 1);

  for (int c = 0; c < Columns; c++) {
    Pack best = Pack{} - FLT_MAX;
    for (Pack& sum : sums[c]) {
      sum += Pack(Pairs(sum) >> 32);  // The first of each pair is now a score.
      best = sum > best ? sum : best;
    }
    for (int i = 0; i < min(column_queries, count - c * column_queries); i++) {
      Ranking& ranking = rankings[c * column_queries + i];
      if (!ranking.wants({best[2 * i], tile.id})) continue;
      for (int v = 0; v < tile.count; v++)
        if (const Hit hit{sums[c][v][2 * i], tile.id + v}; ranking.wants(hit)) ranking.insert(hit);
    }
  }
}

void score(const Tile& tile, const Column* columns, int count, Ranking* rankings) {
  int q = 0;
  for (; q + column_queries < count; q += 2 * column_queries) score_tile<2>(tile, columns + q / column_queries, count - q, rankings + q);
  if (q < count) score_tile<1>(tile, columns + q / column_queries, count - q, rankings + q);
}

#endif

// A warp merges count rankings, and its first lane emits each hit of the result.
template <class Source, class Emit>
__device__ void merge(int count, Source source, Emit emit) {
  const int lane = threadIdx.x % warp_size;
  Ranking mine;
  mine.clear();
  for (int i = lane; i < count; i += warp_size) {
    for (const Hit hit : source(i).hits) {
      if (!mine.wants(hit)) break;
      mine.insert(hit);
    }
  }
  for (int place = 0, next = 0; place < top; place++) {
    Hit best = mine.hits[next];
    for (int step = warp_size / 2; step > 0; step /= 2) {
      const Hit other{__shfl_xor_sync(all_lanes, best.score, step), __shfl_xor_sync(all_lanes, best.id, step)};
      if (other.beats(best)) best = other;
    }
    if (best.id == mine.hits[next].id) next++;
    if (lane == 0) emit(place, best);
  }
}

__device__ void search_pass(const caravan::Batch& batch, int first, int count) {
  __shared__ Ranking rankings[block_warps][pass_queries];
  const auto& vectors = batch.resident.vectors;
  const int warp = threadIdx.x / warp_size;
  const int team_warp = batch.thread / warp_size, team_warps = batch.threads / warp_size;

  for (int q = threadIdx.x % warp_size; q < count; q += warp_size) rankings[warp][q].clear();
  const auto queries = arrange(batch.in.query[first], count);
  __syncwarp();
  for (int64_t id = team_warp * tile_vectors; id < vectors.rows; id += team_warps * tile_vectors) {
    Tile tile{{}, int(id), vectors.rows - id < tile_vectors ? int(vectors.rows - id) : tile_vectors};
    for (int v = 0; v < tile_vectors; v++) tile.vectors[v] = vectors[id + min(v, tile.count - 1)];
    score(tile, queries, count, rankings[warp]);
  }
  __syncthreads();

  for (int q = warp; q < count; q += block_warps) {
    merge(
        block_warps, [&](int w) -> const Ranking& { return rankings[w][q]; },
        [&](int place, Hit hit) { batch.block_scratch<Ranking>(batch.block)[q].hits[place] = hit; });
  }
  batch.sync();

  for (int q = team_warp; q < count; q += team_warps) {
    merge(
        batch.blocks, [&](int block) -> const Ranking& { return batch.block_scratch<Ranking>(block)[q]; },
        [&](int place, Hit hit) {
          batch.out.ids[first + q][place] = hit.id;
          batch.out.scores[first + q][place] = hit.score;
        });
  }
}

__device__ void search(const caravan::Batch& batch) {
  if (batch.resident.vectors.rows > INT32_MAX) return batch.fail("more vectors than INT32 ids");
  for (int first = 0; first < batch.rows; first += pass_queries) {
    if (first > 0) batch.sync();  // The last pass is done with the scratch.
    search_pass(batch, first, min(pass_queries, batch.rows - first));
  }
}

CARAVAN_KERNEL(search, .whole_card = true, .block_threads = block_threads,
               .block_scratch = pass_queries * sizeof(Ranking));
