// A mock GPU for one process. Its kernels do nothing. By default its memory is address space that nothing touches,
// and all that is read from it is zero. gpu.py gives the device as macros, and adds a stub for each function that is
// not here. driver.py is Python's side of the variables below.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h>

long mock_launches;     // of kernels and copies
int mock_has_memory;    // whether new allocations are real memory
int mock_moves_values;  // whether copies and memsets act on that memory
void (*mock_on_kernel)(void);
void (*mock_on_wait)(void *event);  // the host waits for an event, or with NULL for all work so far
void (*mock_on_record)(void *stream, void *event);
void (*mock_on_stream_wait)(void *stream, void *event);

int mock_launch_kernel(void) {
    if (mock_on_kernel) mock_on_kernel();
    return mock_launches++, 0;
}

// The device. Sizes that do not differ among GPUs, or that only tune kernels, are an H100's.
enum { THREADS = 1024, WARP = 32, REGISTERS = 65536, SMS = 132, STATIC_SHARED = 48 << 10, L2 = 50 << 20 };

int cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    *p = (struct cudaDeviceProp){
        .name = NAME,
        .major = MAJOR,
        .minor = MINOR,
        .totalGlobalMem = MEMORY,
        .sharedMemPerBlock = STATIC_SHARED,
        .sharedMemPerBlockOptin = SHARED,
        .sharedMemPerMultiprocessor = SHARED + 1024,
        .multiProcessorCount = SMS,
        .warpSize = WARP,
        .maxThreadsPerBlock = THREADS,
        .maxThreadsPerMultiProcessor = 2 * THREADS,
        .maxBlocksPerMultiProcessor = 32,
        .regsPerBlock = REGISTERS,
        .regsPerMultiprocessor = REGISTERS,
        .maxThreadsDim = {THREADS, THREADS, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .l2CacheSize = L2,
        .memoryBusWidth = 5120,
    };
    return 0;
}
#ifndef cudaGetDeviceProperties  // CUDA 12's name for it
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *p, int device) { return cudaGetDeviceProperties(p, device); }
#endif

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = MAJOR; break;
    case cudaDevAttrComputeCapabilityMinor: *value = MINOR; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = STATIC_SHARED; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = SHARED; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = SHARED + 1024; break;
    case cudaDevAttrMultiProcessorCount: *value = SMS; break;
    case cudaDevAttrWarpSize: *value = WARP; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = THREADS; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = 2 * THREADS; break;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: *value = REGISTERS; break;
    case cudaDevAttrMaxGridDimX: *value = 2147483647; break;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: *value = 65535; break;
    default: *value = 1;
    }
    return 0;
}
// The driver numbers these attributes as the runtime does.
int cuDeviceGetAttribute(int *value, int attribute, int device) { return cudaDeviceGetAttribute(value, attribute, 0); }

#define ANSWER(function, answer) \
    int function(int *value) { return *value = answer, 0; }
