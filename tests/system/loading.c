// Opens a libucc and then a libucp, and fails unless one library defines the functions of both.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

void ucc_get_version(void), ucp_get_version(void);

static void *library_of(void *function) {
    Dl_info found;
    return function && dladdr(function, &found) ? found.dli_fbase : NULL;
}

static void *opened(const char *file, const char *function) {
    void *handle = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    return handle ? library_of(dlsym(handle, function)) : NULL;
}

int main(int count, char **files) {
    void *library = opened(files[1], "ucc_get_version");
    if (!library || library != opened(files[2], "ucp_get_version")) return 1;
#ifdef LINKED
    if (library != library_of(ucc_get_version) || library != library_of(ucp_get_version)) return 2;
#endif
    return 0;
}
