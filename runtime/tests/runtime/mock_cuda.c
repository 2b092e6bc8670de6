// A driver that runs nothing. Compiled against NVIDIA's header, it enforces what that documents
// and writes down each call. Card 0 is an H100, 1 the same with a driver that refuses PTX 8, and
// 2 is too old.
#include <cuda.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
#define IN_CONTEXT if (!depth) return CUDA_ERROR_INVALID_CONTEXT
// Such a call ends a capture, unless the thread has said that no graph depends on it.
#define OUTSIDE_CAPTURE IN_CONTEXT; if (capturing && mode != CU_STREAM_CAPTURE_MODE_RELAXED) return ruin()
// So does any use of the captured stream, or of the default one if the captured one blocks.
#define APART(stream) if (capturing && (stream == capturing || (!stream && blocks(capturing)))) return ruin()

// A program's text ends in a letter for each parameter: u32, 64 bits, f32 or tensor map.
struct CUmod_st { char text[64]; int shared, carveout; };

static __thread char calls[1 << 16], taken[1 << 16];
static __thread CUcontext stack[8];
static __thread int depth;
static __thread CUstream capturing, recorded;
static __thread CUstreamCaptureMode mode;
static __thread CUgraphNode last_node;
static __thread int version = 12040, oldest_card = 2;

static CUresult note(const char *format, ...) {
  size_t used = strlen(calls);
  va_list args;
  va_start(args, format);
  vsnprintf(calls + used, sizeof calls - used, format, args);
  va_end(args);
  return CUDA_SUCCESS;
}

const char *mock_take_calls(void) {
  strcpy(taken, calls);
  calls[0] = 0;
  return depth || mode ? "a context or a capture mode is still set" : taken;
}

