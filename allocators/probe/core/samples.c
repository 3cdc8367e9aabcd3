// The table of live samples: a pool of entries, chained by address.
//
// Chains need no tombstones, so the table is as fast after a day as after a second.
#include <errno.h>

#include "probe.h"

enum {
  BUCKET_BITS = 18,
  SPINS_BEFORE_YIELD = 200,
  COST_MEASURED_EVERY = 16,
  // Each time a site gains this many live samples, its further ones are thinned by half, so
  // a leak fills the table with the logarithm of its size.
  SAMPLES_PER_HALVING = 2048,
  SAMPLES_PER_BURST_HALVING = 3072,
  MOST_HALVINGS = 16,  // any more could overflow a weight
  NEVER_THINNED_BYTES = 1 << 20,
};

uint8_t sample_filter[FILTER_SLOTS];

static uint32_t *heads;
PER_PROCESS static _Alignas(64) bool is_locked;
PER_RECORDING static struct {
  uint32_t first_unused, live, live_at_checkpoint, last_evicted;
} pool;
// Odd while an entry is being unlinked, which is all that can mislead a reader without the lock.
PER_PROCESS static _Alignas(64) uint64_t unlink_serial;

static uint32_t add_entry(void) {
  struct header *header = &shared->header;
  grow_table(shared->samples, sizeof *shared->samples, header->samples_used + 1,
             &header->samples_in_file);
  STORE_RELEASE(header->samples_used, header->samples_used + 1);
  return (uint32_t)header->samples_used - 1;
}

void start_samples(void) {
  static bool recorded_before;
  STORE(heads, reserve_table(sizeof *heads << BUCKET_BITS));
  add_entry();
  // Made resident now, like all else of the probe's, so that it does not look like growth.
  // A forked child has no samples, but keeps the marks that are for ever.
  for (size_t slot = 0; slot < FILTER_SLOTS; slot += 4096) ADD(sample_filter[slot], 0);
  for (size_t slot = 0; slot < FILTER_SLOTS && recorded_before; slot++)
    if (sample_filter[slot] != UINT8_MAX) sample_filter[slot] = 0;
  recorded_before = true;
  shared->header.probe_bytes += FILTER_SLOTS;
}

static uint32_t bucket_of(uintptr_t address) {
  return (uint32_t)(address * 0x9e3779b97f4a7c15ull >> (64 - BUCKET_BITS));
}

// A slot that has overflowed stays marked for ever.
static void change_filter(uintptr_t address, int change) {
  uint8_t *slot = filter_slot(address);
  if (*slot != UINT8_MAX) STORE(*slot, (uint8_t)(*slot + change));
}

void lock_tables(void) {
  while (__atomic_exchange_n(&is_locked, true, __ATOMIC_ACQUIRE))
    for (unsigned spins = 0; LOAD(is_locked); spins++)
      if (spins > SPINS_BEFORE_YIELD) let_others_run(spins - SPINS_BEFORE_YIELD);
  if (policy.has_watcher) advance_iterations();
}

void unlock_tables(void) { STORE_RELEASE(is_locked, false); }

void unlock_in_service(void) {
  if (policy.spares_service) unlock_tables();
}

void relock_in_service(void) {
  if (policy.spares_service) lock_tables();
}

// Descriptors and threads are measured by their number, all else in bytes.
static int64_t amount_of(const struct sample *sample) {
  bool is_counted = sample->size_class == CLASS_DESCRIPTOR || sample->size_class == CLASS_THREAD;
  return sample->weight * (is_counted ? 1 : (int64_t)sample->bytes);
}

struct sample describe_sample(uint32_t site, uintptr_t address, size_t bytes, unsigned size_class) {
  return (struct sample){.address = address,
                         .bytes = bytes,
                         .iteration = current_iteration(),
                         .site = site,
                         .weight = 1,
                         .thread_id = self.id,
                         .size_class = (uint16_t)size_class,
                         .route = self.route,
                         .occasion = self.route ? self.request : window_serial,
                         .caller = NO_CALLER};
}

// A reader without the lock may still be on its way through the entry's last chain.
static void write_entry(struct sample *entry, const struct sample *sample) {
  entry->bytes = sample->bytes;
  entry->iteration = sample->iteration;
  entry->site = sample->site;
  entry->weight = sample->weight;
  entry->thread_id = sample->thread_id;
  entry->size_class = sample->size_class;
  entry->flags = sample->flags;
  entry->route = sample->route;
  entry->occasion = sample->occasion;
  entry->caller = sample->caller;
  STORE(entry->next, sample->next);
  STORE(entry->address, sample->address);
}

