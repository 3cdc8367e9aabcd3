// Reads the calling thread's Python frames, with or without the GIL.
//
// It only reads memory: no reference count changes and nothing is allocated. A thread's own
// frames cannot change while that thread is in a hook, until shutdown frees those of daemon
// threads. So the agent turns walks off first, and waits for any in flight.
#include <dlfcn.h>
#include <string.h>

#include "probe.h"

enum {
  KNOWN_FRAME_SLOTS = 1 << 16,
  LONGEST_NAME_BYTES = 4096,
  STRING_LENGTH = 16,
  STRING_STATE = 32
};

// Byte offsets in CPython's structures, for 64-bit builds with a GIL. All that differs between
// versions is in this table.
static const struct layout {
  int minor;
  int thread_frame, thread_cframe, cframe_frame, cframe_previous;
  int previous, code, instruction, is_entry, owner;
  int filename, name, first_line, bytecode;
  int ascii_data, compact_data;
} layouts[] = {
    // clang-format off
    //    thread    cframe    frame                   code                 string
    {10,  24, 48,   -1,  8,   24, 32, 96, -1, -1,   104, 112, 40,  -1,   48, 72},
    {11,  -1, 56,    8, 16,   48, 32, 56, 68, -1,   112, 128, 72, 184,   48, 72},
    {12,  -1, 56,    0, -1,    8,  0, 56, -1, 70,   112, 128, 68, 192,   40, 56},
    {13,  72, -1,   -1, -1,    8,  0, 56, -1, 70,   112, 128, 68, 200,   40, 56},
    {14,  72, -1,   -1, -1,    8,  0, 56, -1, 74,   112, 128, 68, 208,   40, 56},
    {15,  72, -1,   -1, -1,    8,  0, 56, -1, 74,   112, 128, 68, 208,   40, 56},
    // clang-format on
};

// From 3.12, an owner of this or more marks the shim that an evaluation loop keeps on its stack.
enum { OWNED_BY_SHIM = 3 };

static const struct layout *layout;
static bool enabled;
PER_PROCESS static int walks_in_flight;
static const char *(*this_thread_state)(void);
static int (*line_at)(const char *code, int instruction_offset);
static uint64_t *known_frames;
PER_RECORDING static size_t known_frame_count;

#define FIELD(type, base, offset) (*(type const *)((base) + (offset)))

void start_python_frames(void) {
  known_frames = reserve_table(KNOWN_FRAME_SLOTS * sizeof *known_frames);
}

// Returns whether this version's frames can be read.
int read_python_frames(int minor_version) {
  this_thread_state = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
  line_at = dlsym(RTLD_DEFAULT, "PyCode_Addr2Line");
  for (size_t i = 0; i < sizeof layouts / sizeof *layouts; i++)
    if (layouts[i].minor == minor_version) layout = &layouts[i];
  __atomic_store_n(&enabled, layout && this_thread_state && line_at, __ATOMIC_SEQ_CST);
  return enabled;
}

void leave_python_frames(void) {
  __atomic_store_n(&enabled, false, __ATOMIC_SEQ_CST);
  // A forked child with blank tables may have inherited a count that nothing will lower.
  for (unsigned turn = 0;
       shared->header.samples_used && __atomic_load_n(&walks_in_flight, __ATOMIC_SEQ_CST);)
    let_others_run(turn++);
}

static uint32_t height_of(const struct stack *stack, const char *address) {
  uintptr_t height = (uintptr_t)address - stack->base;
  return height < UINT32_MAX ? (uint32_t)height : UINT32_MAX;
}

static int32_t instruction_offset(const char *frame, const char *code) {
  if (layout->bytecode < 0) return 2 * FIELD(int32_t, frame, layout->instruction);
  return (int32_t)(FIELD(const char *, frame, layout->instruction) - (code + layout->bytecode));
}

static const char *cframe_of(const char *thread) {
  return layout->thread_cframe < 0 ? NULL : FIELD(const char *, thread, layout->thread_cframe);
}

static const char *top_frame(const char *thread) {
  if (layout->thread_frame >= 0) return FIELD(const char *, thread, layout->thread_frame);
  return FIELD(const char *, cframe_of(thread), layout->cframe_frame);
}

uintptr_t python_call_point(void) {
  const char *thread = LOAD_ACQUIRE(enabled) ? this_thread_state() : NULL;
  const char *frame = thread ? top_frame(thread) : NULL;
  if (!frame) return 0;
  return FIELD(uintptr_t, frame, layout->code) * 3 + FIELD(uint32_t, frame, layout->instruction);
}

