// Linked into the probe, whose private tables otherwise lie side by side in one mapping, where no
// sanitizer would see an index run out of one and into the next.
#include <stddef.h>

void *__interceptor_calloc(size_t count, size_t bytes);

void *__wrap_reserve_table(size_t bytes) { return __interceptor_calloc(1, bytes); }
