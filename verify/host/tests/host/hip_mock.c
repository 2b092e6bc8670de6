// A HIP runtime with two cards that runs nothing. It is compiled against AMD's header, so each
// signature and constant here is the real one. It aborts on misuse, and logs every call.
#include <assert.h>
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char kind; unsigned flags; } Object;

static char calls[1 << 16];
static _Thread_local int current;
static int live_objects;
static hipStream_t capturing, recorded;
static _Thread_local hipStreamCaptureMode thread_mode = hipStreamCaptureModeGlobal;
int mock_version = 60241134;

#define LOG(format, ...) \
    snprintf(calls + strlen(calls), sizeof calls - strlen(calls), "%s" format "\n", __func__, ##__VA_ARGS__)
// Such a call would end a capture.
#define UNSAFE_IN_CAPTURE assert(!capturing || thread_mode == hipStreamCaptureModeRelaxed)
#define IS(handle, letter) assert(((Object*)(handle))->kind == (letter))

// Gives the calls since the last time, and the number of handles not yet destroyed.
int mock_take_log(char* out) {
    strcpy(out, calls);
    calls[0] = 0;
    return live_objects;
}

static void* create(char kind) {
    assert(current == 1);
    Object* object = malloc(sizeof(Object));
    object->kind = kind;
    live_objects++;
    return object;
}

static hipError_t destroy(void* object, char kind) {
    IS(object, kind);
    ((Object*)object)->kind = 0;
    live_objects--;
    return hipSuccess;
}

const char* hipGetErrorString(hipError_t error) {
    return error == hipErrorOutOfMemory ? "out of memory" : "no kernel image for the device";
}

// The second card, and its `EF_AMDGPU_MACH`.
const char* mock_chip = "gfx942:sramecc+:xnack-";
unsigned mock_flags = 0x4c;

hipError_t hipRuntimeGetVersion(int* version) { *version = mock_version; return hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { *count = 2; return hipSuccess; }
hipError_t hipGetDevice(int* ordinal) { *ordinal = current; return hipSuccess; }
hipError_t hipSetDevice(int ordinal) { current = ordinal; return hipSuccess; }

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
    hipStreamCaptureMode old = thread_mode;
    thread_mode = *mode;
    *mode = old;
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
    memset(properties, 0x55, sizeof *properties);
    strcpy(properties->name, ordinal ? "Mock Instinct" : "Mock Radeon");
    strcpy(properties->gcnArchName, ordinal ? mock_chip : "gfx906");
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int ordinal) {
    assert(ordinal == 1);
    switch (attribute) {
    case hipDeviceAttributeMaxThreadsPerBlock: *value = 512; return hipSuccess;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: *value = 65536; return hipSuccess;
    case hipDeviceAttributeMultiprocessorCount: *value = 304; return hipSuccess;
    default: abort();
    }
}

hipError_t hipMalloc(void** address, size_t bytes) {
    LOG("");
    UNSAFE_IN_CAPTURE;
    assert(current == 1);
    if (bytes > 1 << 20) return hipErrorOutOfMemory;
    *address = memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes);
    live_objects++;
    return hipSuccess;
}

hipError_t hipFree(void* address) { UNSAFE_IN_CAPTURE; free(address); live_objects--; return hipSuccess; }

hipError_t hipMemsetAsync(void* address, int value, size_t bytes, hipStream_t stream) {
    IS(stream, 's');
    memset(address, value, bytes);
    return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    assert(stream != capturing && ((Object*)stream)->flags == hipStreamNonBlocking);
    LOG(" %s", kind == hipMemcpyHostToDevice ? "up" : kind == hipMemcpyDeviceToHost ? "down"
               : kind == hipMemcpyDeviceToDevice ? "across" : "?");
    memcpy(to, from, bytes);
    return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    LOG("");
    // Like HIP before 6.4, it takes only version 5, whose ABI is 3, for the very chip.
    const Elf64_Ehdr* header = image;
    if (header->e_ident[EI_ABIVERSION] != 3 || (header->e_flags & 0xff0000ff) != mock_flags) return hipErrorNoBinaryForGpu;
    *module = create('m');
    return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
    assert(strcmp(name, "gemmc_main") == 0);
    *function = (hipFunction_t)module;
    return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t module) { return destroy(module, 'm'); }

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                                 hipStream_t stream, void** params, void** extra) {
    IS(function, 'm');
    assert(current == 1 && !params && (unsigned long)x * block_x < 1ul << 32 && y < 65536);
    assert(extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE);
    assert(extra[4] == HIP_LAUNCH_PARAM_END);
    char hex[1024] = "";
    for (size_t i = 0; i < *(size_t*)extra[3]; i++) sprintf(hex + 2 * i, "%02x", ((unsigned char*)extra[1])[i]);
    LOG(" %ux%ux%u %ux%ux%u +%u on %#lx %s", x, y, z, block_x, block_y, block_z, shared, (unsigned long)stream, hex);
    return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
    *stream = create('s');
    ((Object*)*stream)->flags = flags;
    return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) { assert(stream != capturing); return destroy(stream, 's'); }
hipError_t hipStreamSynchronize(hipStream_t stream) { LOG(""); UNSAFE_IN_CAPTURE; IS(stream, 's'); return hipSuccess; }

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
    *status = stream && stream == capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    return hipSuccess;
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    LOG(" of %#lx", (unsigned long)recorded);
    IS(stream, 's'); IS(event, 'e');
    assert(((Object*)event)->flags == hipEventDisableTiming && !flags);
    return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    LOG("");
    assert(mode == hipStreamCaptureModeThreadLocal && !capturing);
    capturing = stream;
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
    LOG("");
    assert(stream == capturing);
    capturing = NULL;
    *graph = create('g');
    return hipSuccess;
}

hipError_t hipGraphInstantiate(hipGraphExec_t* executable, hipGraph_t graph, hipGraphNode_t* failed,
                               char* log, size_t bytes) {
    IS(graph, 'g');
    assert(!failed && !log && !bytes);
    *executable = create('x');
    return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
    LOG("");
    IS(executable, 'x'); IS(stream, 's');
    return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return destroy(executable, 'x'); }
hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph, 'g'); }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
    *event = create('e');
    ((Object*)*event)->flags = flags;
    return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event, 'e'); }
hipError_t hipEventSynchronize(hipEvent_t event) { LOG(""); IS(event, 'e'); return hipSuccess; }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    if (!((Object*)event)->flags) LOG("");
    IS(event, 'e');
    assert(!stream || stream != capturing);
    recorded = stream;
    return hipSuccess;
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
    IS(start, 'e'); IS(end, 'e');
    assert(start != end);
    *milliseconds = 250;
    return hipSuccess;
}
