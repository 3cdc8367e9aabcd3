// A Node-API addon that loses 300 bytes in each call. It declares what it needs, for Debian ships
// node's headers apart.
#include <stdlib.h>
#include <string.h>

int napi_create_function(void *env, const char *name, size_t length, void *(*call)(void *, void *),
                         void *data, void **result);

static void *volatile tokens;

void *tokenize(void *env, void *arguments) {
  (void)env, (void)arguments;
  tokens = memset(malloc(300), 7, 300);
  return NULL;
}

void *napi_register_module_v1(void *env, void *exports) {
  napi_create_function(env, "tokenize", strlen("tokenize"), tokenize, NULL, &exports);
  return exports;
}
