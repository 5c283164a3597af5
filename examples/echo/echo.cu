// Sends x back as y: the smallest kernel, and a measure of everything around one.
#include <caravan.h>

__device__ void echo(const caravan::Batch& batch) {
  for (int i = batch.thread; i < batch.in.x.size(); i += batch.threads)
    batch.out.y.data[i] = batch.in.x.data[i];
}

CARAVAN_KERNEL(echo, .block_threads = 64);
