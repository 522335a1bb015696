/* A stand-in for libnvidia-ml.so.1, steered by files in $FAKE_NVML:
   gpus: a line per card, "uuid name major minor total free compute_mode tenant_pid error mig_instances"
   init_error: the code that nvmlInit returns;  hang: calls block while it exists;  xid: "card number", read once.
   Like the real one, it keeps a file open for each card that a process has asked for by UUID: opened-UUID. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, MIG = 100 };
typedef unsigned long long u64;
typedef uintptr_t Handle; /* card + 1, plus MIG times (instance + 1) */
typedef struct { char uuid[64], name[64]; int major, minor; u64 total, free; int mode, tenant, error, instances; } Card;
typedef struct { unsigned pid; u64 memory; unsigned instance, compute_instance; } Process;
typedef struct { Handle device; u64 type, data; unsigned instance, compute_instance; } Event;

static Card cards[16];
static unsigned count, registered;

static const char* path(const char* name) {
  static char text[4096];
  snprintf(text, sizeof text, "%s/%s", getenv("FAKE_NVML"), name);
  return text;
}

static void refresh(void) {
  while (access(path("hang"), F_OK) == 0) usleep(10000);
  FILE* file = fopen(path("gpus"), "r");
  Card* c = cards;
  while (fscanf(file, "%63s %63s %d %d %llu %llu %d %d %d %d", c->uuid, c->name, &c->major, &c->minor, &c->total,
                &c->free, &c->mode, &c->tenant, &c->error, &c->instances) == 10)
    c++;
  count = c - cards;
  fclose(file);
}

#define CARD(handle) refresh(); Card* c = &cards[handle % MIG - 1]; if (c->error) return c->error

int nvmlInitWithFlags(unsigned flags) {
  int code = OK;
  refresh();
  FILE* file = fopen(path("init_error"), "r");
  if (file && fscanf(file, "%d", &code)) fclose(file);
  return code;
}
const char* nvmlErrorString(int code) { return "fake error"; }
int nvmlSystemGetDriverVersion(char* out, unsigned size) { strcpy(out, "580.65.06"); return OK; }
int nvmlDeviceGetCount_v2(unsigned* out) { *out = count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* out) { *out = index + 1; return OK; }
int nvmlDeviceGetHandleByUUID(const char* uuid, Handle* out) {
  char name[128];
  snprintf(name, sizeof name, "opened-%s", uuid);
  open(path(name), O_CREAT | O_RDONLY, 0600);
  for (*out = 1; *out <= count; ++*out) if (!strcmp(cards[*out - 1].uuid, uuid)) return OK;
  return NOT_FOUND;
}
int nvmlDeviceGetUUID(Handle h, char* out, unsigned size) {
  CARD(h);
  if (h > MIG) snprintf(out, size, "MIG-%d", (int)(h / MIG)); else strcpy(out, c->uuid);
  return OK;
}
int nvmlDeviceGetName(Handle h, char* out, unsigned size) { CARD(h); strcpy(out, c->name); return OK; }
int nvmlDeviceGetCudaComputeCapability(Handle h, int* major, int* minor) { CARD(h); *major = c->major; *minor = c->minor; return OK; }
int nvmlDeviceGetMemoryInfo(Handle h, u64* out) {
  CARD(h);
  const int parts = h > MIG ? c->instances : 1;
  out[0] = c->total / parts, out[1] = c->free / parts, out[2] = out[0] - out[1];
  return c->total ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetComputeMode(Handle h, int* out) { CARD(h); *out = c->mode; return OK; }
int nvmlDeviceGetComputeRunningProcesses_v3(Handle h, unsigned* size, Process* out) {
  CARD(h);
  *size = c->tenant != 0;
  if (*size && !out) return INSUFFICIENT_SIZE;
  if (*size) *out = (Process){c->tenant, c->total - c->free};
  return OK;
}
int nvmlDeviceGetMigMode(Handle h, unsigned* now, unsigned* next) { CARD(h); *now = *next = 1; return c->instances ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetMaxMigDeviceCount(Handle h, unsigned* out) { *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Handle h, int index, Handle* out) {
  CARD(h);
  *out = h + MIG * (index + 1);
  return index < c->instances ? OK : NOT_FOUND;
}
/* Even cards share a switch, and so do odd ones. */
int nvmlDeviceGetTopologyCommonAncestor(Handle a, Handle b, int* out) { *out = a % 2 == b % 2 ? 10 : 50; return OK; }
int nvmlDeviceGetTemperature(Handle h, int sensor, unsigned* out) { CARD(h); *out = 61; return OK; }
int nvmlDeviceGetUtilizationRates(Handle h, unsigned* out) { CARD(h); out[0] = out[1] = 40; return OK; }
int nvmlEventSetCreate(Handle* out) { *out = 1; return OK; }
int nvmlDeviceRegisterEvents(Handle h, u64 types, Handle set) { registered |= (types == 8) << h; return OK; }
int nvmlEventSetWait_v2(Handle set, Event* out, unsigned milliseconds) {
  unsigned card, number;
  refresh();
  FILE* file = fopen(path("xid"), "r");
  const int found = file && fscanf(file, "%u %u", &card, &number) == 2 && registered >> (card + 1) & 1;
  if (file) fclose(file);
  if (!found) return usleep(milliseconds * 1000), TIMEOUT;
  unlink(path("xid"));
  *out = (Event){card + 1, 8, number};
  return OK;
}
