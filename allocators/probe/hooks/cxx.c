// All twenty forms of operator new and delete.
//
// jemalloc, mimalloc and tcmalloc serve them without calling malloc, and not all of them
// export every form. Here each ends in the real allocator's malloc or free. As the standard
// requires, derived forms call the basic ones by name, since a program may replace only those.
#include <dlfcn.h>
#include <stdlib.h>

#include "counting.h"

#define OPERATOR(symbol) __asm__(symbol) EXPORT

typedef const void *nothrow;

void *new_object(size_t) OPERATOR("_Znwm");
void *new_array(size_t) OPERATOR("_Znam");
void *new_object_aligned(size_t, size_t) OPERATOR("_ZnwmSt11align_val_t");
void *new_array_aligned(size_t, size_t) OPERATOR("_ZnamSt11align_val_t");
void *try_object(size_t, nothrow) OPERATOR("_ZnwmRKSt9nothrow_t");
void *try_array(size_t, nothrow) OPERATOR("_ZnamRKSt9nothrow_t");
void *try_object_aligned(size_t, size_t, nothrow) OPERATOR("_ZnwmSt11align_val_tRKSt9nothrow_t");
void *try_array_aligned(size_t, size_t, nothrow) OPERATOR("_ZnamSt11align_val_tRKSt9nothrow_t");
void delete_object(void *) OPERATOR("_ZdlPv");
void delete_array(void *) OPERATOR("_ZdaPv");
void delete_object_aligned(void *, size_t) OPERATOR("_ZdlPvSt11align_val_t");
void delete_array_aligned(void *, size_t) OPERATOR("_ZdaPvSt11align_val_t");

