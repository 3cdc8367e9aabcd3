// Decides which allocations get a stack, in two steps.
//
// First by size class, which costs the hot path one comparison. Those that pass get a look: a few
// nanoseconds to tell their caller, roughly, from its return address and depth. Then by caller.
// At each step a window's budget is shared evenly, so what is rare is traced in full and what is
// busy thinly. A leak of one block in hundreds of iterations is thereby caught every time, even
// in a class that the runtime churns. Classes that rise, and callers whose samples survive, have
// larger budgets of their own. A sample's weight is the product of its two periods.
#include <stdlib.h>

#include "probe.h"

enum tier { QUIET, RISING, SURVIVING, SURVIVING_LARGE, TIERS };

enum {
  // A runtime has thousands of callers of small blocks. Those of large ones, which lose far more
  // with each, share neither an entry nor, if their samples survive, a budget with them.
  LARGE_BYTES = 1024,
  SMALL_CALLER_BITS = 13,
  LARGE_CALLER_BITS = 11,
  FIRST_LARGE_CALLER = 1 << SMALL_CALLER_BITS,
  CALLERS = FIRST_LARGE_CALLER + (1 << LARGE_CALLER_BITS),
  // However busy a class is, a stack is taken for about every this many bytes.
  MOST_BYTES_PER_SAMPLE = 256 << 10,
  MONITORED_BYTES_PER_SAMPLE = 32 << 20,
  MOST_MONITORED_WEIGHT = 1 << 15,
  // A monitor has these parts of each budget, while it traces growth and while all is level.
  TRACING_DIVISOR = 6,
  LEVEL_DIVISOR = 20,
  MEMORY_WINDOWS = 16,
  SWING_BLOCKS = 64,
  LOOKS_PER_STACK = 24,  // as costs go
  // A timed sample that took this many times the usual was pre-empted, or met new code.
  OUTLIER_FACTOR = 6,
  // Tracing counts as dense when it is planned to cost more than this share of the time.
  DENSE_PER_MILLE = 15,
  // Once a window has taken this many times its budget, only rare callers keep their period.
  OVERSPENT_FACTOR = 2,
  OVERSPENT_QUOTA = 2,
};

#define FOR_EACH_BLOCK_CLASS(size_class)                                \
  for (unsigned size_class = 0; size_class < CLASS_COUNT; size_class++) \
    if (is_block_class(size_class))

// It is a share of the window's time, with a minimum: a slow run beats one that shows nothing.
struct budget {
  int per_mille, least;
};
static const struct budget look_budgets[TIERS] = {{2, 600}, {30, 20000}};
static const struct budget stack_budgets[TIERS] = {{3, 60}, {12, 300}, {25, 600}, {5, 300}};

struct rate {
  uint32_t period;
  uint32_t taken, quota;  // past its quota, it is sampled half as often
  uint32_t tier;
  int64_t calls, expected_calls;
};

struct class_state {
  uint32_t most_weight;
  uint16_t highs, falls;  // a bit for each recent window
  int64_t last_high_iteration, history[MEMORY_WINDOWS];
};

// Callers that hash alike share an entry. That costs precision, and biases nothing.
struct caller_state {
  int64_t last_high_iteration;
  int32_t live, high;
  uint16_t highs, size_class;
};

uint32_t thresholds[CLASS_COUNT];

// Hooks read these without the lock, so a new recording must not blank them.
PER_PROCESS static struct rate class_rates[CLASS_COUNT], *caller_rates;
PER_PROCESS static struct class_state classes[CLASS_COUNT];
static struct caller_state *callers;
PER_PROCESS static bool is_active[CALLERS];  // spares each checkpoint a walk over the whole table
PER_RECORDING static uint32_t window;
PER_PROCESS static uint32_t opening_quota;
PER_PROCESS static struct rate all_callers;
static int64_t stack_cost_ns = 500;

static size_t least_bytes(unsigned size_class) {
  if (size_class >= CLASS_POOL) size_class -= CLASS_POOL;
  if (size_class >= CLASS_PYTHON_SMALL) return 16 * (size_class - CLASS_PYTHON_SMALL + 1);
  unsigned index = size_class % HEAP_CLASSES;
  if (index < 64) return index ? 16 * index : 8;
  return (size_t)(4 + index % 4) << (8 + (index - 64) / 4);
}

