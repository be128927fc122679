// As much of libcuda.so.1 as Triton's launcher calls. It checks each launch against an H100's limits, and runs none.
#include <string.h>

#include "cuda.h"

enum { kSharedBytes = 232448, kThreads = 1024, kGridSide = 65535 };

static char handle;
long launches;

#define IGNORED(name, ...) \
  CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }
#define GIVING(value, name, ...) \
  CUresult name(__VA_ARGS__) { return *out = (value), CUDA_SUCCESS; }

IGNORED(cuCtxSetCurrent, CUcontext context)
IGNORED(cuCtxSetLimit, CUlimit limit, size_t value)
IGNORED(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value)
IGNORED(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config)
IGNORED(cuModuleUnload, CUmodule module)
GIVING(CU_STREAM_CAPTURE_STATUS_NONE, cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus* out)
GIVING(0, cuCtxGetDevice, CUdevice* out)
GIVING((CUcontext)&handle, cuCtxGetCurrent, CUcontext* out)
GIVING(0, cuCtxGetLimit, size_t* out, CUlimit limit)
GIVING(ordinal, cuDeviceGet, CUdevice* out, int ordinal)
GIVING((CUcontext)&handle, cuDevicePrimaryCtxRetain, CUcontext* out, CUdevice device)
GIVING(13000, cuDriverGetVersion, int* out)
GIVING("the stub driver refuses this", cuGetErrorString, CUresult error, const char** out)
GIVING((CUfunction)&handle, cuModuleGetFunction, CUfunction* out, CUmodule module, const char* name)
GIVING(attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 132 : kSharedBytes, cuDeviceGetAttribute, int* out,
       CUdevice_attribute attribute, CUdevice device)
GIVING(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? kThreads : 0, cuFuncGetAttribute, int* out,
       CUfunction_attribute attribute, CUfunction function)

CUresult cuModuleLoadData(CUmodule* out, const void* image) {
  *out = (CUmodule)&handle;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return *(CUdeviceptr*)out = pointer, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** parameters, void** extra) {
  ++launches;
  const int fits = launch->gridDimY <= kGridSide && launch->gridDimZ <= kGridSide && launch->blockDimX <= kThreads &&
                   launch->sharedMemBytes <= kSharedBytes;
  return fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