// The C++ runtime may have been loaded privately by an extension, out of RTLD_NEXT's sight.
static void *runtime_function(const char *symbol) {
  void *runtime = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
  if (!runtime) runtime = dlopen("libc++.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (!runtime) runtime = dlopen("libstdc++.so.6", RTLD_LAZY);
  void *function = runtime ? dlsym(runtime, symbol) : NULL;
  if (!function) abort();  // out of memory with no way to throw: what std::terminate would do
  return function;
}

// No guard is held here, so an exception from the handler or the throw strands nothing.
COLD static void handle_failure(void) {
  typedef void (*handler)(void);
  handler installed = ((handler (*)(void))runtime_function("_ZSt15get_new_handlerv"))();
  (installed ? installed : (handler)runtime_function("_ZSt17__throw_bad_allocv"))();
}

static void *aligned_block(size_t bytes, size_t alignment) {
  void *block;
  if (alignment < sizeof(void *)) alignment = sizeof(void *);
  return posix_memalign(&block, alignment, bytes ? bytes : 1) ? NULL : block;
}

COLD static void *retry_new(size_t bytes) {
  void *block;
  do handle_failure();
  while (!(block = counted_malloc(bytes)));
  return block;
}

void *new_object(size_t bytes) {
  void *block = real.malloc(bytes);
  return LIKELY(block) ? count_new_block(block, bytes, true) : retry_new(bytes);
}

void *new_object_aligned(size_t bytes, size_t alignment) {
  void *block;
  while (!(block = aligned_block(bytes, alignment))) handle_failure();
  return block;
}

void *new_array(size_t bytes) { return new_object(bytes); }

void *new_array_aligned(size_t bytes, size_t alignment) {
  return new_object_aligned(bytes, alignment);
}

// C cannot catch. The runtime's nothrow forms do no more than call the throwing ones, which
// are the probe's or the program's, inside a try block.
#define RUNTIME_FORM(form, symbol)                                              \
  ({                                                                            \
    static __typeof__(&form) cached;                                            \
    if (!LOAD_ACQUIRE(cached)) STORE_RELEASE(cached, runtime_function(symbol)); \
    LOAD(cached);                                                               \
  })

static void *own_new_object(size_t) __attribute__((alias("_Znwm")));
static void *own_new_array(size_t) __attribute__((alias("_Znam")));
static void *own_new_object_aligned(size_t, size_t) __attribute__((alias("_ZnwmSt11align_val_t")));
static void *own_new_array_aligned(size_t, size_t) __attribute__((alias("_ZnamSt11align_val_t")));

void *try_object(size_t bytes, nothrow tag) {
  void *block = new_object == own_new_object ? counted_malloc(bytes) : NULL;
  return block ?: RUNTIME_FORM(try_object, "_ZnwmRKSt9nothrow_t")(bytes, tag);
}

void *try_array(size_t bytes, nothrow tag) {
  bool replaced = new_object != own_new_object || new_array != own_new_array;
  void *block = replaced ? NULL : counted_malloc(bytes);
  return block ?: RUNTIME_FORM(try_array, "_ZnamRKSt9nothrow_t")(bytes, tag);
}

void *try_object_aligned(size_t bytes, size_t alignment, nothrow tag) {
  bool replaced = new_object_aligned != own_new_object_aligned;
  void *block = replaced ? NULL : aligned_block(bytes, alignment);
  if (block) return block;
  return RUNTIME_FORM(try_object_aligned, "_ZnwmSt11align_val_tRKSt9nothrow_t")(bytes, alignment,
                                                                                tag);
}

void *try_array_aligned(size_t bytes, size_t alignment, nothrow tag) {
  bool replaced =
      new_object_aligned != own_new_object_aligned || new_array_aligned != own_new_array_aligned;
  void *block = replaced ? NULL : aligned_block(bytes, alignment);
  if (block) return block;
  return RUNTIME_FORM(try_array_aligned, "_ZnamSt11align_val_tRKSt9nothrow_t")(bytes, alignment,
                                                                               tag);
}

void delete_object(void *block) { counted_free(block); }

void delete_array(void *block) { delete_object(block); }

void delete_object_aligned(void *block, size_t alignment) {
  (void)alignment;
  counted_free(block);
}

void delete_array_aligned(void *block, size_t alignment) {
  delete_object_aligned(block, alignment);
}

// The remaining forms add a size or a nothrow tag, and neither changes what is done.
#define DELETE_FORM(name, symbol, parameters, call) \
  void name parameters OPERATOR(symbol);            \
  void name parameters { call; }
#define IGNORED __attribute__((unused))

DELETE_FORM(delete_object_sized, "_ZdlPvm", (void *block, IGNORED size_t bytes),
            delete_object(block))
DELETE_FORM(delete_array_sized, "_ZdaPvm", (void *block, IGNORED size_t bytes), delete_array(block))
DELETE_FORM(delete_object_nothrow, "_ZdlPvRKSt9nothrow_t", (void *block, IGNORED nothrow tag),
            delete_object(block))
DELETE_FORM(delete_array_nothrow, "_ZdaPvRKSt9nothrow_t", (void *block, IGNORED nothrow tag),
            delete_array(block))
DELETE_FORM(delete_object_sized_aligned, "_ZdlPvmSt11align_val_t",
            (void *block, IGNORED size_t bytes, size_t alignment),
            delete_object_aligned(block, alignment))
DELETE_FORM(delete_array_sized_aligned, "_ZdaPvmSt11align_val_t",
            (void *block, IGNORED size_t bytes, size_t alignment),
            delete_array_aligned(block, alignment))
DELETE_FORM(delete_object_aligned_nothrow, "_ZdlPvSt11align_val_tRKSt9nothrow_t",
            (void *block, size_t alignment, IGNORED nothrow tag),
            delete_object_aligned(block, alignment))
DELETE_FORM(delete_array_aligned_nothrow, "_ZdaPvSt11align_val_tRKSt9nothrow_t",
            (void *block, size_t alignment, IGNORED nothrow tag),
            delete_array_aligned(block, alignment))