static void set_period(struct rate *rate, int64_t period) {
  STORE(rate->period, (uint32_t)(period < MOST_BYTES_PER_SAMPLE ? period : MOST_BYTES_PER_SAMPLE));
  STORE(rate->taken, 0);
}

static void set_class_period(unsigned size_class, int64_t period) {
  uint32_t most = classes[size_class].most_weight;
  set_period(&class_rates[size_class], period < most ? period : most);
  STORE(thresholds[size_class], UINT32_MAX / LOAD(class_rates[size_class].period));
}

static uint32_t most_monitored_weight(size_t bytes) {
  size_t weight = MONITORED_BYTES_PER_SAMPLE / bytes ?: 1;
  return weight < MOST_MONITORED_WEIGHT ? (uint32_t)weight : MOST_MONITORED_WEIGHT;
}

// Imports and setup are sampled by size alone: enough to say what holds their memory.
void start_rates(void) {
  caller_rates = reserve_table(CALLERS * sizeof *caller_rates);
  callers = reserve_table(CALLERS * sizeof *callers);
  // Our own stress tests take stacks everywhere and at all times, whatever that costs.
  const char *forced = getenv("_LEAKHUNT_STACK_EVERY");
  uint32_t forced_weight = forced ? (uint32_t)strtoul(forced, NULL, 10) : 0;
  is_tracing_forced = forced_weight;
  FOR_EACH_BLOCK_CLASS(size_class) {
    size_t bytes = least_bytes(size_class);
    classes[size_class].most_weight =
        bytes >= ALWAYS_SAMPLED_BYTES ? 1 : (uint32_t)(MOST_BYTES_PER_SAMPLE / bytes);
    if (policy.is_monitored) classes[size_class].most_weight = most_monitored_weight(bytes);
    if (forced_weight && classes[size_class].most_weight > forced_weight)
      classes[size_class].most_weight = forced_weight;
    class_rates[size_class].quota = UINT32_MAX;
    set_class_period(size_class, INT64_MAX);
  }
  all_callers.quota = opening_quota = thresholds[CLASS_THREAD] = UINT32_MAX;
}

void stop_sampling(void) {
  for (unsigned size_class = CLASS_COUNT; size_class--;) STORE(thresholds[size_class], 0);
}

void resume_sampling(void) { STORE(thresholds[CLASS_THREAD], UINT32_MAX); }

void sample_evenly(const uint32_t *periods) {
  FOR_EACH_BLOCK_CLASS(size_class)
  periods[size_class] ? set_class_period(size_class, periods[size_class])
                      : (void)STORE(thresholds[size_class], 0);
  resume_sampling();
}

// Threads race here and below. That only blurs the moment at which a period changes.
static bool exceeds_quota(struct rate *rate, uint32_t quota) {
  STORE(rate->taken, LOAD(rate->taken) + 1);
  return LOAD(rate->taken) > quota;
}

void consider_sample(void *block, size_t bytes, unsigned size_class, uintptr_t call_point) {
  struct rate *rate = &class_rates[size_class];
  uint32_t weight = LOAD(rate->period), most = classes[size_class].most_weight;
  if (UNLIKELY(LOAD(is_in_trials)))
    return take_sample((uintptr_t)block, bytes, size_class, weight, NO_CALLER);
  STORE(rate->calls, LOAD(rate->calls) + weight);
  if (exceeds_quota(rate, LOAD(rate->quota)) && is_sampling())
    set_class_period(size_class, 2 * (int64_t)weight);

  // A thread's own data lies at a fixed distance from its stack, so this is the call's depth.
  uintptr_t depth = (uintptr_t)&self - (uintptr_t)__builtin_frame_address(0);
  uint64_t hash = (call_point ^ depth << 24 ^ (uint64_t)size_class << 52) * 0x9e3779b97f4a7c15ull;
  uint16_t caller =
      (uint16_t)(bytes < LARGE_BYTES ? hash >> (64 - SMALL_CALLER_BITS)
                                     : FIRST_LARGE_CALLER + (hash >> (64 - LARGE_CALLER_BITS)));
  rate = &caller_rates[caller];
  if (!LOAD(rate->calls)) STORE(is_active[caller], true);
  STORE(rate->calls, LOAD(rate->calls) + weight);
  uint32_t period = LOAD(rate->period) / weight;
  if ((uint64_t)period * weight > most) period = most / weight;
  if (period > 1 && (uint64_t)next_random(&self.random) * period >> 32) return;
  if (period > 1) weight *= period;
  STORE(callers[caller].size_class, (uint16_t)size_class);
  // The spare quotas of thousands of callers would add up to many times the budget.
  bool is_overspent = exceeds_quota(&all_callers, LOAD(all_callers.quota));
  uint32_t quota = is_overspent ? OVERSPENT_QUOTA : LOAD(rate->quota) ?: LOAD(opening_quota);
  if (exceeds_quota(rate, quota)) set_period(rate, 2 * (int64_t)weight);
  take_sample((uintptr_t)block, bytes, size_class, weight, caller);
}