ANSWER(cudaGetDeviceCount, 1)
ANSWER(cudaGetDevice, 0)
ANSWER(cuDeviceGet, 0)
ANSWER(cuCtxGetDevice, 0)
ANSWER(cudaDriverGetVersion, CUDA_RELEASE)
ANSWER(cuDriverGetVersion, CUDA_RELEASE)
ANSWER(cudaRuntimeGetVersion, CUDA_RELEASE)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { return *flags = 0, *is_active = 1, 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
const char *cudaGetErrorString(int error) { return "an error of the mock driver"; }
const char *cudaGetErrorName(int error) { return "an error of the mock driver"; }

// Memory. It never runs out, so that a rehearsal can say how much a run would need.
int cudaMalloc(void **address, size_t size) {
    int access = mock_has_memory ? PROT_READ | PROT_WRITE : PROT_NONE;
    *address = mmap(NULL, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return cudaErrorMemoryAllocation;
    if (mock_has_memory) memset(*address, 0xFF, size);  // NaN in every float format, so that reading it shows
    return 0;
}
int cudaHostAlloc(void **address, size_t size, unsigned flags) { return *address = calloc(1, size), 0; }
int cudaMemGetInfo(size_t *available, size_t *total) { return *available = *total = MEMORY, 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *p, void *address) { return memset(p, 0, sizeof *p), 0; }
int cuPointerGetAttribute(void **on_device, int attribute, void *address) { return *on_device = address, 0; }

// Waits for the device.
int cudaEventSynchronize(void *event) {
    if (mock_on_wait) mock_on_wait(event);
    return 0;
}
int cudaDeviceSynchronize(void) { return cudaEventSynchronize(NULL); }
int cudaStreamSynchronize(void *stream) { return cudaEventSynchronize(NULL); }

// Waits of one stream for another.
int cudaEventRecord(void *event, void *stream) {
    if (mock_on_record) mock_on_record(stream, event);
    return 0;
}
int cudaEventRecordWithFlags(void *event, void *stream, unsigned flags) { return cudaEventRecord(event, stream); }
int cudaStreamWaitEvent(void *stream, void *event, unsigned flags) {
    if (mock_on_stream_wait) mock_on_stream_wait(stream, event);
    return 0;
}

// Copies.
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, void *stream) {
    if (mock_moves_values) memmove(to, from, size);
    else if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
    return mock_launches++, 0;
}
int cudaMemcpy(void *to, void *from, size_t size, int kind) {
    return cudaMemcpyAsync(to, from, size, kind, NULL), cudaDeviceSynchronize();
}
int cudaMemsetAsync(void *to, int byte, size_t size, void *stream) {
    if (mock_moves_values) memset(to, byte, size);
    return mock_launches++, 0;
}

// Streams, events, modules and the libraries' handles. Each is a number that no other has.
static long last_handle = 4096;
#define HANDLE(function) \
    int function(long *handle) { return *handle = __sync_add_and_fetch(&last_handle, 64), 0; }
HANDLE(cudaStreamCreateWithPriority)
HANDLE(cudaEventCreate)
HANDLE(cudaEventCreateWithFlags)
HANDLE(cuCtxGetCurrent)
HANDLE(cuModuleLoad)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleGetFunction)
HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
HANDLE(cublasLtMatmulDescCreate)
HANDLE(cublasLtMatrixLayoutCreate)
HANDLE(cublasLtMatmulPreferenceCreate)
HANDLE(cudnnCreate)

int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0, 0; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 1, 0; }

// Kernels.
void **__cudaRegisterFatBinary(void *binary) { return calloc(8, sizeof(void *)); }

int cudaFuncGetAttributes(struct cudaFuncAttributes *p, void *kernel) {
    *p = (struct cudaFuncAttributes){.maxThreadsPerBlock = THREADS, .numRegs = 32};
    // An L40S runs torch's code for 8.6, and CUB refuses a version that it was not built for.
    return p->ptxVersion = p->binaryVersion = 10 * MAJOR + (MINOR == 9 ? 6 : MINOR), 0;
}
int cuFuncGetAttribute(int *value, int attribute) {
    enum { MOST_THREADS = 0, REGISTERS_USED = 4 };
    return *value = attribute == MOST_THREADS ? THREADS : attribute == REGISTERS_USED ? 32 : 0, 0;
}

static int do_nothing(void) { return 0; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned release, long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: do_nothing;
    if (status) *status = 0;
    return 0;
}

// cuBLAS and cuDNN offer one algorithm for anything, which needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    return memset(results, 0, 96), *found = 1, 0;  // the size of a cublasLtMatmulHeuristicResult_t
}
int cudnnBackendCreateDescriptor(int kind, long *descriptor) { return cudnnCreate(descriptor); }
int cudnnBackendGetAttribute(void *descriptor, int name, int type, long wanted, long *found, void *values) {
    enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23 };  // of cudnnBackendAttributeType_t
    size_t size = type == INT64 ? 8 : type == INT32 ? 4 : 0;
    if (found) *found = size || type == DESCRIPTOR;
    if (wanted && values) memset(values, 0, size);
    return 0;
}
