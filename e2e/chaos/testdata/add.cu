// Adds the task's ADDEND, so that one model's answer cannot pass for another's.
#include <caravan.h>

extern "C" int atoi(const char*);
extern "C" char* getenv(const char*);
extern "C" int usleep(unsigned);
extern "C" int strcmp(const char*, const char*);
extern "C" int pthread_create(unsigned long*, const void*, void* (*)(void*), void*);
extern "C" void _exit(int);

// The task's DEFECT makes it a bad version.
static bool has(const char* defect) { return getenv("DEFECT") && strcmp(getenv("DEFECT"), defect) == 0; }

static void* expire(void*) {
  usleep(3000000);
  _exit(7);
}

static unsigned long timer;
static const bool armed = has("exits soon") && pthread_create(&timer, nullptr, expire, nullptr);

__device__ void add(const caravan::Batch& batch) {
  if (has("exits on a request")) _exit(7);
  if (has("fails every request")) return batch.fail("it is defective");
  usleep(30000);  // So that faults find work under way.
  const int addend = atoi(getenv("ADDEND"));
  for (int i = 0; i < batch.in.x.size(); i++) batch.out.y.data[i] = batch.in.x.data[i] + addend;
}

CARAVAN_KERNEL(add);