void note_caller_samples(uint16_t caller, int change) {
  if (caller != NO_CALLER) callers[caller].live += change;
}

void note_sample_cost(int64_t cost_ns) {
  if (cost_ns > OUTLIER_FACTOR * LOAD(stack_cost_ns))
    cost_ns = OUTLIER_FACTOR * LOAD(stack_cost_ns);
  // The sample's release costs about a quarter as much again.
  STORE(stack_cost_ns, (LOAD(stack_cost_ns) * 31 + cost_ns * 5 / 4) / 32 + 1);
}

// Warm-up's rises are soon forgotten: the windows then are short, and the later ones are not.
static bool is_recent(int64_t *last_high_iteration, bool is_high, int64_t iteration) {
  if (is_high) *last_high_iteration = iteration;
  return iteration <= 2 * *last_high_iteration;
}

// A class that only ever goes up needs two new highs; one that wobbles needs three.
static bool is_rising(struct class_state *state, int64_t blocks, int64_t iteration) {
  int64_t recent_high = INT64_MIN, recent_low = INT64_MAX;
  for (unsigned i = 0; i < MEMORY_WINDOWS; i++) {
    if (window == 0) state->history[i] = blocks;
    if (state->history[i] > recent_high) recent_high = state->history[i];
    if (state->history[i] < recent_low) recent_low = state->history[i];
  }
  int64_t previous = state->history[(window + MEMORY_WINDOWS - 1) % MEMORY_WINDOWS];
  state->highs = (uint16_t)(state->highs << 1 | (blocks > recent_high));
  state->falls = (uint16_t)(state->falls << 1 | (blocks < previous));
  state->history[window % MEMORY_WINDOWS] = blocks;
  // A count that swings this far could hide a leak, so only samples can vouch for the class.
  bool swings = window > MEMORY_WINDOWS && state->falls && recent_high - recent_low >= SWING_BLOCKS;
  if (swings) return true;
  return is_recent(&state->last_high_iteration, state->highs & 1, iteration) &&
         __builtin_popcount(state->highs) >= (state->falls ? 3 : 2);
}

static bool is_surviving(struct caller_state *state, int64_t iteration) {
  state->highs = (uint16_t)(state->highs << 1 | (window && state->live > state->high));
  if (state->live > state->high) state->high = state->live;
  return is_recent(&state->last_high_iteration, state->highs & 1, iteration) && state->highs;
}

int64_t count_window_allocations(void) {
  int64_t calls = 0;
  FOR_EACH_BLOCK_CLASS(size_class)
  calls += LOAD(class_rates[size_class].calls);
  return calls;
}

static void update_forecast(struct rate *rate) {
  int64_t calls = window ? LOAD(rate->calls) : 0;  // setup says nothing about the loop
  STORE(rate->calls, 0);
  rate->expected_calls = (rate->expected_calls + calls) / 2;
  if (calls > rate->expected_calls) rate->expected_calls = calls;
}

static int64_t count_affordable(struct budget budget, int64_t window_ns, int64_t cost_ns) {
  int64_t count = window_ns / 1000 * budget.per_mille / cost_ns;
  if (count < budget.least) count = budget.least;
  return policy.is_monitored ? count / (is_tracing() ? TRACING_DIVISOR : LEVEL_DIVISOR) : count;
}

