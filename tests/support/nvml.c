/* A stand-in for libnvidia-ml.so.1, written from pynvml's declarations.
 *
 * Tests plant loads with sim_set and faults with sim_fail. It proves our use of the binding,
 * not the behaviour of a driver. -DOLD_DRIVER leaves out the calls that old drivers lack.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, TOO_SMALL };
enum { CARDS = 8, CHANGES = 4096, FAULTS = 32, PROCESSES = 8, POWER_INSTANT = 186 };
typedef unsigned long long u64;

typedef struct {
    double total, used, reserved, limit_w, util, temperature, sm_mhz, memory_mhz, throttle;
    double mig_used, mig_total, field_error, energy_scale;
    char name[96];
    struct { double at_s, watts; } power[CHANGES];
    int changes;
    struct { unsigned pid; u64 bytes; } process[PROCESSES];
    unsigned processes;
} Card;
typedef struct { int index, is_slice; } Handle;

static Card cards[CARDS];
static Handle handles[CARDS][2];
static struct { char call[64]; int index, code, every, seen; double delay_s; } faults[FAULTS];
static int card_count, fault_count, users, power_reads;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static double now_s(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

/* ---- What tests call ---- */

void sim_reset(int count) {
    memset(cards, 0, sizeof cards);
    card_count = count, fault_count = users = power_reads = 0;
    for (int i = 0; i < CARDS; i++) {
        Card *c = &cards[i];
        c->total = 16.0 * (1 << 30), c->used = 1 << 30, c->reserved = 300 << 20;
        c->limit_w = 250, c->temperature = 40, c->sm_mhz = 1400, c->memory_mhz = 5000;
        c->throttle = 1, c->energy_scale = 1;
        c->power[0].at_s = now_s() - 100, c->power[0].watts = 50, c->changes = 1;
        strcpy(c->name, "Simulated GPU");
        handles[i][0] = (Handle){i, 0}, handles[i][1] = (Handle){i, 1};
    }
}

__attribute__((constructor)) static void start(void) {
    const char *count = getenv("SIMULATED_GPUS");
    sim_reset(count ? atoi(count) : 1);
}

int sim_set(int index, const char *key, double value) {
    Card *c = &cards[index];
    if (!strcmp(key, "power_w") && c->changes < CHANGES) {
        c->power[c->changes].at_s = now_s(), c->power[c->changes].watts = value;
        __atomic_add_fetch(&c->changes, 1, __ATOMIC_RELEASE);
        return 1;
    }
#define KEY(field) if (!strcmp(key, #field)) return c->field = value, 1;
    KEY(total) KEY(used) KEY(limit_w) KEY(util) KEY(temperature) KEY(sm_mhz) KEY(throttle)
    KEY(mig_used) KEY(mig_total) KEY(field_error) KEY(energy_scale)
    return 0;
}

void sim_name(int index, const char *name) { snprintf(cards[index].name, 96, "%s", name); }

void sim_process(int index, unsigned pid, u64 bytes) {
    Card *c = &cards[index];
    unsigned i = 0;
    while (i < c->processes && c->process[i].pid != pid) i++;
    c->process[i].pid = pid, c->process[i].bytes = bytes;
    if (i == c->processes) c->processes++;
}

/* Every `every`th call whose name holds `call` waits, then returns `code`. Index -1 is any card. */
void sim_fail(const char *call, int index, int code, int every, double delay_s) {
    pthread_mutex_lock(&lock);
    snprintf(faults[fault_count].call, 64, "%s", call);
    faults[fault_count].index = index, faults[fault_count].code = code;
    faults[fault_count].every = every, faults[fault_count].delay_s = delay_s;
    faults[fault_count++].seen = 0;
    pthread_mutex_unlock(&lock);
}

int sim_users(void) { return users; }
int sim_power_reads(void) { return power_reads; }

/* ---- What pynvml calls ---- */

static int fault(const char *call, int index) {
    int code = OK;
    double delay_s = 0;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < fault_count && !code; i++)
        if (strstr(call, faults[i].call) && (faults[i].index < 0 || faults[i].index == index))
            if (++faults[i].seen % faults[i].every == 0)
                code = faults[i].code, delay_s = faults[i].delay_s;
    pthread_mutex_unlock(&lock);
    if (delay_s) usleep(delay_s * 1e6);
    return code;
}

#define ENTER(index) \
    if (!users) return UNINITIALIZED; \
    int code = fault(__func__, index); \
    if (code) return code
#define CARD(handle) ENTER(handle->index); Card *c = &cards[handle->index]; (void)c

static double joules_until(Card *c, double end_s) {
    double joules = 0;
    for (int i = 0, n = c->changes; i < n && c->power[i].at_s < end_s; i++) {
        double next_s = i + 1 < n && c->power[i + 1].at_s < end_s ? c->power[i + 1].at_s : end_s;
        joules += c->power[i].watts * (next_s - c->power[i].at_s);
    }
    return joules;
}

int nvmlInitWithFlags(unsigned flags) {
    int code = fault(__func__, -1);
    if (!code) __atomic_add_fetch(&users, 1, __ATOMIC_SEQ_CST);
    return code;
}
int nvmlShutdown(void) { ENTER(-1); __atomic_sub_fetch(&users, 1, __ATOMIC_SEQ_CST); return OK; }
const char *nvmlErrorString(int code) { return "simulated error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    ENTER(-1);
    snprintf(out, size, "999.99");
    return OK;
}
int nvmlDeviceGetCount_v2(unsigned *out) { ENTER(-1); *out = card_count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle **out) {
    ENTER((int)index);
    if ((int)index >= card_count) return INVALID_ARGUMENT;
    *out = &handles[index][0];
    return OK;
}