void begin_python_walk(struct stack *stack) {
  stack->python_depth = 0;
  __atomic_fetch_add(&walks_in_flight, 1, __ATOMIC_SEQ_CST);
  const char *thread = __atomic_load_n(&enabled, __ATOMIC_SEQ_CST) ? this_thread_state() : NULL;
  stack->label = label_of(thread);
  if (!thread) return;
  const char *cframe = cframe_of(thread), *frame = top_frame(thread);
  unsigned placed = 0;
  for (; frame && stack->python_depth < PYTHON_DEPTH;
       frame = FIELD(const char *, frame, layout->previous)) {
    // Whatever an evaluation loop keeps on the native stack says where its frames belong.
    const char *anchor = NULL;
    if (layout->owner >= 0 && FIELD(char, frame, layout->owner) >= OWNED_BY_SHIM) {
      anchor = frame;
    } else {
      const char *code = (const char *)(FIELD(uintptr_t, frame, layout->code) & ~(uintptr_t)3);
      stack->python[stack->python_depth++] =
          (struct python_frame){code, instruction_offset(frame, code), UINT32_MAX};
      if (layout->owner < 0 && cframe &&
          (layout->is_entry < 0 || FIELD(bool, frame, layout->is_entry))) {
        anchor = cframe;
        cframe = FIELD(const char *, cframe, layout->cframe_previous);
      }
    }
    for (; anchor && placed < stack->python_depth; placed++)
      stack->python[placed].stack_height = height_of(stack, anchor);
  }
}

void end_python_walk(void) { __atomic_fetch_sub(&walks_in_flight, 1, __ATOMIC_SEQ_CST); }

// Identifies a frame. A code object's address may be reused, but hardly with the same name, file
// and first line.
uint64_t python_frame_id(const struct python_frame *frame) {
  const char *code = frame->code;
  uint64_t place = (uint64_t)FIELD(uint32_t, code, layout->first_line) << 32 |
                   (uint32_t)frame->instruction_offset;
  uint64_t names =
      FIELD(uint64_t, code, layout->name) * 31 + FIELD(uint64_t, code, layout->filename);
  return mix(mix((uintptr_t)code, place), names) | PYTHON_FRAME_BIT;
}

struct text {
  uint32_t unit_bytes, bytes;
  const char *data;
};

static struct text text_of(const char *string) {
  uint8_t state = FIELD(uint8_t, string, STRING_STATE);
  bool compact = state & 0x20, ascii = state & 0x40;
  uint32_t unit_bytes = state >> 2 & 7;
  uint64_t bytes = FIELD(uint64_t, string, STRING_LENGTH) * unit_bytes;
  if (!compact || bytes > LONGEST_NAME_BYTES) return (struct text){1, 1, "?"};
  return (struct text){unit_bytes, (uint32_t)bytes,
                       string + (ascii ? layout->ascii_data : layout->compact_data)};
}

// A full table only means that some frames are journalled more than once.
static bool is_first_sight(uint64_t id) {
  size_t slot = id % KNOWN_FRAME_SLOTS;
  for (; known_frames[slot]; slot = (slot + 1) % KNOWN_FRAME_SLOTS)
    if (known_frames[slot] == id) return false;
  if (known_frame_count < KNOWN_FRAME_SLOTS / 4 * 3) {
    known_frames[slot] = id;
    known_frame_count++;
  }
  return true;
}

void journal_python_frame(const struct python_frame *frame) {
  uint64_t id = python_frame_id(frame);
  if (!is_first_sight(id)) return;
  int64_t line = line_at(frame->code, frame->instruction_offset);
  if (line <= 0) line = FIELD(int32_t, frame->code, layout->first_line);
  struct text texts[] = {text_of(FIELD(const char *, frame->code, layout->name)),
                         text_of(FIELD(const char *, frame->code, layout->filename))};
  size_t head_bytes = offsetof(struct text, data);
  begin_record(RECORD_PYTHON_FRAME,
               sizeof id + sizeof line + 2 * head_bytes + texts[0].bytes + texts[1].bytes);
  journal_bytes(&id, sizeof id);
  journal_bytes(&line, sizeof line);
  for (int i = 0; i < 2; i++) {
    journal_bytes(&texts[i], head_bytes);
    journal_bytes(texts[i].data, texts[i].bytes);
  }
}
