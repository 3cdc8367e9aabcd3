// Decides how often each class is sampled.
//
// Each window has a budget of stacks, shared evenly among the classes in use. A rare class is
// therefore traced in full and a busy one thinly. Classes that rise share a second, larger budget.
#include "probe.h"

enum {
  SAMPLED_CLASSES = CLASS_ANONYMOUS_MAPPING,
  ALWAYS_SAMPLED_BYTES = 64 << 10,
  // However busy a class is, a stack is taken for about every this many bytes.
  MOST_BYTES_PER_SAMPLE = 256 << 10,
  // The shares of a window's time that stacks may cost.
  THIN_PER_MILLE = 8,
  DENSE_PER_MILLE = 60,
  // Very short windows get this many all the same: a slow run beats one that shows nothing.
  LEAST_THIN_SAMPLES = 150,
  LEAST_DENSE_SAMPLES = 600,
  OPENING_QUOTA = 256,
  MEMORY_WINDOWS = 16,
  // Longer than this, a timed sample was pre-empted or met new code; neither will recur.
  PLAUSIBLE_COST_NS = 5000,
};

struct rate {
  uint32_t period, most_period;
  int64_t taken, quota;  // past its quota, a class is sampled half as often
  int64_t calls, expected_calls;
  int64_t history[MEMORY_WINDOWS];
  uint16_t highs, falls;  // a bit for each recent window
};

uint32_t thresholds[CLASS_COUNT];

static struct rate rates[SAMPLED_CLASSES];
static int64_t sample_cost_ns = 500;

static size_t least_bytes(unsigned size_class) {
  if (size_class >= CLASS_PYTHON_SMALL) return 16 * (size_class - CLASS_PYTHON_SMALL + 1);
  unsigned index = size_class % HEAP_CLASSES;
  if (index < 64) return index ? 16 * index : 8;
  return (size_t)(4 + index % 4) << (8 + (index - 64) / 4);
}

static void set_period(unsigned size_class, int64_t period) {
  struct rate *rate = &rates[size_class];
  if (period > rate->most_period) period = rate->most_period;
  STORE(rate->period, (uint32_t)period);
  STORE(rate->taken, 0);
  STORE(thresholds[size_class], UINT32_MAX / (uint32_t)period);
}

// Imports and setup are sampled by size alone: enough to say what holds their memory.
void start_rates(void) {
  for (unsigned size_class = 0; size_class < SAMPLED_CLASSES; size_class++) {
    size_t bytes = least_bytes(size_class);
    rates[size_class].most_period =
        bytes >= ALWAYS_SAMPLED_BYTES ? 1 : (uint32_t)(MOST_BYTES_PER_SAMPLE / bytes);
    rates[size_class].quota = INT64_MAX;
    set_period(size_class, INT64_MAX);
  }
  thresholds[CLASS_THREAD] = UINT32_MAX;
}

void stop_sampling(void) {
  for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++)
    STORE(thresholds[size_class], 0);
}

// Threads race here. That only blurs the moment at which a period changes.
uint32_t claim_sample(unsigned size_class) {
  struct rate *rate = &rates[size_class];
  uint32_t weight = LOAD(rate->period);
  STORE(rate->calls, LOAD(rate->calls) + weight);
  STORE(rate->taken, LOAD(rate->taken) + 1);
  if (LOAD(rate->taken) > LOAD(rate->quota) && LOAD(thresholds[CLASS_THREAD]))
    set_period(size_class, 2 * (int64_t)weight);
  return weight;
}

void note_sample_cost(int64_t cost_ns) {
  if (cost_ns > PLAUSIBLE_COST_NS) cost_ns = PLAUSIBLE_COST_NS;
  // The sample's release costs about a quarter as much again.
  STORE(sample_cost_ns, (LOAD(sample_cost_ns) * 31 + cost_ns * 5 / 4) / 32 + 1);
}

// A class that only ever goes up needs one new high; one that wobbles needs several.
static bool is_rising(struct rate *rate, int64_t blocks, uint32_t window) {
  int64_t recent_high = INT64_MIN;
  for (unsigned i = 0; i < MEMORY_WINDOWS; i++) {
    if (window == 0) rate->history[i] = blocks;
    if (rate->history[i] > recent_high) recent_high = rate->history[i];
  }
  int64_t previous = rate->history[(window + MEMORY_WINDOWS - 1) % MEMORY_WINDOWS];
  rate->highs = (uint16_t)(rate->highs << 1 | (blocks > recent_high));
  rate->falls = (uint16_t)(rate->falls << 1 | (blocks < previous));
  rate->history[window % MEMORY_WINDOWS] = blocks;
  return __builtin_popcount(rate->highs) >= (rate->falls ? 3 : 1);
}

// The most samples that any one class may have, if quiet classes pass on what they do not need.
static int64_t fair_share(const bool *rising, bool wanted, int64_t budget) {
  enum { ROUNDS = 6 };
  int64_t share = 0;
  for (int round = 0; round < ROUNDS; round++) {
    int64_t left = budget, hungry = 0;
    for (unsigned size_class = 0; size_class < SAMPLED_CLASSES; size_class++) {
      int64_t calls = rates[size_class].expected_calls;
      if (rising[size_class] != wanted) continue;
      if (calls > share)
        hungry++;
      else
        left -= calls;
    }
    if (!hungry) return budget;
    share = left / hungry;
  }
  return share > 1 ? share : 1;
}

static int64_t budget_of(int64_t window_ns, int per_mille, int64_t least) {
  int64_t budget = window_ns / 1000 * per_mille / LOAD(sample_cost_ns);
  return budget > least ? budget : least;
}

bool plan_next_window(const struct count *totals, int64_t window_ns) {
  static uint32_t window;
  bool rising[SAMPLED_CLASSES], dense = false;
  for (unsigned size_class = 0; size_class < SAMPLED_CLASSES; size_class++) {
    struct rate *rate = &rates[size_class];
    int64_t calls = window ? LOAD(rate->calls) : 0;  // setup says nothing about the loop
    STORE(rate->calls, 0);
    rate->expected_calls = window > 1 ? (rate->expected_calls + calls) / 2 : calls;
    rising[size_class] = is_rising(rate, totals[size_class].blocks, window);
  }
  int64_t thin = fair_share(rising, false, budget_of(window_ns, THIN_PER_MILLE, LEAST_THIN_SAMPLES));
  int64_t full = fair_share(rising, true, budget_of(window_ns, DENSE_PER_MILLE, LEAST_DENSE_SAMPLES));
  for (unsigned size_class = 0; size_class < SAMPLED_CLASSES; size_class++) {
    struct rate *rate = &rates[size_class];
    int64_t share = rising[size_class] && full > thin ? full : thin;
    STORE(rate->quota, window ? 2 * share + 32 : OPENING_QUOTA);
    set_period(size_class, rate->expected_calls / (share + 1) + 1);
    dense |= rising[size_class] && rate->expected_calls > thin;
  }
  window++;
  return dense;
}
