// Reads DWARF call frame information, as far as compilers use it at call sites.
// Anything else gives BASE_UNKNOWN: a short stack is better than a guess.
#include "frame_rules.h"

#include <stdbool.h>
#include <string.h>

// A call pushes the return address on x86-64. On aarch64 it leaves it in a register.
#ifdef __aarch64__
enum { REGISTER_BP = 29, REGISTER_SP = 31, REGISTER_RETURN = 30, FIRST_RETURN_OFFSET = 0 };
#else
enum { REGISTER_BP = 6, REGISTER_SP = 7, REGISTER_RETURN = 16, FIRST_RETURN_OFFSET = -8 };
#endif
enum { REMEMBERED_STATES = 8 };
enum { ENCODING_UDATA4 = 0x03, ENCODING_PCREL_SDATA4 = 0x1b, ENCODING_DATAREL_SDATA4 = 0x3b };
enum { OP_DEREF = 0x06, OP_BREG_BP = 0x70 + REGISTER_BP };

enum instruction {
  NOP = 0x00,
  ADVANCE_1 = 0x02,
  ADVANCE_2,
  ADVANCE_4,
  OFFSET_EXTENDED,
  RESTORE_EXTENDED,
  UNDEFINED,
  SAME_VALUE,
  IN_REGISTER,
  REMEMBER_STATE,
  RESTORE_STATE,
  DEFINE_TOP,
  DEFINE_TOP_REGISTER,
  DEFINE_TOP_OFFSET,
  DEFINE_TOP_EXPRESSION,
  EXPRESSION,
  OFFSET_EXTENDED_SIGNED,
  DEFINE_TOP_SIGNED,
  DEFINE_TOP_OFFSET_SIGNED,
  TOGGLE_RETURN_SIGNATURE = 0x2d,
  ARGUMENTS_SIZE,
  // These three carry an operand in their low six bits.
  ADVANCE = 0x40,
  OFFSET = 0x80,
  RESTORE = 0xc0,
};

struct row {
  struct frame_rule rule;
  bool bp_unknown;
};

struct machine {
  const uint8_t *at, *end;
  uint64_t code_alignment;
  int64_t data_alignment;
  uintptr_t location;
  struct row row, remembered[REMEMBERED_STATES];
  int remembered_count;
};

static uint64_t read_fixed(const uint8_t **at, size_t bytes) {
  uint64_t value = 0;
  memcpy(&value, *at, bytes);
  *at += bytes;
  return value;
}

static uint64_t read_leb(const uint8_t **at, bool is_signed) {
  uint64_t value = 0;
  unsigned shift = 0;
  uint8_t byte;
  do {
    byte = *(*at)++;
    if (shift < 64) value |= (uint64_t)(byte & 0x7f) << shift;
    shift += 7;
  } while (byte & 0x80);
  return is_signed && byte & 0x40 && shift < 64 ? value | ~0ull << shift : value;
}

static uint64_t read_unsigned(const uint8_t **at) { return read_leb(at, false); }

static int64_t read_signed(const uint8_t **at) { return (int64_t)read_leb(at, true); }

static void save_register(struct row *row, uint64_t number, bool known, int64_t offset) {
  if (number == REGISTER_BP) {
    row->rule.bp_offset = offset;
    row->bp_unknown = !known;
  } else if (number == REGISTER_RETURN) {
    row->rule.return_offset = known ? offset ?: FIRST_RETURN_OFFSET : 0;
  }
}

static enum frame_base base_of(uint64_t number) {
  return number == REGISTER_SP ? BASE_SP : number == REGISTER_BP ? BASE_BP : BASE_UNKNOWN;
}

// Reads the only expression in common use, which says that the top is saved in a slot below rbp.
static void define_top_by_expression(struct machine *machine) {
  uint64_t length = read_unsigned(&machine->at);
  const uint8_t *at = machine->at;
  machine->at += length;
  machine->row.rule.base = BASE_UNKNOWN;
  if (*at++ != OP_BREG_BP) return;
  machine->row.rule.top_offset = read_signed(&at);
  if (*at++ == OP_DEREF && at == machine->at) machine->row.rule.base = BASE_SAVED_AT_BP;
}

// Accepts the expression that saves the caller's rbp where rbp points, as the unwinder assumes.
static void save_by_expression(struct machine *machine) {
  uint64_t number = read_unsigned(&machine->at), length = read_unsigned(&machine->at);
  bool at_bp = length == 2 && machine->at[0] == OP_BREG_BP && machine->at[1] == 0;
  save_register(&machine->row, number, at_bp && number == REGISTER_BP, 0);
  machine->at += length;
}

