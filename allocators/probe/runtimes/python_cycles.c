// Finds the sampled objects that are garbage, without collecting it.
//
// A live service's collector may leave old cycles alone for hours, and meanwhile they look like a
// leak. So this does the collector's arithmetic on a small part of the heap: the objects around one
// sample. A reference from outside that part counts as a live one, so no live object is ever taken
// for garbage. Nothing is changed but the flags of samples.
#include <dlfcn.h>
#include <string.h>

#include "probe.h"

#define SLICE_NS (MS / 2)

enum {
  MOST_NODES = 1024,
  NODE_SLOTS = 4 * MOST_NODES,
  MOST_EDGES = 4096,
  MOST_VISITS = 8192,
  // Objects lie in the collector's lists in the order in which they grew old.
  NEIGHBOURS_EACH_WAY = 192,
  MOST_REFERENCES = 32,  // an object with more is shared by the whole program
  SAMPLES_AT_ONCE = 2048,
  LEAST_AGE_TICKS = 2000 * MS / TICK_NS,
  // The collector's header lies at the start of a block, or after a managed dict and weak list.
  HEADER_BYTES = 16,
  TRAVERSE_OFFSET = 184,
  FLAGS_OFFSET = 168,
};
#define HAS_COLLECTOR_FLAG (1ul << 14)
#define IS_TYPE_FLAG (1ul << 31)

#define WORD(address, offset) (*(const uintptr_t *)((uintptr_t)(address) + (offset)))

static int (*is_tracked)(const void *);
static uintptr_t type_type, dict_type, tuple_type;

static struct {
  struct node {
    uintptr_t object;
    uint16_t inner_references, first_edge, end_edge;
    bool is_live;
  } nodes[MOST_NODES];
  uint16_t slots[NODE_SLOTS];  // a node's number plus one, or 0
  uint16_t edges[MOST_EDGES];
  unsigned node_count, traversed_count, edge_count, visits;
} part;

// From 3.12 the upper half of the word holds flags.
static uint32_t references_to(uintptr_t object) { return (uint32_t)WORD(object, 0); }

// Returns null if the object is to stay outside the part.
static struct node *node_of(uintptr_t object) {
  size_t slot = mix(0, object) % NODE_SLOTS;
  for (; part.slots[slot]; slot = (slot + 1) % NODE_SLOTS)
    if (part.nodes[part.slots[slot] - 1].object == object) return &part.nodes[part.slots[slot] - 1];
  if (part.node_count == MOST_NODES || references_to(object) - 1 >= MOST_REFERENCES) return NULL;
  part.nodes[part.node_count] = (struct node){.object = object};
  part.slots[slot] = (uint16_t)++part.node_count;
  return &part.nodes[part.node_count - 1];
}

static int visit(void *object, void *unused) {
  (void)unused;
  if (part.edge_count == MOST_EDGES || ++part.visits > MOST_VISITS) return 1;
  struct node *node = object ? node_of((uintptr_t)object) : NULL;
  if (node) {
    node->inner_references++;
    part.edges[part.edge_count++] = (uint16_t)(node - part.nodes);
  }
  return 0;
}

static void add_with_referents(uintptr_t root) {
  for (node_of(root); part.traversed_count < part.node_count; part.traversed_count++) {
    struct node *node = &part.nodes[part.traversed_count];
    uintptr_t type = WORD(node->object, 8);
    int (*traverse)(void *, __typeof__(visit), void *) = (void *)WORD(type, TRAVERSE_OFFSET);
    node->first_edge = (uint16_t)part.edge_count;
    // The collector stops tracking a dict or a tuple that holds only plain values.
    if (type == dict_type || type == tuple_type || is_tracked((void *)node->object))
      traverse((void *)node->object, visit, NULL);
    node->end_edge = (uint16_t)part.edge_count;
  }
}

static void mark_live_nodes(void) {
  uint16_t waiting[MOST_NODES];
  unsigned count = 0;
  for (uint16_t number = 0; number < part.node_count; number++) {
    struct node *node = &part.nodes[number];
    node->is_live = references_to(node->object) != node->inner_references;
    if (node->is_live) waiting[count++] = number;
  }
  while (count) {
    const struct node *node = &part.nodes[waiting[--count]];
    for (unsigned edge = node->first_edge; edge < node->end_edge; edge++) {
      if (part.nodes[part.edges[edge]].is_live) continue;
      part.nodes[part.edges[edge]].is_live = true;
      waiting[count++] = part.edges[edge];
    }
  }
}

static void flag_garbage(void) {
  lock_tables();
  for (const struct node *node = part.nodes; node < part.nodes + part.node_count; node++)
    for (size_t offset = 0; offset <= 2 * HEADER_BYTES && !node->is_live; offset += HEADER_BYTES) {
      struct sample *sample = find_sample(node->object - offset);
      if (sample && sample->bytes > offset && is_block_class(sample->size_class))
        sample->flags |= SAMPLE_IS_GARBAGE;
    }
  unlock_tables();
}

