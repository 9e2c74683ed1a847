// As much of NVIDIA's driver as ops/driver.py calls. Variables say what it finds.
#include <cstdio>
#include <cstdlib>

static long long setting(const char* name) { return atoll(getenv(name)); }

static long long of_card(const char* name, int card) {  // from numbers with spaces between
  char* rest = getenv(name);
  for (int i = 0; i < card; ++i) strtoll(rest, &rest, 10);
  return atoll(rest);
}

static int current = -1, retained = 0;

extern "C" {
int cuInit(unsigned) { return setting("STAND_IN_INIT"); }
int cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_VERSION"), 0; }
int cuDeviceGetCount(int* count) { return *count = setting("STAND_IN_CARDS"), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuCtxGetDevice(int* device) { return *device = current, current < 0 ? 201 : 0; }
int cuDeviceTotalMem_v2(size_t* total, int) { return *total = setting("STAND_IN_TOTAL"), 0; }

int cuDeviceGetName(char* name, int size, int) {
  return snprintf(name, size, "%s", getenv("STAND_IN_NAME")), 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const int capability = setting("STAND_IN_CAPABILITY");
  *value = attribute == 75 ? capability / 10 : capability % 10;
  return attribute == 75 || attribute == 76 ? 0 : 1;
}

int cuDevicePrimaryCtxRetain(long long* context, int device) {
  if (!of_card("STAND_IN_FREE", device)) return 2;
  return *context = device + 1, ++retained, 0;
}

int cuDevicePrimaryCtxRelease_v2(int) { return --retained, 0; }
int cuCtxPushCurrent_v2(long long context) { return current = context - 1, 0; }
int cuCtxPopCurrent_v2(long long*) { return current = -1, 0; }

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  if (current < 0) return 201;
  return *free = of_card("STAND_IN_FREE", current), cuDeviceTotalMem_v2(total, current);
}

int cuGetErrorName(int status, const char** name) {
  *name = status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : nullptr;
  return !*name;
}

int contexts() { return retained; }
}
