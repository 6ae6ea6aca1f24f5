/* libcuda.so.1: the rules of stream capture.
 *
 * Work given to a capturing stream is dropped, since no graph is ever launched. What is
 * simulated is which calls, from which threads, invalidate a capture. Callers hold the driver's lock.
 */
#include "driver.h"

#include <pthread.h>

enum { GLOBAL, THREAD_LOCAL, RELAXED, MAX_CAPTURES = 64 };

typedef struct {
    Lane lane; /* no context while the slot is free */
    int mode;
    pthread_t thread;
    bool invalidated;
} Capture;

static Capture captures[MAX_CAPTURES];
static _Thread_local int thread_mode = GLOBAL;

#define EACH_CAPTURE(c) \
    for (Capture *c = captures; c < captures + MAX_CAPTURES; c++) if (c->lane.ctx)

static bool is_own(const Capture *c) { return pthread_equal(c->thread, pthread_self()); }

static Capture *capture_of(Lane lane)
{
    enum { PER_THREAD = 2 };
    EACH_CAPTURE(c)
        if (c->lane.ctx == lane.ctx && c->lane.stream == lane.stream &&
            ((uintptr_t)lane.stream != PER_THREAD || is_own(c)))
            return c;
    return NULL;
}

/* The legacy stream encompasses every blocking stream of its context. */
static bool is_encompassed(const Capture *c, Lane lane)
{
    return !lane.stream && c->lane.ctx == lane.ctx && c->lane.blocking;
}

bool capture_is_active(Lane lane) { return capture_of(lane) != NULL; }

Result capture_check_lane(Lane lane)
{
    Result result = OK;
    EACH_CAPTURE(c)
        if (is_encompassed(c, lane))
            c->invalidated = true, result = STREAM_CAPTURE_IMPLICIT;
    Capture *own = capture_of(lane);
    return own && own->invalidated ? STREAM_CAPTURE_INVALIDATED : result;
}

Result capture_check_wait(Lane lane)
{
    Capture *own = capture_of(lane);
    if (own)
        return own->invalidated = true, STREAM_CAPTURE_UNSUPPORTED;
    TRY(capture_check_lane(lane));
    return capture_check_unsafe();
}

Result capture_check_context(Context *ctx)
{
    Result result = OK;
    EACH_CAPTURE(c)
        if (c->lane.ctx == ctx)
            c->invalidated = true, result = STREAM_CAPTURE_UNSUPPORTED;
    return result;
}

Result capture_check_unsafe(void)
{
    Result result = OK;
    EACH_CAPTURE(c)
        if (is_own(c) ? thread_mode != RELAXED && c->mode != RELAXED
                      : thread_mode == GLOBAL && c->mode == GLOBAL)
            c->invalidated = true, result = STREAM_CAPTURE_UNSUPPORTED;
    return result;
}

API Result cuThreadExchangeStreamCaptureMode(int *mode)
{
    ENTER(mode && *mode >= GLOBAL && *mode <= RELAXED);
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return OK;
}

API Result cuStreamBeginCapture_v2(Handle *stream, int mode)
{
    ENTER_STREAM(stream, mode >= GLOBAL && mode <= RELAXED);
    REQUIRE(lane.stream, STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!capture_of(lane), ILLEGAL_STATE);
    for (Capture *c = captures; c < captures + MAX_CAPTURES; c++)
        if (!c->lane.ctx)
            return *c = (Capture){lane, mode, pthread_self(), false}, OK;
    return OUT_OF_MEMORY;
}

API Result cuStreamEndCapture(Handle *stream, void **graph)
{
    static char empty_graph;
    ENTER_STREAM(stream, true);
    Capture *c = capture_of(lane);
    REQUIRE(c, ILLEGAL_STATE);
    REQUIRE(c->mode == RELAXED || is_own(c), STREAM_CAPTURE_WRONG_THREAD);
    c->lane.ctx = NULL;
    if (graph)
        *graph = c->invalidated ? NULL : &empty_graph;
    return c->invalidated ? STREAM_CAPTURE_INVALIDATED : OK;
}

API Result cuStreamIsCapturing(Handle *stream, int *status)
{
    ENTER_STREAM(stream, status);
    EACH_CAPTURE(c)
        REQUIRE(!is_encompassed(c, lane), STREAM_CAPTURE_IMPLICIT);
    Capture *own = capture_of(lane);
    *status = !own ? 0 : own->invalidated ? 2 : 1;
    return OK;
}

API Result cuGraphDestroy(void *graph) { return graph ? OK : INVALID_VALUE; }
