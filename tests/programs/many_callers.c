// Has thousands of callers of small blocks, told apart by depth and size: some whose blocks
// survive, some that share their classes, and some in quiet classes. A few others lose large
// blocks.
#include <dlfcn.h>
#include <stdlib.h>

enum { ITERATIONS = 400, WINDOW = 10, DEPTHS = 120, SIZES = 20, LARGE_CALLERS = 8 };

static void *volatile last;

static void descend(int iteration, int depth) {
  for (int size = 0; size < SIZES; size++) {
    last = malloc(24 + 16 * size);
    if ((iteration + depth + size) % WINDOW) free(last);
    free(last = malloc(24 + 16 * size));
    free(last = malloc(24 + 16 * (SIZES + size)));
  }
  if (depth < LARGE_CALLERS) last = malloc(8000 + depth);
  if (depth < DEPTHS) descend(iteration, depth + 1);
}

int main(void) {
  void (*checkpoint)(int) = dlsym(RTLD_DEFAULT, "leakhunt_checkpoint");
  for (int iteration = 0; iteration < ITERATIONS; iteration++) {
    if (iteration % WINDOW == 0) checkpoint(0);
    descend(iteration, 0);
  }
  checkpoint(1);
}
