// Keeps the sites: distinct stacks, each journalled once, with what is live there now.
#include "probe.h"

enum {
  INDEX_SLOTS = 1 << 17,
  SPARE_STACKS = 32,
  // An import in mid-run makes tens of thousands of stacks, once. So a window may take only a
  // part of the room that is left; then its new stacks are cut short, and then left empty.
  WINDOW_DIVISOR = 8,
  SHORT_NATIVE_DEPTH = 6,
  SHORT_PYTHON_DEPTH = 2,
  SHORT_JAVA_DEPTH = 6,
  GLIBC_MMAP_THRESHOLD_BYTES = 128 << 10,
  END_OF_CHANGED = SITE_CAPACITY,
  // Room is kept for an empty stack in each domain and stage, a JVM's own or not. A pool's blocks
  // and its own blocks and mappings have theirs too.
  EMPTY_STACK_SITES = (2 * DOMAIN_POOL + 3 * POOL_CAPACITY) * STAGE_CAPACITY,
};

static uint16_t *site_index;  // a site's number plus one, or 0
static int64_t short_from, empty_from;
static uint32_t first_changed;

void start_sites(void) {
  site_index = reserve_table(INDEX_SLOTS * sizeof *site_index);
  short_from = SITE_CAPACITY / 4;
  empty_from = SITE_CAPACITY / 3;
  first_changed = END_OF_CHANGED;
}

// Interpreter frames are never shown. Those below the innermost Python frame still count,
// since they tell a list's growing array from the objects made on the same line.
static uint64_t hash_stack(const struct stack *stack, enum domain domain, uint8_t stage) {
  uint64_t hash = mix(domain | (uint64_t)stack->pool << 32, stage + 256u);
  uint32_t python_height = stack->python_depth ? stack->python[0].stack_height : UINT32_MAX;
  for (unsigned i = 0; i < stack->native_depth; i++) {
    const struct native_frame *frame = &stack->native[i];
    if (!frame->in_interpreter || frame->stack_height <= python_height)
      hash = mix(hash, frame->address ^ (uint64_t)frame->module << MODULE_SHIFT);
  }
  for (unsigned i = 0; i < stack->python_depth; i++)
    hash = mix(hash, python_frame_id(&stack->python[i]));
  for (unsigned i = 0; i < stack->java_depth; i++) hash = mix(hash, java_frame_id(&stack->java[i]));
  return stack->is_jvms_own ? mix(hash, JVMS_OWN_FRAME) : hash;
}

// Python frames go where their evaluation loop lies on the native stack. That needs no
// symbols, and an incomplete walk of either kind still leaves the other whole.
static void journal_site(uint32_t site, const struct stack *stack) {
  static uint64_t words[4 + NATIVE_DEPTH + PYTHON_DEPTH + JAVA_DEPTH];
  words[0] = site, words[1] = shared->sites[site].domain, words[2] = shared->sites[site].stage;
  words[3] = stack->pool;
  unsigned count = 4, native = 0, python = 0;
  while (native < stack->native_depth || python < stack->python_depth) {
    bool python_next = native == stack->native_depth ||
                       (python < stack->python_depth &&
                        stack->python[python].stack_height < stack->native[native].stack_height);
    if (python_next) {
      journal_python_frame(&stack->python[python]);
      words[count++] = python_frame_id(&stack->python[python++]);
    } else if (!stack->native[native++].in_interpreter || !stack->python_depth) {
      words[count++] = encode_native_frame(&stack->native[native - 1]);
    }
  }
  for (unsigned i = 0; i < stack->java_depth; i++) words[count++] = java_frame_id(&stack->java[i]);
  if (stack->java_depth) queue_java_names(stack);
  if (stack->is_jvms_own) words[count++] = JVMS_OWN_FRAME;
  begin_record(RECORD_SITE, count * sizeof *words);
  journal_bytes(words, count * sizeof *words);
}

static uint16_t *index_slot(uint64_t hash) {
  size_t slot = hash % INDEX_SLOTS;
  while (site_index[slot] && shared->sites[site_index[slot] - 1].hash != hash)
    slot = (slot + 1) % INDEX_SLOTS;
  return &site_index[slot];
}

static uint32_t intern_stack(struct stack *stack, uint64_t hash, enum domain domain,
                             uint8_t stage) {
  uint16_t *slot = index_slot(hash);
  if (!*slot && shared->header.sites_used >= short_from) {
    if (stack->native_depth > SHORT_NATIVE_DEPTH) stack->native_depth = SHORT_NATIVE_DEPTH;
    if (stack->python_depth > SHORT_PYTHON_DEPTH) stack->python_depth = SHORT_PYTHON_DEPTH;
    if (stack->java_depth > SHORT_JAVA_DEPTH) stack->java_depth = SHORT_JAVA_DEPTH;
    slot = index_slot(hash = hash_stack(stack, domain, stage));
  }
  if (!*slot && shared->header.sites_used >= empty_from) {
    stack->native_depth = stack->python_depth = stack->java_depth = 0;
    shared->header.stacks_dropped += LOAD(shared->header.started) > 0;
    slot = index_slot(hash = hash_stack(stack, domain, stage));
  }
  if (*slot) return *slot - 1u;
  uint32_t site = (uint32_t)shared->header.sites_used++;
  shared->sites[site] = (struct site){.hash = hash, .domain = (uint8_t)domain, .stage = stage};
  *slot = (uint16_t)(site + 1);
  journal_site(site, stack);
  return site;
}

