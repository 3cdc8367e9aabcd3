// Finds where a loaded library keeps the addresses of its own functions, and replaces them.
//
// Only data is ever changed, never code. A slot is one aligned word, so a thread that reads it
// meanwhile gets the old function or the new one.
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "pools.h"

enum { MOST_SLOTS = 64, BUFFER_BYTES = 64 << 10, LONGEST_NAME_BYTES = 64, MOST_NAMES = 16 };

static const ElfW(Phdr) * segment_of(const struct image *image, uintptr_t address) {
  for (const ElfW(Phdr) *each = image->segments; each < image->segments + image->segment_count;
       each++)
    if (each->p_type == PT_LOAD && address - image->bias - each->p_vaddr < each->p_filesz)
      return each;
  return NULL;
}

static bool has_flags(const struct image *image, const void *address, unsigned mask,
                      unsigned flags) {
  const ElfW(Phdr) *segment = segment_of(image, (uintptr_t)address);
  return segment && (segment->p_flags & mask) == flags;
}

static bool is_constant(const struct image *image, const void *address) {
  return has_flags(image, address, PF_R | PF_W, PF_R);
}

struct image image_of(const struct dl_phdr_info *info) {
  struct image found = {info->dlpi_addr, info->dlpi_name, info->dlpi_phdr, info->dlpi_phnum, {0}};
  for (size_t i = 0; i < found.segment_count; i++) {
    uintptr_t start = found.bias + found.segments[i].p_vaddr;
    if (found.segments[i].p_type == PT_GNU_RELRO)
      found.relocated = (struct span){(start + 7) & ~7ul, start + found.segments[i].p_filesz};
  }
  return found;
}

// `wanted->bias` holds the address to look for.
static int match_image(struct dl_phdr_info *info, size_t size, void *wanted) {
  (void)size;
  struct image found = image_of(info);
  if (!segment_of(&found, ((struct image *)wanted)->bias)) return 0;
  *(struct image *)wanted = found;
  return 1;
}

bool find_image(uintptr_t address, struct image *image) {
  image->bias = address;
  if (!begin_probes_listing()) return false;
  bool is_found = dl_iterate_phdr(match_image, image);
  end_probes_listing();
  return is_found;
}

// Returns the next word of the image's relocated data that holds this address, or null.
void **next_slot_with(const struct image *image, const void *function, void **after) {
  void **end = (void **)(image->relocated.end & ~7ul);
  for (void **slot = after ? after + 1 : (void **)image->relocated.start; slot < end; slot++)
    if (*slot == function) return slot;
  return NULL;
}

// A class with one base is described by three words: a vtable, its name, and the base's
// description. The name is read last, since reading it makes its page resident.
static void **find_type(const struct image *image, const char *name) {
  size_t bytes = strlen(name) + 1;
  for (void **words = (void **)image->relocated.start; is_within(image->relocated, words + 3);
       words++)
    if (is_within(image->relocated, words[2]) && (uintptr_t)words[0] > UINT16_MAX &&
        !is_constant(image, words[0]) && is_constant(image, words[1]) &&
        is_constant(image, (char *)words[1] + bytes) && !memcmp(words[1], name, bytes))
      return words;
  return NULL;
}

// Returns the first slot of a C++ class's table of virtual functions, or null. This needs no
// symbols: the table follows a zero and the address of the class's description.
void **find_vtable(const struct image *image, const char *type_name, unsigned *slot_count) {
  void **type = find_type(image, type_name);
  for (void **at = NULL; type && (at = next_slot_with(image, type, at));) {
    if (!is_within(image->relocated, at - 1) || at[-1]) continue;
    unsigned count = 0;
    while (count < MOST_SLOTS && is_within(image->relocated, at + 1 + count) &&
           has_flags(image, at[1 + count], PF_X, PF_X))
      count++;
    if ((*slot_count = count)) return at + 1;
  }
  return NULL;
}

// Has the kernel add nothing to the word, which fails with EFAULT where a store would crash.
static int error_from_writing(void *word) {
  int saved_errno = errno;
  long result = syscall(SYS_futex, word, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word,
                        FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0));
  int error = result < 0 ? errno : 0;
  errno = saved_errno;
  return error;
}

// Which pages of data are read-only depends on the linker, and the program may have changed that.
bool write_slot(const struct image *image, void **slot, void *function) {
  size_t page_bytes = (size_t)getpagesize();
  uintptr_t page = (uintptr_t)slot & ~(page_bytes - 1);
  if (!has_flags(image, slot, PF_W, PF_W)) return false;
  int error = error_from_writing(slot);
  bool is_protected = error == EFAULT && !has_flags(image, slot, PF_X, PF_X);
  if (error && !is_protected) return false;
  if (is_protected && mprotect((void *)page, page_bytes, PROT_READ | PROT_WRITE)) return false;
  STORE_RELEASE(*slot, function);
  if (is_protected) mprotect((void *)page, page_bytes, PROT_READ);
  return true;
}

