// Points a running process's calls at the hooks, and back again.
//
// Each library calls the functions of others through slots that the loader has filled. A slot is
// changed only if it holds the very function that the hook will pass the call to, or has not been
// filled yet. So no record is needed to undo this.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#include "pools.h"

#ifdef __aarch64__
enum { CALL_SLOT = R_AARCH64_JUMP_SLOT, ADDRESS_SLOT = R_AARCH64_GLOB_DAT, DATA = R_AARCH64_ABS64 };
#else
enum { CALL_SLOT = R_X86_64_JUMP_SLOT, ADDRESS_SLOT = R_X86_64_GLOB_DAT, DATA = R_X86_64_64 };
#endif

enum { MOST_HOOKS = 192, LIBRARY_PATH_BYTES = 4096 };

static struct hook {
  const char *name;
  void *hook, *original;
} hooks[MOST_HOOKS];
static size_t hook_count;

// What the loader's counts of loaded and unloaded libraries were, and how many were then listed.
static struct progress {
  unsigned long long loads, unloads;
  size_t done;
} redirected;

// ---- Going through the libraries

struct cursor {
  size_t index, wanted;
  struct progress counts;
  char name[LIBRARY_PATH_BYTES];
};

static int copy_wanted(struct dl_phdr_info *info, size_t size, void *argument) {
  (void)size;
  struct cursor *cursor = argument;
  cursor->counts = (struct progress){info->dlpi_adds, info->dlpi_subs, 0};
  if (cursor->index++ != cursor->wanted) return 0;
  *stpncpy(cursor->name, info->dlpi_name, LIBRARY_PATH_BYTES - 1) = 0;
  return 1;
}

// Returns false past the last library. The list is locked only for a moment.
static bool find_library(size_t number, struct cursor *cursor) {
  cursor->index = 0;
  cursor->wanted = number;
  for (unsigned turn = 0; !begin_probes_listing();) let_others_run(turn++);
  bool is_found = dl_iterate_phdr(copy_wanted, cursor);
  end_probes_listing();
  return is_found;
}

// Opening it waits until any load is complete, and then keeps it from being unloaded.
static struct link_map *pin(const struct cursor *cursor) {
  return dlopen(*cursor->name ? cursor->name : NULL, RTLD_LAZY | RTLD_NOLOAD);
}

// The probe's own dlclose may be its hook, which would make the unwinder forget what it knows.
static void unpin(struct link_map *library) {
  static int (*close_library)(void *);
  if (!close_library) close_library = dlsym(RTLD_DEFAULT, "dlclose");
  close_library(library);
}

static bool is_defined_at(void *function) {
  Dl_info found;
  const ElfW(Sym) * symbol;
  return !dladdr1(function, &found, (void **)&symbol, RTLD_DL_SYMENT) || !symbol ||
         symbol->st_shndx != SHN_UNDEF;
}

static bool lies_in(void *function, const void *library) {
  Dl_info found;
  struct link_map *owner;
  return dladdr1(function, &found, (void **)&owner, RTLD_DL_LINKMAP) && owner == library;
}

static struct link_map *own_library(void) {
  Dl_info found;
  struct link_map *own = NULL;
  dladdr1(own_library, &found, (void **)&own, RTLD_DL_LINKMAP);
  return own;
}

// A program that is not position-independent has a stub for each function whose address it takes.
// The stub calls through a slot, and so through the hook. The function is in a later library.
void *programs_function(const char *name) {
  static struct cursor cursor;
  void *function = dlsym(RTLD_DEFAULT, name);
  if (!function || lies_in(function, own_library())) return NULL;
  if (is_defined_at(function)) return function;
  function = NULL;
  for (size_t number = 1; !function && find_library(number, &cursor); number++) {
    struct link_map *library = pin(&cursor);
    if (!library) continue;
    if (!lies_in(function = dlsym(library, name), library)) function = NULL;
    unpin(library);
  }
  return function;
}

// Most processors' loaders have added the library's bias to these entries, but not all.
static uintptr_t entry_of(const struct link_map *library, int64_t tag, bool is_address) {
  for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag == tag)
      return entry->d_un.d_ptr +
             (is_address && entry->d_un.d_ptr < library->l_addr ? library->l_addr : 0);
  return 0;
}

// ---- The hooks

// ctypes keeps the address of each function that it has looked up, and calls it through libffi.
static void (*original_ffi_call)(void *, void *, void *, void **);

static void call_through_hook(void *signature, void *function, void *result, void **arguments) {
  for (const struct hook *each = hooks; each < hooks + hook_count && observing(); each++)
    if (each->original == function) function = each->hook;
  original_ffi_call(signature, function, result, arguments);
}

static bool is_of_heap(const char *name) {
  static const char *const parts[] = {"alloc", "free", "memalign", "strdup", "strndup", "realpath"};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
    if (strstr(name, parts[i])) return true;
  return false;
}

static bool should_hook(const char *name, void *original) {
  bool is_heap_whole = !real.is_overridden && is_within(real.code, real.usable_size);
  if (!original || is_within(segment_around((void *)getauxval(AT_ENTRY)), original)) return false;
  // The C++ runtime's own operators call malloc, and are seen there.
  if (!strncmp(name, "_Z", 2)) return is_heap_whole && is_within(real.code, original);
  return is_heap_whole || !is_of_heap(name);
}

static int compare_hooks(const void *one, const void *other) {
  return strcmp(((const struct hook *)one)->name, ((const struct hook *)other)->name);
}

