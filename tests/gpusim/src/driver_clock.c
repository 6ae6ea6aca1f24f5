/* libcuda.so.1: how long work takes.
 *
 * Bytes move in driver_queue.c. This only says when each stream's work will have ended, so
 * that a wait can last until then. Callers hold the driver's lock.
 */
#define _GNU_SOURCE
#include "driver.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

static _Thread_local double due;

static double later(double a, double b) { return a > b ? a : b; }

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

double copy_seconds(size_t size)
{
    const char *rate = getenv("GPUSIM_COPY_GBPS");
    return rate && atof(rate) > 0 ? size / (atof(rate) * 1e9) : 0;
}

/* The legacy stream and blocking streams each wait for the other's earlier work. */
double lane_ends(Lane lane)
{
    Context *ctx = lane.ctx;
    return later(*lane.ends, !lane.stream ? ctx->blocking_ends : lane.blocking ? ctx->legacy_ends : 0);
}

void lane_waits(Lane lane, double until)
{
    *lane.ends = later(lane_ends(lane), until);
    if (lane.blocking)
        lane.ctx->blocking_ends = later(lane.ctx->blocking_ends, *lane.ends);
    lane.ctx->all_ends = later(lane.ctx->all_ends, *lane.ends);
}

void lane_works(Lane lane, Engine engine, double seconds)
{
    double *free_at = &lane.ctx->engine_ends[engine];
    if (seconds > 0)
        lane_waits(lane, *free_at = later(later(now(), lane_ends(lane)), *free_at) + seconds);
}

/* The call that is under way returns no sooner. It sleeps once it has let go of the lock. */
void return_at(double time) { due = later(due, time); }

void sleep_if_due(void)
{
    struct timespec until = {(time_t)due, (due - (time_t)due) * 1e9};
    while (due > 0 && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {}
    due = 0;
}

/* Not part of the driver: stands for a kernel that does nothing but take time. */
API Result gpusimKernel(int milliseconds, Handle *stream)
{
    Lane lane;
    ENTER(milliseconds >= 0);
    TRY(stream_lane(stream, &lane));
    TRY(capture_check_lane(lane));
    if (!capture_is_active(lane))
        lane_works(lane, COMPUTE, milliseconds / 1e3);
    return OK;
}
