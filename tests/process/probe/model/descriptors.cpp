// The model of descriptors: each thread has one or none. Their numbers go from thread to thread.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "model.h"

static int held[MOST_THREADS];  // 0 for none

static int open_one(Random &random) {
  int pair[2];
  switch (random.below(6)) {
    case 0: return HOOK(open)("/dev/null/none", O_RDONLY);
    case 1: return HOOK(open)("/dev/null", random.below(2) ? O_RDONLY : O_PATH);
    case 2: return HOOK(socket)(AF_UNIX, SOCK_STREAM, 0);
    case 3: return HOOK(fcntl)(random.below(2) ? STDERR_FILENO : -1, F_DUPFD_CLOEXEC, 0);
    case 4: return HOOK(eventfd)(0, 0);
    default: return HOOK(pipe)(pair) ? -1 : (close(pair[0]), pair[1]);
  }
}

bool call_descriptors(Random &random, unsigned thread) {
  if (held[thread]) close(held[thread]);
  errno = UNTOUCHED_ERRNO;
  int descriptor = open_one(random);
  CHECK((descriptor >= 0) == (errno == UNTOUCHED_ERRNO));
  held[thread] = descriptor < 0 ? 0 : descriptor;
  return descriptor >= 0;
}

void check_descriptors(const shared &tables) {
  static const int64_t from_the_start = tables.totals[CLASS_DESCRIPTOR].blocks;
  int64_t open = 0, sampled = 0;
  for (int descriptor : held) open += descriptor != 0;
  for (int64_t i = 1; i < tables.header.samples_used; i++) {
    const sample &each = tables.samples[i];
    if (!each.address || each.size_class != CLASS_DESCRIPTOR) continue;
    bool is_held = false;
    for (int descriptor : held) is_held |= each.address >> 4 == (unsigned)descriptor;
    CHECK(is_held);
    sampled++;
  }
  CHECK(tables.totals[CLASS_DESCRIPTOR].blocks == from_the_start + open);
  CHECK(sampled == open || tables.header.samples_dropped);
}