// Every function that the probe exports under another's name is a hook. The linker puts the names
// straight after the symbols.
static void list_hooks(void) {
  const struct link_map *own = own_library();
  const char *names = (const char *)entry_of(own, DT_STRTAB, true);
  for (const ElfW(Sym) *symbol = (const void *)entry_of(own, DT_SYMTAB, true);
       (const char *)(symbol + 1) <= names && hook_count < MOST_HOOKS; symbol++) {
    if (ELF64_ST_TYPE(symbol->st_info) != STT_FUNC || symbol->st_shndx == SHN_UNDEF) continue;
    struct hook hook = {names + symbol->st_name, (void *)(own->l_addr + symbol->st_value), NULL};
    if (should_hook(hook.name, hook.original = programs_function(hook.name)))
      hooks[hook_count++] = hook;
  }
  qsort(hooks, hook_count, sizeof *hooks, compare_hooks);
}

// ---- The slots

struct change {
  struct link_map *library;
  struct image image;
  bool is_hooking;
};

// Until its first call, a slot leads to a stub in its own library, which has no symbol.
static bool is_unbound(const struct change *change, const ElfW(Rela) * relocation, void *value) {
  Dl_info found;
  return ELF64_R_TYPE(relocation->r_info) == CALL_SLOT && lies_in(value, change->library) &&
         dladdr(value, &found) && found.dli_saddr != value;
}

static void change_slot(const struct change *change, const ElfW(Rela) * relocation,
                        const char *name) {
  void **slot = (void **)(change->image.bias + relocation->r_offset);
  struct hook for_ffi = {"ffi_call", call_through_hook, NULL};
  const struct hook *hook =
      bsearch(&(struct hook){.name = name}, hooks, hook_count, sizeof *hooks, compare_hooks);
  if (!hook && !strcmp(name, for_ffi.name)) {
    if (!original_ffi_call && !lies_in(*slot, change->library)) original_ffi_call = *slot;
    if ((for_ffi.original = original_ffi_call)) hook = &for_ffi;
  }
  if (!hook || (uintptr_t)slot % sizeof *slot) return;
  void *value = LOAD(*slot);
  if (!change->is_hooking && value == hook->hook) write_slot(&change->image, slot, hook->original);
  if (change->is_hooking &&
      (value == hook->original || (hook != &for_ffi && is_unbound(change, relocation, value))))
    write_slot(&change->image, slot, hook->hook);
}

static void change_slots(const struct change *change, int64_t table_tag, int64_t bytes_tag) {
  const ElfW(Sym) *symbols = (const void *)entry_of(change->library, DT_SYMTAB, true);
  const char *names = (const char *)entry_of(change->library, DT_STRTAB, true);
  const ElfW(Rela) *table = (const void *)entry_of(change->library, table_tag, true);
  size_t count = entry_of(change->library, bytes_tag, false) / sizeof *table;
  // Those that name no symbol come first, and a large library has hundreds of thousands.
  size_t at = table_tag == DT_RELA ? entry_of(change->library, DT_RELACOUNT, false) : 0;
  for (; table && at < count; at++) {
    unsigned type = ELF64_R_TYPE(table[at].r_info);
    if (type == CALL_SLOT || type == ADDRESS_SLOT || (type == DATA && !table[at].r_addend))
      change_slot(change, &table[at], names + symbols[ELF64_R_SYM(table[at].r_info)].st_name);
  }
}

static void change_library(struct link_map *library, bool is_hooking) {
  struct change change = {library, {0}, is_hooking};
  for (unsigned turn = 0; !find_image((uintptr_t)library->l_ld, &change.image) && turn < 1000;)
    let_others_run(turn++);
  // Another allocator's calls are its own business. Slots that lie in code cannot be written.
  bool is_allocator = !real.is_glibc && !real.is_overridden && lies_in(real.malloc, library);
  if (!change.image.segments || is_allocator || entry_of(library, DT_FLAGS, false) & DF_TEXTREL)
    return;
  change_slots(&change, DT_JMPREL, DT_PLTRELSZ);
  change_slots(&change, DT_RELA, DT_RELASZ);
}

// Returns the loader's counts as they were at the start, and how many libraries it came to.
static struct progress change_libraries(size_t first, bool is_hooking) {
  static struct cursor cursor;
  find_library(0, &cursor);
  struct progress progress = cursor.counts;
  for (progress.done = first; find_library(progress.done, &cursor); progress.done++) {
    struct link_map *library = pin(&cursor);
    if (!library) continue;
    change_library(library, is_hooking);
    // An idle JVM would not be met in any stack.
    void *in_jvm = is_hooking ? dlsym(library, "JNI_GetCreatedJavaVMs") : NULL;
    if (in_jvm) note_module_at((uintptr_t)in_jvm);
    unpin(library);
  }
  return progress;
}

void redirect_imports(void) {
  static struct cursor cursor;
  enter_probe();
  if (!hook_count) list_hooks();
  find_library(0, &cursor);
  if (cursor.counts.unloads != redirected.unloads) redirected.done = 0;  // the list has shifted
  if (!redirected.done || cursor.counts.loads != redirected.loads) {
    // Hooks call one another through the probe's own slots, so those come first.
    if (!redirected.done) change_library(own_library(), true);
    redirected = change_libraries(redirected.done, true);
  }
  leave_probe();
}

// If a library is unloaded meanwhile, the list shifts, and another may have been passed over.
void restore_imports(void) {
  enum { MOST_PASSES = 8 };
  static struct cursor cursor;
  for (unsigned pass = 0; pass < MOST_PASSES; pass++) {
    struct progress before = change_libraries(0, false);
    find_library(0, &cursor);
    if (cursor.counts.unloads == before.unloads) break;
  }
  redirected.done = 0;
}
