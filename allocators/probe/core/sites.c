// Keeps the sites: distinct stacks, each journalled once, with what is live there now.
//
// Most stacks only ever make temporaries. Whenever the sites have doubled, a sweep gives back those
// that hold nothing, so the table grows with what the program keeps and not with what it runs.
#include <string.h>

#include "probe.h"

enum {
  INDEX_SLOTS = 1 << 17,
  SPARE_STACKS = 32,
  // A compiler or an import may keep blocks from tens of thousands of stacks. So a window may take
  // only a part of the room that is left. Then its new stacks lose their outer native frames, and
  // each further eighth of its allowance halves its samples.
  WINDOW_DIVISOR = 16,
  HALVINGS_PER_ALLOWANCE = 8,
  SHORT_NATIVE_DEPTH = 6,
  FIRST_SWEEP_SITES = 2048,
  // The judge may want the history of a site that has ever held this much.
  NOTABLE_BYTES = 16 << 10,
  LONGEST_IDLE_TICKS = 600000 * MS / TICK_NS,  // in a recording that has no end
  GLIBC_MMAP_THRESHOLD_BYTES = 128 << 10,
  END_OF_CHANGED = SITE_CAPACITY,
  // Room is kept for an empty stack in each domain and stage, a JVM's own or not. A pool's blocks
  // and its own blocks and mappings have theirs too.
  EMPTY_STACK_SITES = (2 * DOMAIN_POOL + 3 * POOL_CAPACITY) * STAGE_CAPACITY,
  MOST_STACKS = SITE_CAPACITY - EMPTY_STACK_SITES,
};

static uint16_t *site_index;  // a site's place plus one, or 0
static int32_t in_use, sweep_at, short_from, allowance;
static uint32_t first_changed, first_maybe_free;

void start_sites(void) {
  site_index = reserve_table(INDEX_SLOTS * sizeof *site_index);
  in_use = first_maybe_free = 0;
  sweep_at = FIRST_SWEEP_SITES;
  short_from = allowance = SITE_CAPACITY / 4;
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
  return (stack->is_jvms_own ? mix(hash, JVMS_OWN_FRAME) : hash) | 1ull << 63;
}

