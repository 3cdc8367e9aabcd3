// Decides whether a full collection of Python's garbage is worth its pause.
//
// Garbage matters only because it looks like growth. So where a collection takes long, as it does
// once transformers is imported, none is forced until the exact totals have risen.
#include "probe.h"

#define SHORT_PAUSE_NS (15 * MS)

enum {
  NS_PER_SMALL_OBJECT = 100,  // for those that were made since the last collection
  LEAST_RISE_BYTES = 256 << 10,
  // Garbage that lives for much of a run hides a leak on its line, however little there is of it.
  // So a slight rise gets a collection too, each time the run has grown by this part.
  SLIGHT_RISE_BYTES = 1024,
  AGE_DIVISOR = 4,
  // An open file or a thread that only garbage keeps should be noticed after a few.
  BYTES_PER_HANDLE = 32 << 10,
  FLOOR_CHECKPOINTS = 4,
  MOST_DOUBLINGS = 8,
};

PER_PROCESS static struct {
  int64_t levels[FLOOR_CHECKPOINTS];
  int64_t floor;          // the least of those levels
  int64_t settled_floor;  // the lowest floor since the last collection
  int64_t small_objects;
  int64_t timed_objects, collected_iteration;  // both as of the last collection
  unsigned checkpoints, doublings;
} garbage;

// Floors are compared, since a level includes whatever the requests in flight have borrowed.
void note_heap_level(const struct checkpoint *checkpoint) {
  const struct count *totals = checkpoint->totals;
  int64_t level =
              (totals[CLASS_DESCRIPTOR].blocks + totals[CLASS_THREAD].blocks) * BYTES_PER_HANDLE,
          small_objects = 0;
  for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++)
    level += totals[size_class].bytes;
  for (unsigned index = 0; index < PYMALLOC_CLASSES; index++)
    small_objects += totals[CLASS_PYTHON_SMALL + index].blocks;
  STORE(garbage.small_objects, small_objects);
  // Only the first checkpoint of a count is at iteration 0, and what came before it was start-up.
  if (!checkpoint->iteration) {
    garbage.checkpoints = 0;
    STORE(garbage.collected_iteration, 0);
  }
  garbage.levels[garbage.checkpoints++ % FLOOR_CHECKPOINTS] = level;
  for (unsigned at = 0; at < FLOOR_CHECKPOINTS && at < garbage.checkpoints; at++)
    if (garbage.levels[at] < level) level = garbage.levels[at];
  STORE(garbage.floor, level);
  if (garbage.checkpoints == 1 || level < LOAD(garbage.settled_floor))
    STORE(garbage.settled_floor, level);
}

static int64_t rise_bytes(void) { return LOAD(garbage.floor) - LOAD(garbage.settled_floor); }

// `cost_ns` is that of the last collection, or 0.
bool is_collection_worthwhile(int64_t cost_ns) {
  int64_t new_objects = LOAD(garbage.small_objects) - LOAD(garbage.timed_objects);
  if (new_objects > 0) cost_ns += new_objects * NS_PER_SMALL_OBJECT;
  int64_t collected = LOAD(garbage.collected_iteration);
  bool is_stale = LOAD(shared->header.started) > collected + collected / AGE_DIVISOR;
  return cost_ns < SHORT_PAUSE_NS || (is_stale && rise_bytes() >= SLIGHT_RISE_BYTES) ||
         rise_bytes() >= LEAST_RISE_BYTES << LOAD(garbage.doublings);
}

// A rise that was not garbage is a leak or a cache, and the next must be twice as large.
void note_collection(int64_t released_bytes) {
  bool was_garbage = released_bytes > rise_bytes() / 8;
  unsigned doublings = LOAD(garbage.doublings);
  if (was_garbage || (rise_bytes() >= LEAST_RISE_BYTES && doublings < MOST_DOUBLINGS))
    STORE(garbage.doublings, was_garbage ? 0 : doublings + 1);
  STORE(garbage.settled_floor, LOAD(garbage.floor));
  STORE(garbage.collected_iteration, LOAD(shared->header.started));
  STORE(garbage.timed_objects, LOAD(garbage.small_objects));
}
