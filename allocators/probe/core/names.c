// Numbers the names of stages and routes, and journals each at its first use.
#include <string.h>

#include "probe.h"

enum { STAGE_NAME_BYTES = 64, ROUTE_NAME_BYTES = 160 };

struct names {
  enum record_type record;
  unsigned first, end;  // of the numbers that it gives out
  size_t name_bytes;
  char *texts;
  unsigned *count;
};

PER_PROCESS static char stage_texts[STAGE_CAPACITY * STAGE_NAME_BYTES],
    route_texts[ROUTE_CAPACITY * ROUTE_NAME_BYTES];
PER_RECORDING static unsigned stage_count, route_count;

static unsigned find(const struct names *names, const char *name) {
  unsigned end = names->first + LOAD_ACQUIRE(*names->count);
  for (unsigned number = names->first; number < end; number++)
    if (!strncmp(names->texts + number * names->name_bytes, name, names->name_bytes - 1))
      return number;
  return 0;
}

// Returns 0 for a new name once the table is full.
static unsigned number_of(const struct names *names, const char *name) {
  uint64_t number = find(names, name);
  if (number) return (unsigned)number;
  enter_probe();
  lock_tables();
  if (!(number = find(names, name)) && names->first + *names->count < names->end) {
    number = names->first + *names->count;
    char *kept = strncpy(names->texts + number * names->name_bytes, name, names->name_bytes - 1);
    STORE_RELEASE(*names->count, *names->count + 1);
    begin_record(names->record, sizeof number + strlen(kept));
    journal_bytes(&number, sizeof number);
    journal_bytes(kept, strlen(kept));
  }
  unlock_tables();
  leave_probe();
  return (unsigned)number;
}

unsigned number_stage(const char *name) {
  static const struct names stages = {RECORD_STAGE,     FIRST_NAMED_STAGE, STAGE_CAPACITY,
                                      STAGE_NAME_BYTES, stage_texts,       &stage_count};
  return !strcmp(name, "step") ? STEP_STAGE : *name ? number_of(&stages, name) : 0;
}

// The last number has no name, and stands for all the routes that there was no room for.
unsigned number_route(const char *name) {
  static const struct names routes = {RECORD_ROUTE,     1,           ROUTE_CAPACITY - 1,
                                      ROUTE_NAME_BYTES, route_texts, &route_count};
  return number_of(&routes, name) ?: ROUTE_CAPACITY - 1;
}