// Python frames go where their evaluation loop lies on the native stack. That needs no
// symbols, and an incomplete walk of either kind still leaves the other whole.
static void journal_site(const struct site *site, const struct stack *stack) {
  static uint64_t words[4 + NATIVE_DEPTH + PYTHON_DEPTH + JAVA_DEPTH];
  words[0] = site->id, words[1] = site->domain, words[2] = site->stage;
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

// Says whether the site holds nothing, and has nothing to tell the supervisor either.
static bool is_spent(const struct site *site) {
  const struct header *header = &shared->header;
  bool is_of_heap = site->domain <= DOMAIN_PYTHON || site->domain >= DOMAIN_JAVA;
  bool held_at_peak = site->peak_serial == header->peak_serial && site->live_at_peak;
  if (!is_of_heap || site->samples || site->collected || held_at_peak) return false;
  // Recent sites stay, since a program that frees all as it ends is judged as it was just before.
  int64_t idle_from = header->started / 4 * 3;
  if (policy.is_monitored && idle_from < header->started - LONGEST_IDLE_TICKS)
    idle_from = header->started - LONGEST_IDLE_TICKS;
  bool is_long_idle = header->phase == RUNNING && site->touched_iteration < idle_from;
  return !site->was_reported ||
         (is_long_idle && !site->reported_live && site->high < NOTABLE_BYTES);
}

// A stack that has come again since the last sweep stays, or it would be journalled over and over.
static void sweep(void) {
  int32_t before = in_use;
  memset(site_index, 0, INDEX_SLOTS * sizeof *site_index);
  for (uint32_t place = 0; place < shared->header.sites_used; place++) {
    struct site *site = &shared->sites[place];
    if (site->hash && !site->was_met_again && is_spent(site)) {
      site->hash = 0;
      STORE(in_use, in_use - 1);
    }
    site->was_met_again = false;
    if (site->hash) *index_slot(site->hash) = (uint16_t)(place + 1);
  }
  // Sweeping older sites must not enlarge this window's allowance.
  if (in_use + allowance < short_from) STORE(short_from, in_use + allowance);
  first_maybe_free = 0;
  sweep_at = 2 * in_use > before ? 2 * in_use : before;
}

static struct site *free_place(void) {
  struct header *header = &shared->header;
  while (first_maybe_free < header->sites_used && shared->sites[first_maybe_free].hash)
    first_maybe_free++;
  if (first_maybe_free < header->sites_used) {
    shared->sites[first_maybe_free].id += 1u << SITE_ID_SHIFT;
  } else {
    grow_table(shared->sites, sizeof *shared->sites, ++header->sites_used, &header->sites_in_file);
    shared->sites[first_maybe_free].id = first_maybe_free;
  }
  return &shared->sites[first_maybe_free];
}

// Sweeps when the sites have doubled, and before a window's allowance is taken to be spent.
static void sweep_if_due(void) {
  PER_PROCESS static int32_t met_since_sweep;
  bool is_crowded = in_use >= short_from && met_since_sweep > in_use / WINDOW_DIVISOR;
  met_since_sweep++;
  if (in_use < sweep_at && !is_crowded) return;
  met_since_sweep = 0;
  sweep();
}

static uint32_t intern_stack(struct stack *stack, uint64_t hash, enum domain domain,
                             uint8_t stage) {
  if (!*index_slot(hash)) sweep_if_due();
  uint16_t *slot = index_slot(hash);
  if (!*slot && in_use >= short_from && stack->native_depth > SHORT_NATIVE_DEPTH) {
    stack->native_depth = SHORT_NATIVE_DEPTH;
    slot = index_slot(hash = hash_stack(stack, domain, stage));
  }
  if (!*slot && (in_use >= MOST_STACKS || is_journal_crowded())) {
    stack->native_depth = stack->python_depth = stack->java_depth = 0;
    shared->header.stacks_dropped += LOAD(shared->header.started) > 0;
    slot = index_slot(hash = hash_stack(stack, domain, stage));
  }
  if (*slot) {
    shared->sites[*slot - 1].was_met_again = true;
    return shared->sites[*slot - 1].id;
  }
  struct site *site = free_place();
  // Its place may still be on the list of those that changed.
  *site = (struct site){.hash = hash,
                        .id = site->id,
                        .next_changed = site->next_changed,
                        .changed = site->changed,
                        .domain = (uint8_t)domain,
                        .stage = stage};
  *slot = (uint16_t)(place_of_site(site->id) + 1);
  STORE(in_use, in_use + 1);
  journal_site(site, stack);
  return site->id;
}

uint32_t halvings_for_room(void) {
  int32_t excess = LOAD(in_use) - LOAD(short_from);
  return excess > 0 ? (uint32_t)(excess * HALVINGS_PER_ALLOWANCE / LOAD(allowance)) : 0;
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

static void mark_changed(struct site *site) {
  if (site->changed) return;
  site->changed = true;
  site->next_changed = first_changed;
  first_changed = place_of_site(site->id);
}

void change_site(uint32_t id, int64_t amount, int64_t blocks) {
  struct site *site = site_of(id);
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
  mark_changed(site);
}

void note_death(const struct sample *sample) {
  struct site *site = site_of(sample->site);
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
  int32_t room = in_use < MOST_STACKS ? MOST_STACKS - in_use : 0;
  STORE(allowance, room / WINDOW_DIVISOR + 1);
  STORE(short_from, in_use + allowance);
}

// Journals the levels that changed since the last report, so temporaries cost nothing here.
void journal_site_levels(void) {
  allow_new_sites();
  while (first_changed != END_OF_CHANGED) {
    if (is_journal_crowded()) {
      flush_journal();
      continue;
    }
    struct site *site = &shared->sites[first_changed];
    int64_t floor = site->floor < site->live ? site->floor : site->live;
    if (site->live != site->reported_live || floor != site->live) {
      struct site_level level = {site->id, site->live, site->live_blocks, floor,
                                 site->high_iteration};
      begin_record(RECORD_SITE_LEVEL, sizeof level);
      journal_bytes(&level, sizeof level);
      site->was_reported = true;
    }
    site->reported_live = site->floor = site->live;
    site->changed = false;
    first_changed = site->next_changed;
  }
}
