// Keeps the objects of shared memory that this process made, and a sample for each that has bytes.
//
// Anyone may fill or remove an object, so no hook follows that. Each checkpoint asks the kernel.
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "shm.h"

enum {
  SHM_CAPACITY = 1 << 15,
  INDEX_SLOTS = 2 * SHM_CAPACITY,
  RECORDS_BYTES = 16 << 20,
  // Temporary files would fill the table between two checkpoints.
  ADDED_BETWEEN_SEARCHES = 1024,
  // Each time a site gains this many objects, its further ones are thinned by half.
  OBJECTS_PER_HALVING = 2048,
  // A site's first few names are journalled, and then one now and again.
  FIRST_NAMES = 8,
  NAMED_EVERY = 64,
};

// Most programs need none, so it is mapped when the first object is made.
PER_PROCESS static struct {
  uint32_t index[INDEX_SLOTS];  // a record's offset plus one, or 0
  uint16_t objects_of[SITE_CAPACITY];
  _Alignas(struct shm_object) char records[RECORDS_BYTES + sizeof(struct shm_object)];
} *table;
PER_RECORDING static uint32_t used_bytes, object_count, added_count;
PER_RECORDING static struct count total;
PER_PROCESS int shm_moves_under_way;

static bool has_table(void) {
  if (table) return true;
  long address = syscall(SYS_mmap, NULL, sizeof *table, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == -1) return false;
  table = (void *)address;
  madvise(table, sizeof *table, MADV_NOHUGEPAGE);  // or it would add to RSS in large steps
  return true;
}

void forget_shm(void) {
  if (table) madvise(table, sizeof *table, MADV_DONTNEED);
}

static struct shm_object *record_at(uint32_t offset) { return (void *)(table->records + offset); }

static uint64_t hash_of(uint64_t device, uint64_t inode) { return mix(mix(1, inode), device); }

static uint32_t *slot_of(uint64_t device, uint64_t inode) {
  for (uint64_t slot = hash_of(device, inode);; slot++) {
    uint32_t *entry = &table->index[slot % INDEX_SLOTS];
    if (!*entry) return entry;
    const struct shm_object *object = record_at(*entry - 1);
    if (object->device == device && object->inode == inode) return entry;
  }
}

struct shm_object *find_shm(uint64_t device, uint64_t inode) {
  uint32_t entry = table ? *slot_of(device, inode) : 0;
  return entry ? record_at(entry - 1) : NULL;
}

struct shm_object *next_shm(struct shm_object *object) {
  uint32_t offset = object ? (uint32_t)((char *)object - table->records) + object->record_bytes : 0;
  while (offset < used_bytes && record_at(offset)->is_replaced)
    offset += record_at(offset)->record_bytes;
  return offset < used_bytes ? record_at(offset) : NULL;
}

unsigned count_shm(void) { return LOAD(object_count); }

// Appends a record, which takes the place of any earlier one of the same object.
static void store(struct shm_object *object) {
  size_t bytes = offsetof(struct shm_object, path) + strlen(object->path) + 1;
  object->record_bytes = (uint16_t)((bytes + 7) & ~(size_t)7);
  object->is_settled = object->was_missed = false;
  added_count++;
  struct shm_object *earlier = find_shm(object->device, object->inode);
  if (used_bytes > RECORDS_BYTES || (!earlier && object_count == SHM_CAPACITY))
    return note_dropped_sample();
  if (earlier) {
    earlier->is_replaced = true;
    table->objects_of[place_of_site(earlier->site)]--;
  }
  STORE(object_count, object_count + !earlier);
  table->objects_of[place_of_site(object->site)]++;
  memcpy(record_at(used_bytes), object, object->record_bytes);
  *slot_of(object->device, object->inode) = used_bytes + 1;
  used_bytes += object->record_bytes;
  add_to_will(object);
}

// Adds an object whose identity, sizes, weight and path are filled in, or gives it a new site.
void add_shm(struct shm_object *object, uint32_t site) {
  if (!has_table()) return note_dropped_sample();
  const struct shm_object *known = find_shm(object->device, object->inode);
  if (known) {
    object->foreign_bytes = known->foreign_bytes;
    object->weight = known->weight;
  } else {
    // The choice goes by the inode, so that opening a file again gives it no second chance.
    uint32_t stands_for = 1u << table->objects_of[place_of_site(site)] / OBJECTS_PER_HALVING;
    if (stands_for > object->weight) {
      if ((hash_of(object->device, object->inode) >> 32) % stands_for) return;
      object->weight = stands_for;
    }
  }
  // Only the agent's loop keeps the iterations of a pause in its count.
  bool is_left_out = shared->header.phase != RUNNING && policy.counter != BY_LOOP && !is_in_trials;
  object->iteration = is_left_out ? -1 : current_iteration();
  object->counted_by = (uint8_t)shared->header.counted_by;
  object->sample = known ? known->sample : 0;
  object->site = site;
  object->thread_id = self.id;
  object->route = self.route;
  object->request = self.request;
  store(object);
}