// Sets the most samples that any one member of each tier may take, given that quiet members pass on
// what they do not need. Returns the time that this is expected to cost.
static int64_t share_out(struct rate *const *members, size_t count, const struct budget *budgets,
                         int64_t window_ns, int64_t cost_ns, int64_t *shares) {
  enum { ROUNDS = 5 };
  int64_t spent = 0;
  for (int round = 0; round < ROUNDS; round++) {
    int64_t satisfied[TIERS] = {0}, hungry[TIERS] = {0};
    for (size_t i = 0; i < count; i++) {
      if (members[i]->expected_calls > shares[members[i]->tier])
        hungry[members[i]->tier]++;
      else
        satisfied[members[i]->tier] += members[i]->expected_calls;
    }
    spent = 0;
    for (int tier = 0; tier < TIERS; tier++) {
      int64_t budget = count_affordable(budgets[tier], window_ns, cost_ns);
      int64_t share = hungry[tier] ? (budget - satisfied[tier]) / hungry[tier] : budget;
      if (share > shares[tier]) shares[tier] = share;
      spent += hungry[tier] ? budget : satisfied[tier];
    }
  }
  for (int tier = 1; tier < TIERS; tier++)
    if (shares[tier] < shares[tier - 1]) shares[tier] = shares[tier - 1];
  return spent * cost_ns;
}

static int64_t period_for(struct rate *rate, const int64_t *shares) {
  enum { SPARE_QUOTA = 16, MOST_QUOTA = 1 << 30 };
  int64_t share = shares[rate->tier];
  STORE(rate->quota, (uint32_t)(share < MOST_QUOTA ? 2 * share + SPARE_QUOTA : MOST_QUOTA));
  // Where less than one is its share, the period goes on growing with the calls.
  return share ? rate->expected_calls / (share + 1) + 1 : 2 * rate->expected_calls + 1;
}

// Plans the next window's sampling, and returns whether it is dense. The lock must be held.
bool plan_next_window(const struct checkpoint *checkpoint, int64_t window_ns) {
  enum { FIRST_QUOTA = 128 };
  static struct rate *members[CALLERS];
  int64_t look_shares[TIERS] = {0}, stack_shares[TIERS] = {0};
  size_t count = 0;
  FOR_EACH_BLOCK_CLASS(size_class) {
    struct rate *rate = members[count++] = &class_rates[size_class];
    update_forecast(rate);
    int64_t blocks = checkpoint->totals[size_class].blocks;
    rate->tier = is_rising(&classes[size_class], blocks, checkpoint->iteration) ? RISING : QUIET;
  }
  int64_t look_ns = LOAD(stack_cost_ns) / LOOKS_PER_STACK + 1;
  int64_t cost_ns = share_out(members, count, look_budgets, window_ns, look_ns, look_shares);
  FOR_EACH_BLOCK_CLASS(size_class)
  set_class_period(size_class, period_for(&class_rates[size_class], look_shares));

  count = 0;
  for (size_t caller = 0; caller < CALLERS; caller++) {
    struct rate *rate = &caller_rates[caller];
    if (!LOAD(is_active[caller])) continue;
    update_forecast(rate);
    bool survives = is_surviving(&callers[caller], checkpoint->iteration);
    rate->tier = class_rates[LOAD(callers[caller].size_class)].tier;
    if (survives) rate->tier = caller < FIRST_LARGE_CALLER ? SURVIVING : SURVIVING_LARGE;
    if (rate->expected_calls) {
      members[count++] = rate;
    } else {  // it has fallen silent, and starts afresh if it returns
      STORE(is_active[caller], false);
      STORE(rate->quota, 0);
      set_period(rate, 0);
    }
  }
  cost_ns += share_out(members, count, stack_budgets, window_ns, LOAD(stack_cost_ns), stack_shares);
  for (size_t i = 0; i < count; i++) set_period(members[i], period_for(members[i], stack_shares));
  int64_t affordable = 0;
  for (int tier = 0; tier < TIERS; tier++)
    affordable += count_affordable(stack_budgets[tier], window_ns, LOAD(stack_cost_ns));
  STORE(all_callers.quota, (uint32_t)(OVERSPENT_FACTOR * affordable));
  STORE(all_callers.taken, 0);
  STORE(opening_quota, FIRST_QUOTA);
  window++;
  return cost_ns > window_ns / 1000 * DENSE_PER_MILLE;
}
