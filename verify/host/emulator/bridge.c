// A HIP library that hands each launch to `run.py`. Device memory is a file that both processes
// map at one address, and is never reused.
#include <hip/hip_runtime_api.h>
#include <elf.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <threads.h>
#include <unistd.h>

static _Atomic uint64_t next_address = MEMORY_ADDRESS;
static mtx_t launching;

__attribute__((constructor)) static void start(void) {
    void* wanted = (void*)MEMORY_ADDRESS;
    if (mmap(wanted, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, MEMORY_FILE, 0) != wanted) abort();
    mtx_init(&launching, mtx_plain);
}

hipError_t hipMalloc(void** address, size_t bytes) {
    uint64_t start = atomic_fetch_add(&next_address, (bytes + 4096) / 4096 * 4096);
    *address = (void*)start;
    return start + bytes < MEMORY_ADDRESS + MEMORY_BYTES ? hipSuccess : hipErrorOutOfMemory;
}

// A module, and its one function, is the address of the loaded kernel descriptor.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
    const Elf64_Ehdr* header = image;
    const Elf64_Phdr* segments = image + header->e_phoff;
    uint64_t end = 0;
    for (int i = 0; i < header->e_phnum; i++)
        if (segments[i].p_vaddr + segments[i].p_memsz > end) end = segments[i].p_vaddr + segments[i].p_memsz;
    void* base;
    if (hipMalloc(&base, end) != hipSuccess) return hipErrorOutOfMemory;
    for (int i = 0; i < header->e_phnum; i++)
        if (segments[i].p_type == PT_LOAD)
            memcpy(base + segments[i].p_vaddr, image + segments[i].p_offset, segments[i].p_filesz);
    const Elf64_Shdr* sections = image + header->e_shoff;
    for (const Elf64_Shdr* table = sections; table < sections + header->e_shnum; table++) {
        if (table->sh_type != SHT_DYNSYM) continue;
        const Elf64_Sym* symbols = image + table->sh_offset;
        for (size_t i = 0; i < table->sh_size / sizeof *symbols; i++)
            if (!strcmp(image + sections[table->sh_link].sh_offset + symbols[i].st_name, "gemmc_main.kd")) {
                *module = base + symbols[i].st_value;
                return hipSuccess;
            }
    }
    return hipErrorInvalidImage;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
    *function = (hipFunction_t)module;
    return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                                 hipStream_t stream, void** params, void** extra) {
    void* arguments;
    if (hipMalloc(&arguments, *(size_t*)extra[3]) != hipSuccess) return hipErrorOutOfMemory;
    memcpy(arguments, extra[1], *(size_t*)extra[3]);
    uint64_t request[] = {(uint64_t)function, (uint64_t)arguments, x, y, threads};
    char has_run = 0;
    mtx_lock(&launching);
    if (write(SOCKET, request, sizeof request) < 0 || read(SOCKET, &has_run, 1) < 0) abort();
    mtx_unlock(&launching);
    return has_run ? hipSuccess : hipErrorLaunchFailure;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
    strcpy(properties->name, "ISA emulator");
    strcpy(properties->gcnArchName, ARCH);
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int ordinal) {
    *value = attribute == hipDeviceAttributeMaxThreadsPerBlock ? 1024
           : attribute == hipDeviceAttributeMultiprocessorCount ? 8 : 65536;
    return hipSuccess;
}

const char* hipGetErrorString(hipError_t error) { return "the emulator cannot do that"; }
hipError_t hipRuntimeGetVersion(int* version) { *version = 60300000; return hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { *count = 1; return hipSuccess; }
hipError_t hipGetDevice(int* ordinal) { *ordinal = 0; return hipSuccess; }

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
    memset(to, value, bytes);
    return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
    memmove(to, from, bytes);
    return hipSuccess;
}

// A launch has ended when it returns, so streams need nothing; and nothing is timed.
#define RETURNS(status, name) int stub_##name(void) __asm__(#name); int stub_##name(void) { return status; }
RETURNS(hipSuccess, hipSetDevice)
RETURNS(hipSuccess, hipThreadExchangeStreamCaptureMode)
RETURNS(hipSuccess, hipFree)
RETURNS(hipSuccess, hipModuleUnload)
RETURNS(hipSuccess, hipStreamCreateWithFlags)
RETURNS(hipSuccess, hipStreamDestroy)
RETURNS(hipSuccess, hipStreamSynchronize)
RETURNS(hipSuccess, hipStreamIsCapturing)
RETURNS(hipSuccess, hipStreamWaitEvent)
RETURNS(hipSuccess, hipEventCreateWithFlags)
RETURNS(hipSuccess, hipEventRecord)
RETURNS(hipSuccess, hipEventDestroy)
RETURNS(hipErrorNotSupported, hipStreamBeginCapture)
RETURNS(hipErrorNotSupported, hipStreamEndCapture)
RETURNS(hipErrorNotSupported, hipGraphInstantiate)
RETURNS(hipErrorNotSupported, hipGraphLaunch)
RETURNS(hipErrorNotSupported, hipGraphExecDestroy)
RETURNS(hipErrorNotSupported, hipGraphDestroy)
RETURNS(hipErrorNotSupported, hipEventSynchronize)
RETURNS(hipErrorNotSupported, hipEventElapsedTime)