// Gives an object the path that is made of `start` and `rest`.
void move_shm(const struct shm_object *object, const char *start, const char *rest) {
  static struct shm_object moved;
  if (strlen(start) + strlen(rest) >= SHM_PATH_BYTES) return;
  memcpy(&moved, object, object->record_bytes);
  strcpy(stpcpy(moved.path, start), rest);
  moved.found_by = BY_NAME;
  store(&moved);
}

bool is_from_start_up(const struct shm_object *object) {
  return object->iteration < 0 || object->counted_by != shared->header.counted_by;
}

static void journal_name(const struct shm_object *object) {
  uint64_t site = object->site;
  const char *ending = object->found_by == BY_NAME ? "" : " (deleted)";
  begin_record(RECORD_SHM_NAME, sizeof site + strlen(object->path) + strlen(ending));
  journal_bytes(&site, sizeof site);
  journal_bytes(object->path, strlen(object->path));
  journal_bytes(ending, strlen(ending));
}

static void tally(const struct sample *sample, int64_t sign) {
  total.blocks += sign * sample->weight;
  total.bytes += sign * sample->weight * (int64_t)sample->bytes;
}

// An object whose size has changed is released and made anew, as a block is by realloc.
static void update_sample(struct shm_object *object) {
  if (object->bytes < object->foreign_bytes) object->foreign_bytes = object->bytes;
  uint64_t bytes = object->found_by ? (uint64_t)(object->bytes - object->foreign_bytes) : 0;
  const struct sample *old = object->sample ? &shared->samples[object->sample] : NULL;
  if ((object->is_settled = bytes == (old ? old->bytes : 0))) return;
  struct sample sample = describe_sample(object->site, object->inode << 1 | 1, bytes, CLASS_SHM);
  sample.iteration = is_from_start_up(object) ? -1 : object->iteration;
  sample.weight = object->weight;
  sample.thread_id = object->thread_id;
  sample.route = object->route;
  sample.occasion = object->request;
  if (old) {
    sample.iteration = is_in_trials ? current_iteration() : LOAD(shared->header.started) - 1;
    tally(old, -1);
    note_death(old);
    release_sample(object->sample);
  }
  free_an_entry();
  if (!(object->sample = bytes ? store_sample(&sample) : 0)) return;
  tally(&sample, 1);
  uint32_t samples = site_of(object->site)->samples;
  if (samples <= FIRST_NAMES || samples % NAMED_EVERY == 0) journal_name(object);
}

// Brings the samples up to date, and closes the gaps that removed objects leave in the table.
static void measure(bool is_thorough) {
  added_count = 0;
  if (!used_bytes) return;
  search_for_shm(is_thorough);
  // A file that another thread has just renamed is about to get its new path.
  bool may_return = LOAD(shm_moves_under_way);
  uint32_t kept_bytes = 0;
  memset(table->index, 0, sizeof table->index);
  for (struct shm_object *object = next_shm(NULL), *next; object; object = next) {
    next = next_shm(object);
    bool is_spared = !object->found_by && may_return && !object->was_missed;
    object->was_missed = !object->found_by;
    if (!is_spared) update_sample(object);
    if (object->found_by || is_spared) {
      *slot_of(object->device, object->inode) = kept_bytes + 1;
      object = memmove(record_at(kept_bytes), object, object->record_bytes);
      kept_bytes += object->record_bytes;
    } else {
      STORE(object_count, object_count - 1);
      table->objects_of[place_of_site(object->site)]--;
    }
  }
  used_bytes = kept_bytes;
  shorten_will(table->records, used_bytes);
}

// After the last checkpoint the samples stand still, unless the table would otherwise overflow.
void measure_shm_if_due(void) {
  bool is_running = shared->header.phase == RUNNING;
  if (added_count >= (is_running ? ADDED_BETWEEN_SEARCHES : SHM_CAPACITY / 2)) measure(false);
}

struct count measure_shm(bool is_thorough) {
  inherit_from_orphans();
  measure(is_thorough);
  return total;
}
