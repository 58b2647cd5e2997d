/* Two workers of one process, with an endpoint each way. One that is given no turn is a busy peer. */
#include "check.h"
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define OK(call) CHECK((call) == UCS_OK)
#define REFUSED(call, status) CHECK(UCS_PTR_IS_ERR(refusal = (call)) && UCS_PTR_STATUS(refusal) == (status))
#define BYTES ucp_dt_make_contig(1)
#define EACH_SIZE(n) for (size_t n = 0; n <= 4 << 20; n = n * 7 + 3)
#define ALL (~0ul)
typedef struct { int mark, calls; ucs_status_t status; size_t length; } annex;

static ucp_context_h context;
static ucp_worker_h workers[2];
static ucp_ep_h to[2];
static const ucp_request_param_t plain;
static void *refusal __attribute__((unused));
static int inits, cleanups;

static void init(void *request) { *(annex *)request = (annex){.mark = 77}, __atomic_add_fetch(&inits, 1, __ATOMIC_RELAXED); }
static void cleanup(void *request) { CHECK(((annex *)request)->mark == 77), cleanups++; }
static void turn(void) { ucp_worker_progress(workers[0]), ucp_worker_progress(workers[1]); }
static ucs_status_t end(void *request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) turn();
    return ucp_request_free(request), status;
}
static ucp_ep_h connect_to(ucp_worker_h from, ucp_address_t *address, ucp_err_handler_t handler) {
    ucp_ep_h made;
    OK(ucp_ep_create(from, &(ucp_ep_params_t){UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | (handler.cb ? UCP_EP_PARAM_FIELD_ERR_HANDLER : 0), address, .err_handler = handler}, &made));
    return made;
}
static void start(ucs_thread_mode_t mode) {
    ucp_params_t params = {UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP, sizeof(annex), init, cleanup};
    OK(ucp_init(&params, NULL, &context));
    for (int i = 0; i < 2; i++) OK(ucp_worker_create(context, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, mode}, workers + i));
    for (int i = 0; i < 2; i++) {
        ucp_address_t *address;
        size_t length;
        OK(ucp_worker_get_address(workers[i], &address, &length));
        to[i] = connect_to(workers[!i], address, (ucp_err_handler_t){0});
        ucp_worker_release_address(workers[i], address);
    }
}

typedef struct { const char *name; void (*run)(void); ucs_thread_mode_t mode; } part;

/* Runs the part that `name` names, or all, each on workers of its own. */
static void run_parts(const part *parts, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++) {
        if (name && strcmp(name, parts[i].name)) continue;
        start(parts[i].mode);
        parts[i].run();
        for (int side = 0; side < 2; side++) OK(to[side] ? end(ucp_ep_close_nbx(to[side], &plain)) : UCS_OK);
        ucp_worker_destroy(workers[0]), ucp_worker_destroy(workers[1]), ucp_cleanup(context);
        CHECK(inits > 0 && inits == cleanups);
        printf("%s passed\n", parts[i].name), fflush(stdout);
    }
}