// Returns the next or the previous header in a list, or 0 if that is the list's own head, or a
// large object. The low bits of a link are flags.
static uintptr_t neighbour_of(uintptr_t header, size_t link_offset) {
  uintptr_t other = WORD(header, link_offset) & ~(uintptr_t)3;
  bool is_readable =
      other % HEADER_BYTES == 0 && in_arena((void *)other) && page_is_readable(other);
  return is_readable && (WORD(other, 8 - link_offset) & ~(uintptr_t)3) == header ? other : 0;
}

static bool is_collected_type(uintptr_t type) {
  if (type % 8 || !page_is_readable(type) || !page_is_readable(type + TRAVERSE_OFFSET))
    return false;
  uintptr_t metatype = WORD(type, 8);
  bool is_type = metatype == type_type ||
                 (metatype % 8 == 0 && page_is_readable(metatype) &&
                  page_is_readable(metatype + FLAGS_OFFSET) && WORD(metatype, 8) == type_type &&
                  WORD(metatype, FLAGS_OFFSET) & IS_TYPE_FLAG);
  return is_type && WORD(type, FLAGS_OFFSET) & HAS_COLLECTOR_FLAG;
}

// Returns the collector's header in a block, or 0 if the block holds no tracked object.
static uintptr_t header_in(const struct sample *sample) {
  for (size_t offset = 0; offset <= HEADER_BYTES; offset += HEADER_BYTES) {
    uintptr_t header = sample->address + offset;
    if (offset + 2 * HEADER_BYTES <= sample->bytes && neighbour_of(header, 0) &&
        neighbour_of(header, 8) && is_collected_type(WORD(header, HEADER_BYTES + 8)))
      return header;
  }
  return 0;
}

// Chooses an old sample. Each site has the same chance, so that a large leak hides no garbage.
static struct sample choose_sample(void) {
  static int64_t cursor;
  struct sample chosen = {0};
  double total = 0;
  lock_tables();
  int64_t used = shared->header.samples_used, born_by = shared->header.started - LEAST_AGE_TICKS;
  for (int64_t count = 0; count < used && count < SAMPLES_AT_ONCE; count++) {
    const struct sample *sample = &shared->samples[cursor = (cursor + 1) % used];
    bool is_small = (unsigned)(sample->size_class - CLASS_PYTHON_SMALL) < PYMALLOC_CLASSES;
    if (!sample->address || !is_small || sample->flags || sample->iteration < 0 ||
        sample->iteration > born_by)
      continue;
    double chance = 1.0 / site_of(sample->site)->samples;
    if (next_random(&self.random) / 0x1p32 * (total += chance) <= chance) chosen = *sample;
  }
  unlock_tables();
  return chosen;
}

static void examine_around(uintptr_t header) {
  memset(part.slots, 0, sizeof part.slots);
  part.node_count = part.traversed_count = part.edge_count = part.visits = 0;
  add_with_referents(header + HEADER_BYTES);
  uintptr_t ends[2] = {header, header};
  for (unsigned step = 0; step < 2 * NEIGHBOURS_EACH_WAY && part.node_count < MOST_NODES; step++) {
    uintptr_t *end = &ends[step % 2];
    // This is a true list, so any header in an arena is an object's.
    *end = *end ? WORD(*end, step % 2 * 8) & ~(uintptr_t)3 : 0;
    if (in_arena((void *)*end))
      add_with_referents(*end + HEADER_BYTES);
    else
      *end = 0;
  }
  mark_live_nodes();
  flag_garbage();
}

// Another interpreter's objects may be guarded by another GIL.
static bool may_look(void) {
  static void *(*first_interpreter)(void), *(*main_interpreter)(void);
  if (!is_tracked) {
    first_interpreter = dlsym(RTLD_DEFAULT, "PyInterpreterState_Head");
    main_interpreter = dlsym(RTLD_DEFAULT, "PyInterpreterState_Main");
    type_type = (uintptr_t)dlsym(RTLD_DEFAULT, "PyType_Type");
    dict_type = (uintptr_t)dlsym(RTLD_DEFAULT, "PyDict_Type");
    tuple_type = (uintptr_t)dlsym(RTLD_DEFAULT, "PyTuple_Type");
    is_tracked = dlsym(RTLD_DEFAULT, "PyObject_GC_IsTracked");
  }
  return is_tracked && first_interpreter() == main_interpreter();
}

void look_for_cycles(bool unused) {
  (void)unused;
  int64_t began_ns = clock_ns(CLOCK_MONOTONIC);
  enter_probe();
  while (may_look() && clock_ns(CLOCK_MONOTONIC) - began_ns < SLICE_NS) {
    struct sample sample = choose_sample();
    if (!sample.address) break;
    uintptr_t header = in_arena((void *)sample.address) ? header_in(&sample) : 0;
    if (header) examine_around(header);
  }
  leave_probe();
  note_pause(began_ns);
}