// ---- The symbol table, which is in the file alone. It is read in pieces, so that RSS stays level.

struct symbol_search {
  const struct image *image;
  const char *prefix, *const *names;
  void **functions;
  size_t count;
  long file;
  char *buffer;
  uint64_t name_offsets[MOST_NAMES];
};

static size_t read_at(const struct symbol_search *search, void *into, size_t bytes,
                      uint64_t offset) {
  long count = syscall(SYS_pread64, search->file, into, bytes, offset);
  return count > 0 ? (size_t)count : 0;
}

static bool read_section(const struct symbol_search *search, const ElfW(Ehdr) * head,
                         unsigned number, ElfW(Shdr) * section) {
  uint64_t offset = head->e_shoff + number * sizeof *section;
  return read_at(search, section, sizeof *section, offset) == sizeof *section;
}

static void find_names(struct symbol_search *search, const ElfW(Shdr) * strings) {
  size_t prefix_bytes = strlen(search->prefix);
  for (uint64_t start = 0; start < strings->sh_size; start += BUFFER_BYTES - LONGEST_NAME_BYTES) {
    char *text = search->buffer;
    char *end = text + read_at(search, text, BUFFER_BYTES - 1, strings->sh_offset + start);
    *end = 0;
    for (char *at = text; (at = memmem(at, (size_t)(end - at), search->prefix, prefix_bytes)); at++)
      for (size_t i = 0; i < search->count; i++)
        if (at > text && !at[-1] && at + strlen(at) < end &&
            !strcmp(at + prefix_bytes, search->names[i]))
          search->name_offsets[i] = start + (uint64_t)(at - text);
  }
}

static void find_symbols(struct symbol_search *search, const ElfW(Shdr) * table) {
  ElfW(Sym) *symbols = (ElfW(Sym) *)search->buffer;
  size_t step = BUFFER_BYTES / sizeof *symbols * sizeof *symbols;
  for (uint64_t start = 0; start < table->sh_size; start += step) {
    size_t wanted = table->sh_size - start < step ? table->sh_size - start : step;
    size_t count = read_at(search, symbols, wanted, table->sh_offset + start) / sizeof *symbols;
    for (const ElfW(Sym) *symbol = symbols; symbol < symbols + count; symbol++)
      for (size_t i = 0; i < search->count; i++)
        if (symbol->st_name && symbol->st_name == search->name_offsets[i] &&
            ELF64_ST_TYPE(symbol->st_info) == STT_FUNC)
          search->functions[i] = (void *)(search->image->bias + symbol->st_value);
  }
}

// The file may have been replaced since it was loaded, as by an upgrade.
static bool is_loaded_file(const struct symbol_search *search, const ElfW(Ehdr) * head) {
  size_t bytes = search->image->segment_count * sizeof(ElfW(Phdr));
  return bytes <= BUFFER_BYTES && read_at(search, search->buffer, bytes, head->e_phoff) == bytes &&
         !memcmp(search->buffer, search->image->segments, bytes);
}

static void search_file(void *argument) {
  struct symbol_search *search = argument;
  if ((search->file = open_privately(search->image->path, O_RDONLY)) < 0) return;
  ElfW(Ehdr) head;
  ElfW(Shdr) table, strings;
  if (read_at(search, &head, sizeof head, 0) == sizeof head && is_loaded_file(search, &head))
    for (unsigned number = 0; number < head.e_shnum; number++)
      if (read_section(search, &head, number, &table) && table.sh_type == SHT_SYMTAB &&
          read_section(search, &head, table.sh_link, &strings)) {
        find_names(search, &strings);
        find_symbols(search, &table);
      }
  syscall(SYS_close, search->file);
}

// Finds functions that the library does not export, each named by the prefix and one of the names.
void find_local_functions(const struct image *image, const char *prefix, const char *const *names,
                          void **functions, size_t count) {
  struct symbol_search search = {
      image, prefix, names, functions, count, -1, map_own_memory(BUFFER_BYTES), {0}};
  if (!search.buffer) return;
  // No other thread may count threads while the watcher's brief one runs.
  bool needs_lock = self.is_watcher && !policy.spares_service;
  if (needs_lock) lock_tables();
  with_own_descriptors(search_file, &search);
  if (needs_lock) unlock_tables();
  unmap_own_memory(search.buffer, BUFFER_BYTES);
}
