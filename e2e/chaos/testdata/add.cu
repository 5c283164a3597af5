// Adds the task's ADDEND, so that one model's answer cannot pass for another's.
#include <caravan.h>

extern "C" int atoi(const char*);
extern "C" char* getenv(const char*);
extern "C" int usleep(unsigned);

__device__ void add(const caravan::Batch& batch) {
  usleep(30000);  // So that faults find work under way.
  const int addend = atoi(getenv("ADDEND"));
  for (int i = 0; i < batch.in.x.size(); i++) batch.out.y.data[i] = batch.in.x.data[i] + addend;
}

CARAVAN_KERNEL(add);
