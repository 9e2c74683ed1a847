// As much of NVIDIA's driver as ops/driver.py calls. Environment variables configure it.
#include <cstdio>
#include <cstdlib>

static long long setting(const char* name) { return atoll(getenv(name)); }

static long long gpu_setting(const char* name, int gpu) {  // from numbers with spaces between
  char* rest = getenv(name);
  for (int i = 0; i < gpu; ++i) strtoll(rest, &rest, 10);
  return atoll(rest);
}

static int current = -1, retained = 0, missing_contexts = 0;

extern "C" {
int cuInit(unsigned) { return setting("FAKE_DRIVER_INIT"); }
int cuDriverGetVersion(int* version) { return *version = setting("FAKE_DRIVER_VERSION"), 0; }
int cuDeviceGetCount(int* count) { return *count = setting("FAKE_DRIVER_GPUS"), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuCtxGetCurrent(long long* context) { return *context = current + 1, 0; }
int cuDeviceTotalMem_v2(size_t* total, int) { return *total = setting("FAKE_DRIVER_TOTAL"), 0; }

int cuCtxGetDevice(int* device) {
  if (current < 0) return ++missing_contexts, 201;
  return *device = current, 0;
}

int cuDeviceGetName(char* name, int size, int) {
  return snprintf(name, size, "%s", getenv("FAKE_DRIVER_NAME")), 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const int capability = setting("FAKE_DRIVER_CAPABILITY");
  *value = attribute == 75 ? capability / 10 : capability % 10;
  return attribute == 75 || attribute == 76 ? 0 : 1;
}

int cuDevicePrimaryCtxRetain(long long* context, int device) {
  if (!gpu_setting("FAKE_DRIVER_FREE", device)) return 2;
  return *context = device + 1, ++retained, 0;
}

int cuDevicePrimaryCtxRelease_v2(int) { return --retained, 0; }
int cuCtxPushCurrent_v2(long long context) { return current = context - 1, 0; }
int cuCtxPopCurrent_v2(long long*) { return current = -1, 0; }

int cuMemGetInfo_v2(size_t* free, size_t* total) {
  if (current < 0) return 201;
  return *free = gpu_setting("FAKE_DRIVER_FREE", current), cuDeviceTotalMem_v2(total, current);
}

int cuGetErrorName(int status, const char** name) {
  *name = status == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : nullptr;
  return !*name;
}

// For the tests: primary contexts that are still retained.
int contexts() { return retained; }
// For the tests: calls of cuCtxGetDevice that failed for lack of a context.
int context_errors() { return missing_contexts; }
}