static CUresult ruin(void) {
  note("capture ruined\n");
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

// A caller's stream is a small number, and blocks if that is odd. One made here holds its flags.
static int is_callers(CUstream stream) { return (uintptr_t)stream < 256; }
static int blocks(CUstream stream) { return is_callers(stream) ? (uintptr_t)stream % 2 : !*(unsigned *)stream; }

// Each of these holds for the calling thread. A capture stands for another thread's, in global mode.
void mock_set_version(intptr_t number) { version = number; }
void mock_set_oldest_card(intptr_t ordinal) { oldest_card = ordinal; }
void mock_capture(intptr_t stream) { capturing = (CUstream)stream; }
void mock_add_node(void) { last_node = (CUgraphNode)((uintptr_t)last_node + 1); }

CUresult cuInit(unsigned flags) { REQUIRE(flags == 0); return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *number) { *number = version; return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "refused"; return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char **text) {
  *text = "CUDA_ERROR_OUT_OF_MEMORY";
  return error == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuDeviceGetCount(int *count) { *count = 3; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  snprintf(name, length, "Mock %d", device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = device == oldest_card ? 7 : 9; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 227 << 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: *value = INT32_MAX; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (CUcontext)(intptr_t)(device + 1);
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return note("release context\n"); }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = stack[depth]; return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { stack[++depth] = context; return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT; *context = stack[depth--]; return CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other) {
  CUstreamCaptureMode old = mode;
  mode = *other;
  *other = old;
  return CUDA_SUCCESS;
}
CUresult cuMemGetInfo(size_t *free, size_t *total) { IN_CONTEXT; *free = *total = 1 << 20; return CUDA_SUCCESS; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  OUTSIDE_CAPTURE;
  REQUIRE(bytes > 0);
  if (bytes > 1 << 20) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = (CUdeviceptr)memset(aligned_alloc(256, (bytes + 255) & ~255), 0xff, bytes);
  return note("allocate\n");
}
CUresult cuMemFree(CUdeviceptr address) { OUTSIDE_CAPTURE; free((void *)address); return note("free\n"); }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  memset((void *)to, value, bytes);
  return note("fill\n");
}
static CUresult copy(void *to, const void *from, size_t bytes, CUstream stream) {
  OUTSIDE_CAPTURE;
  APART(stream);
  memcpy(to, from, bytes);
  return note("copy\n");
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  return copy((void *)to, from, bytes, stream);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(to, (void *)from, bytes, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy((void *)to, (void *)from, bytes, stream);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING || flags == CU_STREAM_DEFAULT);
  *stream = memcpy(malloc(sizeof flags), &flags, sizeof flags);
  return CUDA_SUCCESS;
}
CUresult cuStreamDestroy(CUstream stream) { free(stream); return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { OUTSIDE_CAPTURE; APART(stream); return note("wait for stream\n"); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  IN_CONTEXT;
  if (capturing && !stream && blocks(capturing)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  *status = stream && stream == capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                   const CUgraphNode **nodes, size_t *count) {
  REQUIRE(!graph);
  *id = (uintptr_t)stream, *nodes = &last_node, *count = last_node != NULL;
  return cuStreamIsCapturing(stream, status);
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  REQUIRE(*(unsigned *)event == CU_EVENT_DISABLE_TIMING && !flags && !blocks(stream));
  if (is_callers(recorded)) return note("after %lu\n", (uintptr_t)recorded);
  return blocks(recorded) ? note("after own\n") : CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *options, void **values,
                           unsigned count, CUlibraryOption *others, void **other_values, unsigned other_count) {
  OUTSIDE_CAPTURE;
  REQUIRE(!other_count && count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER);
  REQUIRE(options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
  if (strstr(image, "foreign cubin")) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  if (stack[depth] == (CUcontext)2 && strstr(image, ".version 8")) {
    snprintf(values[0], (size_t)values[1], "current version is '7.8'");
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  }
  CUmodule module = calloc(1, sizeof *module);
  strncpy(module->text, image, 63);
  *library = (CUlibrary)module;
  return CUDA_SUCCESS;
}
CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) {
  OUTSIDE_CAPTURE;
  *module = (CUmodule)library;
  return CUDA_SUCCESS;
}
CUresult cuLibraryUnload(CUlibrary library) { free(library); return note("unload\n"); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT;
  REQUIRE(!strcmp(name, "gemmc_main"));
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) ((CUmodule)function)->shared = value;
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) ((CUmodule)function)->carveout = value;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *extents, const cuuint64_t *strides, const cuuint32_t *tile,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  REQUIRE((uintptr_t)map % 64 == 0 && address && (uintptr_t)address % 16 == 0 && rank == 2);
  REQUIRE(type == CU_TENSOR_MAP_DATA_TYPE_UINT32 && swizzle == CU_TENSOR_MAP_SWIZZLE_128B);
  REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  REQUIRE(extents[0] && extents[1] && strides[0] % 16 == 0 && strides[0] >= 4 * extents[0]);
  REQUIRE(steps[0] == 1 && steps[1] == 1 && promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  // The runtime works these out from their sizes.
  REQUIRE(CU_TENSOR_MAP_DATA_TYPE_UINT8 == 0 && CU_TENSOR_MAP_DATA_TYPE_UINT16 == 1);
  REQUIRE(CU_TENSOR_MAP_SWIZZLE_NONE == 0 && CU_TENSOR_MAP_SWIZZLE_32B == 1 && CU_TENSOR_MAP_SWIZZLE_64B == 2);
  sprintf((char *)map, "map(%lux%lu,%lu,%ux%u)", extents[0], extents[1], strides[0], tile[0], tile[1]);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
  IN_CONTEXT;
  CUmodule module = (CUmodule)function;
  REQUIRE(!extra && config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1);
  REQUIRE((int)config->sharedMemBytes <= module->shared);
  int shares = config->sharedMemBytes >= 16 << 10 && config->sharedMemBytes <= (227 << 10) / 2;
  REQUIRE((module->carveout == CU_SHAREDMEM_CARVEOUT_MAX_SHARED) == shares);
  if (capturing) mock_add_node();
  const char *kinds = strrchr(module->text, ' ') + 1;
  note("launch %ux%u shared %u", config->gridDimX, config->blockDimX, config->sharedMemBytes);
  if (capturing) note(config->hStream == capturing ? " captured" : " escaped");
  else if ((uintptr_t)config->hStream < 256) note(" on %lu", (uintptr_t)config->hStream);
  for (CUlaunchAttribute *a = config->attrs; a < config->attrs + config->numAttrs; a++) {
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      note(" overlap %d", a->value.programmaticStreamSerializationAllowed);
    if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
      note(" cluster %ux%ux%u", a->value.clusterDim.x, a->value.clusterDim.y, a->value.clusterDim.z);
  }
  note(":");
  for (int i = 0; kinds[i]; i++) {
    if (kinds[i] == 'u') note(" %u", *(uint32_t *)params[i]);
    if (kinds[i] == 'w') note(" %lu", *(uint64_t *)params[i]);
    if (kinds[i] == 'f') note(" %g", *(float *)params[i]);
    if (kinds[i] == 't') note(" %s", (char *)params[i]);
  }
  return note("\n");
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode kind) {
  OUTSIDE_CAPTURE;
  REQUIRE(kind == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL && !blocks(stream));
  capturing = stream;
  return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  REQUIRE(stream == capturing);
  capturing = NULL;
  *graph = malloc(1);
  return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  *executable = malloc(1);
  return CUDA_SUCCESS;
}
CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) { return CUDA_SUCCESS; }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { IN_CONTEXT; return note("graph\n"); }
CUresult cuGraphDestroy(CUgraph graph) { free(graph); return CUDA_SUCCESS; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { free(executable); return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT;
  *event = memcpy(malloc(sizeof flags), &flags, sizeof flags);
  return CUDA_SUCCESS;
}
CUresult cuEventDestroy(CUevent event) { free(event); return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  APART(stream);
  recorded = stream;
  return *(unsigned *)event ? CUDA_SUCCESS : note("event\n");
}
CUresult cuEventSynchronize(CUevent event) { return note("wait for event\n"); }
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  *milliseconds = 1.5;
  return CUDA_SUCCESS;
}
