/* What the peers' programs share. Each mirrors a module of ../src, loop for loop. */
#pragma once

#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { COUNTED = 2048 };

/* A function that callgrind counts by its name. */
#define COUNTER __attribute__((noinline, noclone))

#define CHECK(condition) \
    do { \
        if (__builtin_expect(!(condition), 0)) fail(__LINE__, #condition); \
    } while (0)

__attribute__((cold, noreturn)) static inline void fail(int line, const char *condition)
{
    fprintf(stderr, "line %d: %s does not hold\n", line, condition);
    exit(1);
}

/* Pins this thread to the nth of the CPUs in BENCH_CPUS. */
static inline void pin(int nth)
{
    int cpus[2];
    const char *list = getenv("BENCH_CPUS");
    CHECK(list && sscanf(list, "%d,%d", &cpus[0], &cpus[1]) == 2);
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus[nth], &set);
    CHECK(sched_setaffinity(0, sizeof set, &set) == 0);
}

static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)(time.tv_sec % 1000000) * 1e9 + (double)time.tv_nsec;
}

static inline int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double percentile(double *samples, size_t count, double fraction)
{
    qsort(samples, count, sizeof *samples, by_value);
    return samples[(size_t)((double)(count - 1) * fraction)];
}

static inline void throughput(const char *name, uint64_t count, void (*run)(uint64_t))
{
    run(count / 10);
    double start = now();
    run(count);
    printf("%s %f\n", name, (now() - start) / (double)count);
}

static inline void latency(const char *name, uint64_t count, void (*run)(uint64_t))
{
    double *samples = calloc(count, sizeof *samples);
    CHECK(samples);
    run(count / 10);
    for (uint64_t i = 0; i < count; i++) {
        double start = now();
        run(1);
        samples[i] = now() - start;
    }
    printf("%s %f\n", name, percentile(samples, count, 0.5));
    printf("%s_tail %f\n", name, percentile(samples, count, 0.999));
    free(samples);
}

/* Makes the register pages of `bellpull emulate` ordinary memory, or traps them again. */
static inline void mute_doorbells(int muted)
{
    static unsigned long ranges[256][2];
    static int count;
    if (count == 0) {
        FILE *maps = fopen("/proc/self/maps", "r");
        CHECK(maps);
        for (char line[512]; count < 256 && fgets(line, sizeof line, maps);)
            if (strstr(line, " r--s ") && strstr(line, "/memfd:"))
                count += sscanf(line, "%lx-%lx", &ranges[count][0], &ranges[count][1]) == 2;
        fclose(maps);
        CHECK(count > 0);
    }
    for (int i = 0; i < count; i++) {
        int rights = PROT_READ | (muted ? PROT_WRITE : 0);
        CHECK(mprotect((void *)ranges[i][0], ranges[i][1] - ranges[i][0], rights) == 0);
    }
}
