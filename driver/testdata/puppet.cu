// A CPU kernel that sends x back as y, unless a row starts with one of the orders below.
#include <caravan.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { Crash = -1, Loop = -2, Overrun = -3, Hog = -4, Fail = -5, Nap = -6, Breed = -7, Pry = -8, Shout = -9 };

static void obey(const caravan::Batch& batch, float* y) {
  switch (int(y[0])) {
    case Crash:
      *(volatile int*)nullptr = 0;
      break;
    case Loop:
      for (;;) usleep(1000);
    case Overrun:
      for (int i = 0; i < 1 << 20; i++) ((volatile float*)y)[i] = 1;
      break;
    case Hog:  // 1 GiB, which is bounded, and more than a test's limit.
      for (int i = 0; i < 64; i++) mmap(nullptr, 16 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
      break;
    case Fail:
      batch.fail("told to fail");
      break;
    case Nap:  // for y[1] milliseconds
      usleep(int(y[1]) * 1000);
      break;
    case Breed:  // a child and a grandchild, each in a session of its own
      if (fork() == 0) {
        setsid();
        if (fork() == 0) setsid();
        for (int i = 0; i < 300; i++) sleep(1);
        _exit(0);
      }
      break;
    case Pry: {  // y[1] becomes the errno of opening the file that $PRY_<y[1]> names
      char name[] = {'P', 'R', 'Y', '_', char('0' + int(y[1])), 0};
      y[1] = open(getenv(name), O_RDONLY) < 0 ? errno : 0;
      break;
    }
    case Shout:  // far more than a pipe holds
      for (int i = 0; i < 20000; i++) y[1] = write(1, "a line of output from the kernel\n", 33);
  }
}

__device__ void puppet(const caravan::Batch& batch) {
  memcpy(batch.out.y.data, batch.in.x.data, batch.in.x.size() * sizeof(float));
  for (int row = 0; row < batch.rows; row++) obey(batch, batch.out.y[row]);
}

CARAVAN_KERNEL(puppet);