static bool step(struct machine *machine) {
  const uint8_t **at = &machine->at;
  struct row *row = &machine->row;
  uint8_t code = *(*at)++;
  uint64_t operand = code & 0x3f;
  switch (code & 0xc0 ? code & 0xc0 : code) {
    case TOGGLE_RETURN_SIGNATURE:  // the walk strips any signature, whatever this says
    case NOP: return true;
    case ADVANCE_1:
    case ADVANCE_2:
    case ADVANCE_4: operand = read_fixed(at, 1u << (code - ADVANCE_1));  // fall through
    case ADVANCE: machine->location += operand * machine->code_alignment; return true;
    case OFFSET_EXTENDED: operand = read_unsigned(at);  // fall through
    case OFFSET:
      save_register(row, operand, true, (int64_t)read_unsigned(at) * machine->data_alignment);
      return true;
    case OFFSET_EXTENDED_SIGNED:
      operand = read_unsigned(at);
      save_register(row, operand, true, read_signed(at) * machine->data_alignment);
      return true;
    case SAME_VALUE:
    case RESTORE_EXTENDED: operand = read_unsigned(at);  // fall through
    case RESTORE: save_register(row, operand, true, 0); return true;
    case UNDEFINED: save_register(row, read_unsigned(at), false, 0); return true;
    case IN_REGISTER:
      save_register(row, read_unsigned(at), false, 0);
      read_unsigned(at);
      return true;
    case REMEMBER_STATE:
      if (machine->remembered_count == REMEMBERED_STATES) return false;
      machine->remembered[machine->remembered_count++] = *row;
      return true;
    case RESTORE_STATE:
      if (!machine->remembered_count) return false;
      *row = machine->remembered[--machine->remembered_count];
      return true;
    case DEFINE_TOP: row->rule.base = base_of(read_unsigned(at));  // fall through
    case DEFINE_TOP_OFFSET: row->rule.top_offset = (int64_t)read_unsigned(at); return true;
    case DEFINE_TOP_SIGNED: row->rule.base = base_of(read_unsigned(at));  // fall through
    case DEFINE_TOP_OFFSET_SIGNED:
      row->rule.top_offset = read_signed(at) * machine->data_alignment;
      return true;
    case DEFINE_TOP_REGISTER: row->rule.base = base_of(read_unsigned(at)); return true;
    case DEFINE_TOP_EXPRESSION: define_top_by_expression(machine); return true;
    case EXPRESSION: save_by_expression(machine); return true;
    case ARGUMENTS_SIZE: read_unsigned(at); return true;
    default: return false;
  }
}

static bool run_until(struct machine *machine, uintptr_t address) {
  while (machine->at < machine->end && machine->location <= address)
    if (!step(machine)) return false;
  return true;
}

static const uint8_t *find_description(const uint8_t *header, uintptr_t address) {
  if (header[0] != 1 || header[1] != ENCODING_PCREL_SDATA4 || header[2] != ENCODING_UDATA4 ||
      header[3] != ENCODING_DATAREL_SDATA4)
    return NULL;
  const int32_t *table = (const int32_t *)(header + 12);
  size_t low = 0, high = *(const uint32_t *)(header + 8);
  while (low < high) {
    size_t middle = (low + high) / 2;
    if ((uintptr_t)(header + table[2 * middle]) <= address)
      low = middle + 1;
    else
      high = middle;
  }
  return low ? header + table[2 * low - 1] : NULL;
}

// Runs the instructions that many functions share. Signal frames ('S') are not followed.
static bool read_common_part(struct machine *machine, const uint8_t *at) {
  uint32_t length = (uint32_t)read_fixed(&at, 4);
  machine->end = at + length;
  const char *augmentation = (const char *)at + 5;
  if (at[4] != 1 || augmentation[0] != 'z' || strchr(augmentation, 'S')) return false;
  at = (const uint8_t *)augmentation + strlen(augmentation) + 1;
  machine->code_alignment = read_unsigned(&at);
  machine->data_alignment = read_signed(&at);
  if (*at++ != REGISTER_RETURN) return false;
  uint64_t data_bytes = read_unsigned(&at);
  machine->at = at + data_bytes;
  // 'R', the encoding of addresses, comes last in what GCC and LLVM write.
  bool usual =
      augmentation[strlen(augmentation) - 1] == 'R' && machine->at[-1] == ENCODING_PCREL_SDATA4;
  return usual && run_until(machine, UINTPTR_MAX);
}

struct frame_rule read_frame_rule(const uint8_t *eh_frame_hdr, uintptr_t address) {
  const struct frame_rule unknown = {BASE_UNKNOWN, 0, 0, 0};
  const uint8_t *at = eh_frame_hdr ? find_description(eh_frame_hdr, address) : NULL;
  if (!at) return unknown;
  uint32_t length = (uint32_t)read_fixed(&at, 4);
  const uint8_t *end = at + length, *common_part = at;
  common_part -= read_fixed(&at, 4);
  struct machine machine = {0};
  if (length == UINT32_MAX || !read_common_part(&machine, common_part)) return unknown;
  machine.location = (uintptr_t)at;
  machine.location += (uintptr_t)(int64_t)(int32_t)read_fixed(&at, 4);
  if (address - machine.location >= read_fixed(&at, 4)) return unknown;
  uint64_t data_bytes = read_unsigned(&at);
  machine.at = at + data_bytes;
  machine.end = end;
  bool known =
      run_until(&machine, address) && !machine.row.bp_unknown && machine.row.rule.return_offset;
  return known ? machine.row.rule : unknown;
}