static void uuid_of(Handle *h, char *out, unsigned size) {
    snprintf(out, size, "%s-%c%d%06d-0000-0000-0000-000000000000", h->is_slice ? "MIG" : "GPU",
             h->is_slice ? 'b' : 'a', h->index, 0);
}
int nvmlDeviceGetUUID(Handle *h, char *out, unsigned size) {
    CARD(h);
    uuid_of(h, out, size);
    return OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, Handle **out) {
    ENTER(-1);
    char own[96];
    for (int i = 0; i < 2 * card_count; i++) {
        uuid_of(*out = &handles[i / 2][i % 2], own, sizeof own);
        if (!strcmp(own, uuid)) return OK;
    }
    return NOT_FOUND;
}
int nvmlDeviceGetIndex(Handle *h, unsigned *out) { CARD(h); *out = h->index; return OK; }
int nvmlDeviceGetName(Handle *h, char *out, unsigned size) {
    CARD(h);
    snprintf(out, size, "%s%s", c->name, h->is_slice ? " MIG 1g" : "");
    return OK;
}

int nvmlDeviceGetMemoryInfo(Handle *h, u64 out[3]) {
    CARD(h);
    out[0] = c->total, out[2] = c->used + c->reserved, out[1] = out[0] - out[2];
    return OK;
}
int nvmlDeviceGetPowerUsage(Handle *h, unsigned *out) {
    CARD(h);
    double t = now_s();
    *out = 1000 * (joules_until(c, t) - joules_until(c, t - 1)) + 0.5;
    return OK;
}
int nvmlDeviceGetEnforcedPowerLimit(Handle *h, unsigned *out) {
    CARD(h);
    *out = 1000 * c->limit_w;
    return OK;
}
int nvmlDeviceGetUtilizationRates(Handle *h, unsigned out[2]) {
    CARD(h);
    if (c->mig_total) return NOT_SUPPORTED;
    out[0] = c->util, out[1] = 0;
    return OK;
}
int nvmlDeviceGetTemperature(Handle *h, int sensor, unsigned *out) {
    CARD(h);
    *out = c->temperature;
    return OK;
}
int nvmlDeviceGetClockInfo(Handle *h, int clock, unsigned *out) {
    CARD(h);
    *out = clock == 2 ? c->memory_mhz : c->sm_mhz;
    return OK;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(Handle *h, u64 *out) {
    CARD(h);
    *out = c->throttle;
    return OK;
}

typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } Process;
static int list_processes(Card *c, unsigned *count, Process *out) {
    unsigned room = *count;
    *count = c->processes;
    if (room < *count) return TOO_SMALL;
    for (unsigned i = 0; i < *count; i++) out[i] = (Process){c->process[i].pid, c->process[i].bytes};
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v2(Handle *h, unsigned *count, Process *out) {
    CARD(h);
    return list_processes(c, count, out);
}

#ifndef OLD_DRIVER
int nvmlDeviceGetComputeRunningProcesses_v3(Handle *h, unsigned *count, Process *out) {
    CARD(h);
    return list_processes(c, count, out);
}

typedef struct { unsigned version; u64 total, reserved, free, used; } Memory;
int nvmlDeviceGetMemoryInfo_v2(Handle *h, Memory *out) {
    CARD(h);
    if (out->version != (sizeof *out | 2 << 24)) return 25;
    out->total = h->is_slice ? c->mig_total : c->total;
    out->used = h->is_slice ? c->mig_used : c->used;
    out->reserved = c->reserved, out->free = out->total - out->used - out->reserved;
    return OK;
}

typedef struct {
    uint32_t id, scope;
    int64_t timestamp, latency_us;
    unsigned type, code;
    union { double real; unsigned whole; } value;
} Field;
int nvmlDeviceGetFieldValues(Handle *h, int count, Field *out) {
    CARD(h);
    power_reads++;
    for (int i = 0; i < count; i++) {
        out[i].type = 1;
        out[i].code = out[i].id == POWER_INSTANT ? c->field_error : NOT_SUPPORTED;
        out[i].value.whole = out[i].code ? 0 : 1000 * c->power[c->changes - 1].watts;
    }
    return OK;
}

/* The counter moves in steps of 100 ms. */
int nvmlDeviceGetTotalEnergyConsumption(Handle *h, u64 *out) {
    CARD(h);
    *out = 1000 * c->energy_scale * joules_until(c, (u64)(now_s() * 10) / 10.0);
    return OK;
}
int nvmlDeviceGetTemperatureV(Handle *h, int out[3]) { CARD(h); out[2] = c->temperature; return OK; }
int nvmlDeviceGetCurrentClocksEventReasons(Handle *h, u64 *out) {
    CARD(h);
    *out = c->throttle;
    return OK;
}

int nvmlDeviceGetMigMode(Handle *h, unsigned *current, unsigned *pending) {
    CARD(h);
    if (!c->mig_total) return NOT_SUPPORTED;
    *current = *pending = 1;
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(Handle *h, unsigned *out) { CARD(h); *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Handle *h, unsigned number, Handle **out) {
    CARD(h);
    if (number != 2) return NOT_FOUND;
    *out = &handles[h->index][1];
    return OK;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle *h, Handle **out) {
    CARD(h);
    *out = &handles[h->index][0];
    return OK;
}
#endif