static bool is_full(void) {
  return !pool.first_unused && shared->header.samples_used == SAMPLE_CAPACITY;
}

void note_dropped_sample(void) {
  shared->header.samples_dropped++;
  shared->header.late_samples_dropped += LOAD(shared->header.started) > 0;
}

uint32_t store_sample(const struct sample *sample) {
  if (is_full()) {
    note_dropped_sample();
    return 0;
  }
  uint32_t index = pool.first_unused;
  if (index)
    pool.first_unused = shared->samples[index].next;
  else
    index = add_entry();
  STORE(pool.live, pool.live + 1);
  write_entry(&shared->samples[index], sample);
  site_of(sample->site)->samples++;
  note_caller_samples(sample->caller, 1);
  change_site(sample->site, amount_of(sample), sample->weight);
  return index;
}

void release_sample(uint32_t index) {
  struct sample *sample = &shared->samples[index];
  site_of(sample->site)->samples--;
  note_caller_samples(sample->caller, -1);
  change_site(sample->site, -amount_of(sample), -(int64_t)sample->weight);
  STORE(sample->address, 0);
  STORE(sample->next, pool.first_unused);
  pool.first_unused = index;
  STORE(pool.live, pool.live - 1);
}

static uint32_t *find_link(uintptr_t address) {
  uint32_t *link = &heads[bucket_of(address)];
  while (*link && shared->samples[*link].address != address) link = &shared->samples[*link].next;
  return link;
}

struct sample *find_sample(uintptr_t address) {
  uint32_t index = *find_link(address);
  return index ? &shared->samples[index] : NULL;
}

static void remove_link(uint32_t *link) {
  uint32_t index = *link;
  STORE(unlink_serial, unlink_serial + 1);
  __atomic_thread_fence(__ATOMIC_RELEASE);
  STORE(*link, shared->samples[index].next);
  change_filter(shared->samples[index].address, -1);
  release_sample(index);
  STORE_RELEASE(unlink_serial, unlink_serial + 1);
}

void unlink_sample(uintptr_t address) {
  uint32_t *link = find_link(address);
  if (!*link) return;
  note_death(&shared->samples[*link]);
  remove_link(link);
}

// Evicts a sample from a full table, to make room for a mapping or an object of shared memory.
// Those are counted by their entries.
void free_an_entry(void) {
  if (!is_full()) return;
  const struct sample *sample;
  do sample = &shared->samples[pool.last_evicted++ % (SAMPLE_CAPACITY - 1) + 1];
  while (sample->size_class == CLASS_ANONYMOUS_MAPPING ||
         sample->size_class == CLASS_FILE_MAPPING || sample->size_class == CLASS_SHM);
  note_dropped_sample();
  remove_link(find_link(sample->address));
}

void forget_samples(unsigned first_class, unsigned end_class) {
  enum { SAMPLES_AT_ONCE = 2048 };
  for (int64_t index = 1; index < shared->header.samples_used; index++) {
    if (index % SAMPLES_AT_ONCE == 0) unlock_in_service(), relock_in_service();
    const struct sample *sample = &shared->samples[index];
    bool is_chosen = sample->size_class >= first_class && sample->size_class < end_class;
    if (sample->address && is_chosen && is_block_class(sample->size_class))
      remove_link(find_link(sample->address));
  }
}

static bool link_sample(struct sample sample) {
  uint32_t bucket = bucket_of(sample.address);
  sample.next = heads[bucket];
  uint32_t index = store_sample(&sample);
  if (!index) return false;
  STORE_RELEASE(heads[bucket], index);
  change_filter(sample.address, 1);
  return true;
}

// Returns the weight with which the sample is kept, or 0.
static uint32_t thin_out(struct site *site, uint32_t weight) {
  if (!site->run_left) {
    // A crowded table halves sooner, to leave room for the sites that are still to come.
    uint32_t per_halving = SAMPLES_PER_HALVING;
    if (pool.live > SAMPLE_CAPACITY / 2) per_halving /= 8;
    if (pool.live > SAMPLE_CAPACITY / 4 * 3) per_halving /= 8;
    uint32_t wanted = site->samples / per_halving;
    if (wanted < site->halvings) site->halvings = (uint8_t)wanted;
    // It halves once at a time. Many halvings at once would make a steady leak seem to stop.
    if (site->runs_since_halving < per_halving) site->runs_since_halving++;
    if (wanted > site->halvings && site->halvings < MOST_HALVINGS &&
        site->runs_since_halving >= per_halving) {
      site->halvings++;
      site->runs_since_halving = 0;
    }
    site->run_left = 1u << site->halvings;
    site->run_pick = (uint16_t)((uint64_t)next_random(&self.random) * site->run_left >> 32);
  }
  return --site->run_left == site->run_pick ? weight << site->halvings : 0;
}

