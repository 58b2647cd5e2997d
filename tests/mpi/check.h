/* What the test programs share. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(claim) ((claim) ? (void)0 : (fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #claim), exit(3)))

/* Bytes that depend on `seed`. */
static inline unsigned char *filled(int seed, size_t length) {
    unsigned char *bytes = malloc(length + 1);
    for (size_t i = 0; i < length; i++) bytes[i] = seed * 37 + i * 7 + (i >> 8);
    return bytes;
}

static inline int holds(const void *bytes, int seed, size_t length) {
    unsigned char *wanted = filled(seed, length);
    int is_same = !memcmp(bytes, wanted, length);
    return free(wanted), is_same;
}
