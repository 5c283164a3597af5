// Adds the task's ADDEND, so that one model's answer cannot pass for another's.
#include <caravan.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// The task's DEFECT makes it a bad version.
static bool has(const char* defect) { return getenv("DEFECT") && strcmp(getenv("DEFECT"), defect) == 0; }

static void* expire(void*) {
  usleep(3000000);
  _exit(7);
}

static pthread_t timer;
static const bool armed = has("exits soon") && pthread_create(&timer, nullptr, expire, nullptr);

__device__ void add(const caravan::Batch& batch) {
  if (has("exits on a request")) _exit(7);
  if (has("fails every request")) return batch.fail("it is defective");
  usleep(30000);  // So that faults find work under way.
  const int addend = atoi(getenv("ADDEND"));
  for (int i = 0; i < batch.in.x.size(); i++) batch.out.y.data[i] = batch.in.x.data[i] + addend;
}

CARAVAN_KERNEL(add);