void start_window_of_samples(void) { STORE(pool.live_at_checkpoint, pool.live); }

// Thins the samples of all sites together in one window, as when a large package is imported.
static uint32_t thin_out_burst(uint32_t weight, size_t bytes) {
  int32_t gained = (int32_t)(LOAD(pool.live) - LOAD(pool.live_at_checkpoint));
  if (bytes >= ALWAYS_SAMPLED_BYTES) return weight;
  uint32_t halvings =
      (gained > 0 ? (uint32_t)gained / SAMPLES_PER_BURST_HALVING : 0) + halvings_for_room();
  while (halvings && (halvings > MOST_HALVINGS || (uint64_t)weight << halvings > 1 << 15))
    halvings--;
  return halvings && next_random(&self.random) >> (32 - halvings) ? 0 : weight << halvings;
}

static enum domain domain_of(unsigned size_class) {
  if (size_class < CLASS_PYTHON_LARGE) return DOMAIN_NATIVE;
  if (size_class < CLASS_ANONYMOUS_MAPPING) return DOMAIN_PYTHON;
  if (size_class >= CLASS_POOL) return DOMAIN_POOL;
  return size_class == CLASS_DESCRIPTOR ? DOMAIN_FD : DOMAIN_THREAD;
}

bool keep_sample(struct sample sample, uint32_t weight, bool may_thin) {
  shared->header.samples_taken++;
  unlink_sample(sample.address);  // left over if it was released by a call that no hook sees
  may_thin = may_thin && sample.bytes < NEVER_THINNED_BYTES;
  sample.weight = may_thin ? thin_out(site_of(sample.site), weight) : weight;
  return sample.weight && link_sample(sample);
}

void take_sample(uintptr_t address, size_t bytes, unsigned size_class, uint32_t weight,
                 uint16_t caller) {
  if (!is_sampling() || !observing() || self.is_searcher) return;
  bool may_thin = !LOAD(is_in_trials);  // a trial must not miss the one request that leaks
  if (may_thin && is_block_class(size_class) && !(weight = thin_out_burst(weight, bytes))) return;
  int saved_errno = errno;
  enter_probe();
  bool timed = next_random(&self.random) < UINT32_MAX / COST_MEASURED_EVERY;
  int64_t began_ns = timed ? clock_ns(CLOCK_MONOTONIC) : 0;
  uint32_t site = lock_and_find_site(domain_of(size_class));
  struct sample sample = describe_sample(site, address, bytes, size_class);
  sample.caller = caller;
  keep_sample(sample, weight, may_thin);
  unlock_tables();
  if (timed) note_sample_cost(clock_ns(CLOCK_MONOTONIC) - began_ns);
  leave_probe();
  errno = saved_errno;
}

// Most blocks that get this far only share a slot of the filter with a sample. They must not queue
// for the lock, so they read the chain and then check that nothing was unlinked meanwhile.
static bool surely_absent(uintptr_t address) {
  enum { LONGEST_CHAIN = 16 };
  uint64_t serial = LOAD_ACQUIRE(unlink_serial);
  uint32_t index = LOAD_ACQUIRE(heads[bucket_of(address)]);
  for (int steps = 0; index; index = LOAD(shared->samples[index].next))
    if (LOAD(shared->samples[index].address) == address || ++steps > LONGEST_CHAIN) return false;
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
  return !(serial & 1) && LOAD(unlink_serial) == serial;
}

bool forget_sample(uintptr_t address, struct sample *copy) {
  if (!observing() || surely_absent(address)) return false;
  int saved_errno = errno;
  enter_probe();
  lock_tables();
  const struct sample *sample = find_sample(address);
  if (sample && copy) *copy = *sample;
  if (sample) unlink_sample(address);
  unlock_tables();
  leave_probe();
  errno = saved_errno;
  return sample;
}

void restore_sample(const struct sample *copy) {
  int saved_errno = errno;
  enter_probe();
  lock_tables();
  const struct site *site = site_of(copy->site);
  if (site->hash && site->id == copy->site) link_sample(*copy);  // or it was swept meanwhile
  unlock_tables();
  leave_probe();
  errno = saved_errno;
}