uint32_t site_of_stack(struct stack *stack, enum domain domain, uint8_t stage) {
  return intern_stack(stack, hash_stack(stack, domain, stage), domain, stage);
}

uint32_t site_without_stack(enum domain domain) {
  static struct stack empty;
  return site_of_stack(&empty, domain, current_stage());
}

// A thread that runs many tasks is in no stage of its own.
static uint8_t stage_under(const struct label *label) {
  if (self.has_stage && !self.marks_tasks) return self.stage;
  return label->has_stage || self.marks_tasks ? label->stage : current_stage();
}

static uint32_t take_stack(struct stack *stack, enum domain domain) {
  // The stack is taken before the lock: the unwinder may need the loader's.
  stack->has_pool_frame = !self.pool_frame;
  unwind_native(stack);
  begin_python_walk(stack);
  stack->java_depth = stack->is_jvms_own = 0;
  if (UNLIKELY(has_jvm())) add_java_frames(stack, domain);
  bool is_pools_own = (domain == DOMAIN_NATIVE || domain == DOMAIN_MMAP) && stack->has_pool_frame;
  stack->pool = (domain == DOMAIN_POOL || is_pools_own) && !stack->is_jvms_own ? self.pool : 0;
  uint8_t stage = stage_under(&stack->label);
  self.route = stack->label.route;
  self.request = stack->label.request;
  uint64_t hash = hash_stack(stack, domain, stage);
  lock_tables();
  uint32_t site = intern_stack(stack, hash, domain, stage);
  end_python_walk();
  return site;
}

__attribute__((noinline)) static uint32_t take_stack_in_place(enum domain domain) {
  struct stack stack;
  return take_stack(&stack, domain);
}

// Takes the stack, in a spare buffer if the caller's own stack may have no room for the frames.
uint32_t lock_and_find_site(enum domain domain) {
  static struct stack spares[SPARE_STACKS];
  PER_PROCESS static bool is_taken[SPARE_STACKS];
  if (LIKELY(is_stack_roomy())) return take_stack_in_place(domain);
  unsigned spare = 0;
  for (unsigned turn = 0; __atomic_exchange_n(&is_taken[spare], true, __ATOMIC_ACQUIRE);)
    if (!(spare = (spare + 1) % SPARE_STACKS)) let_others_run(turn++);
  uint32_t site = take_stack(&spares[spare], domain);
  STORE_RELEASE(is_taken[spare], false);
  return site;
}

static void mark_changed(uint32_t index) {
  struct site *site = &shared->sites[index];
  if (site->changed) return;
  site->changed = true;
  site->next_changed = first_changed;
  first_changed = index;
}

void change_site(uint32_t index, int64_t amount, int64_t blocks) {
  struct site *site = &shared->sites[index];
  int64_t iteration = LOAD(shared->header.started) - 1;
  if (site->domain < DOMAIN_FD) note_sampled_bytes(amount);
  if (site->peak_serial != shared->header.peak_serial) {
    site->peak_serial = (uint32_t)shared->header.peak_serial;
    site->live_at_peak = site->live;
  }
  // The floor looks between iterations only: within one, every realloc passes through zero.
  if (site->touched_iteration != iteration && site->live < site->floor) site->floor = site->live;
  site->touched_iteration = iteration;
  site->live += amount;
  site->live_blocks += blocks;
  if (site->live > site->high) {
    site->high = site->live;
    site->high_iteration = iteration;
  }
  mark_changed(index);
}

void note_death(const struct sample *sample) {
  struct site *site = &shared->sites[sample->site];
  int64_t age = LOAD(shared->header.started) - 1 - sample->iteration;
  if (age > site->oldest_death) site->oldest_death = age;
  int64_t bytes = (int64_t)sample->bytes * sample->weight;
  if (self.is_collecting && sample->iteration >= 0) {
    site->collected += bytes;
    shared->header.collected_bytes += bytes;
  }
  if (sample->size_class >= CLASS_PYTHON_SMALL) return;
  shared->header.released_bytes += bytes;
  if (sample->bytes >= GLIBC_MMAP_THRESHOLD_BYTES) shared->header.released_large_bytes += bytes;
}

// Gives the next window, or the next trial, its part of the room that is left.
void allow_new_sites(void) {
  int64_t allowance =
      (SITE_CAPACITY - EMPTY_STACK_SITES - shared->header.sites_used) / WINDOW_DIVISOR;
  short_from = shared->header.sites_used + allowance;
  empty_from = short_from + allowance / 4;
}

// Journals the levels that changed since the last report, so temporaries cost nothing here.
void journal_site_levels(void) {
  allow_new_sites();
  while (first_changed != END_OF_CHANGED) {
    uint32_t index = first_changed;
    struct site *site = &shared->sites[index];
    int64_t floor = site->floor < site->live ? site->floor : site->live;
    if (site->live != site->reported_live || floor != site->live) {
      struct site_level level = {index, site->live, site->live_blocks, floor, site->high_iteration};
      begin_record(RECORD_SITE_LEVEL, sizeof level);
      journal_bytes(&level, sizeof level);
    }
    site->reported_live = site->floor = site->live;
    site->changed = false;
    first_changed = site->next_changed;
  }
}
