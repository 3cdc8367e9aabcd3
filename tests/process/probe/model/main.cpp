// usage: PROBE ALLOCATOR SEED CALLS [full]
//
// Makes random calls through the probe's hooks from many threads, while checkpoints are taken, and
// between rounds holds the probe's tables against a model. A seed fixes each thread's random
// numbers, but not how the threads interleave.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { ROUNDS = 12, FEW_THREADS = 4, THREAD_STACK_BYTES = 2 << 20, CALLS_PER_CHECKPOINT = 500 };

static shared *tables;
static pthread_barrier_t barrier;
static long calls_each, calls, failures;

struct Worker {
  pthread_t thread;
  unsigned number;
  Random random;
};

static void take_checkpoint() {
  __atomic_fetch_add(&tables->header.started, 1, __ATOMIC_RELAXED);
  HOOK_AS(void (*)(int), "leakhunt_checkpoint")(false);
}

// Each depth is another stack, and another caller.
__attribute__((noinline)) static bool call_at_depth(Worker &worker, size_t depth) {
  if (depth) {
    volatile bool has_succeeded = call_at_depth(worker, depth - 1);
    return has_succeeded;
  }
  size_t choice = worker.random.below(32);
  if (choice == 0) return call_descriptors(worker.random, worker.number);
  return choice < 5 ? call_mappings(worker.random, worker.number) : call_heap(worker.random);
}

static void *work(void *argument) {
  Worker &worker = *(Worker *)argument;
  pthread_barrier_wait(&barrier);  // by now each has a slot, or has found none
  for (long call = 0; call < calls_each; call++) {
    if (!call_at_depth(worker, worker.random.below(8)))
      __atomic_fetch_add(&failures, 1, __ATOMIC_RELAXED);
    if (!worker.random.below(CALLS_PER_CHECKPOINT)) take_checkpoint();
  }
  return nullptr;
}

static void check_sites() {
  int64_t sites = tables->header.sites_used;
  auto sums = (site *)calloc(sites + 1, sizeof(site));
  for (int64_t i = 1; i < tables->header.samples_used; i++) {
    const sample &each = tables->samples[i];
    if (!each.address) continue;
    uint32_t place = each.site % (1 << SITE_ID_SHIFT);
    CHECK(place < sites && each.weight && each.size_class != CLASS_THREAD);
    CHECK(tables->sites[place].id == each.site && tables->sites[place].hash);
    sums[place].samples++;
    sums[place].live_blocks += each.weight;
    sums[place].live += each.weight * (each.size_class == CLASS_DESCRIPTOR ? 1 : each.bytes);
  }
  for (int64_t i = 0; i < sites; i++) {
    const site &each = tables->sites[i];
    CHECK(each.samples == sums[i].samples && each.live_blocks == sums[i].live_blocks);
    CHECK(each.live == sums[i].live && each.reported_live == each.live && each.high >= each.live);
  }
  free(sums);
}

static void check() {
  take_checkpoint();
  check_heap(*tables);
  check_mappings(*tables);
  check_descriptors(*tables);
  check_sites();
}

static void run_round(Random &seeds, unsigned threads, long round_calls) {
  static Worker workers[MOST_THREADS];
  calls_each = round_calls / threads;
  calls += calls_each * threads;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, THREAD_STACK_BYTES);
  pthread_barrier_init(&barrier, nullptr, threads);
  for (unsigned i = 0; i < threads; i++) {
    workers[i] = {0, i, {seeds.below(SIZE_MAX)}};
    CHECK(HOOK(pthread_create)(&workers[i].thread, &attributes, work, &workers[i]) == 0);
  }
  for (unsigned i = 0; i < threads; i++) CHECK(HOOK(pthread_join)(workers[i].thread, nullptr) == 0);
  pthread_barrier_destroy(&barrier);
  check();
}

static void run_with_full_tables(Random &seeds, long round_calls) {
  run_round(seeds, MOST_THREADS, round_calls);
  CHECK(tables->header.slots_used == THREAD_SLOTS && tables->header.samples_dropped == 0);
  release_mappings();
  fill_samples();
  int64_t dropped = tables->header.samples_dropped;
  CHECK(dropped > 0);
  for (unsigned thread = 0; thread < MOST_THREADS; thread++) call_mappings(seeds, thread);
  check();
  run_round(seeds, FEW_THREADS, round_calls);
  release_heap();
  dropped = tables->header.samples_dropped;
  fill_mappings();
  CHECK(tables->header.samples_dropped > dropped);
  run_round(seeds, FEW_THREADS, round_calls / 2);
}

int main(int count, char **arguments) {
  CHECK(count >= 5);
  imitate(arguments[2]);
  Random seeds = {strtoull(arguments[3], nullptr, 10)};
  long round_calls = atol(arguments[4]) / ROUNDS;
  probe = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
  CHECK(probe);
  tables = HOOK_AS(shared * (*)(), "leakhunt_header")();
  CHECK(tables);
  start_mappings();
  check();
  for (int round = 0; round < ROUNDS; round++) run_round(seeds, FEW_THREADS, round_calls);
  CHECK(tables->header.samples_dropped == 0);
  if (count > 5) run_with_full_tables(seeds, round_calls);
  release_heap();
  release_mappings();
  check();
  printf("%ld %ld %ld %ld\n", calls, failures, tables->header.samples_taken,
         tables->header.samples_dropped);
}
