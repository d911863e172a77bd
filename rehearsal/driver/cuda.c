// A CUDA runtime, driver, cuBLAS and NCCL that compute nothing and count everything. See docs/contributing/gpu.md.
// Every value that is read from the device is zero.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <stdint.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
int null_trace;
static long own_counts[8], *null_counts = own_counts;
enum { ATEN, TRITON, GEMM, SYNC, COPY, NCCL, MALLOC };
// The counts go to the file NULL_COUNTS, as eight 64-bit integers in that order. All processes add to the same ones.
__attribute__((constructor)) static void share_counts(void) {
  char *path = getenv("NULL_COUNTS");
  int file = path ? open(path, O_RDWR | O_CREAT, 0644) : -1;
  if (file >= 0 && !ftruncate(file, sizeof own_counts))
    null_counts = mmap(0, sizeof own_counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  null_trace = getenv("NULL_TRACE") != 0;
}

// The card: NULL_CC is its compute capability, NULL_GB its memory and NULL_GPUS how many there are.
static int env(const char *n, int d) {
  char *v = getenv(n);
  return v ? atoi(v) : d;
}
static int capability(void) {
  static int c;
  return c ? c : (c = env("NULL_CC", 86));
}
static size_t total(void) { return (size_t)env("NULL_GB", 24) << 30; }
static const char *card_name(void) {
  return capability() == 90   ? "NVIDIA H100 80GB HBM3"
         : capability() == 86 ? "NVIDIA GeForce RTX 3090"
         : capability() == 75 ? "Tesla T4"
                      : "Tesla V100-SXM2-16GB";
}
static int multiprocessors(void) { return capability() == 90 ? 132 : capability() == 86 ? 82 : 40; }
static int opt_in_shared_memory(void) { return capability() == 90 ? 232448 : capability() == 86 ? 101376 : 65536; }
static __thread int current_device;
static __thread cudaError_t last_error;
static uintptr_t handles = 0x1000;
#define NEW_HANDLE ((void *)__sync_add_and_fetch(&handles, 0x100))
static struct {
  char *p;
  size_t n;
  int d;
} device_blocks[65536], pinned_blocks[65536];
static int device_block_count, pinned_block_count;
static size_t used;
cudaError_t cudaGetDeviceCount(int *n) {
  // NULL_OLD_DRIVER=1 plays a driver that is too old for torch's build.
  if (env("NULL_OLD_DRIVER", 0))
    return last_error = cudaErrorInsufficientDriver;
  *n = env("NULL_GPUS", 1);
  return 0;
}
cudaError_t cudaGetDevice(int *d) {
  *d = current_device;
  return 0;
}
cudaError_t cudaSetDevice(int d) {
  current_device = d;
  return 0;
}
cudaError_t cudaDriverGetVersion(int *v) {
  *v = env("NULL_OLD_DRIVER", 0) ? 12040 : 13000;
  return 0;
}
cudaError_t cudaRuntimeGetVersion(int *v) {
  *v = 13000;
  return 0;
}
cudaError_t cudaGetLastError(void) {
  cudaError_t e = last_error;
  last_error = 0;
  return e;
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int d) {
  memset(p, 0, sizeof *p);
  strcpy(p->name, card_name());
  p->major = capability() / 10;
  p->minor = capability() % 10;
  p->totalGlobalMem = total();
  p->multiProcessorCount = multiprocessors();
  p->warpSize = 32;
  p->maxThreadsPerBlock = 1024;
  p->maxThreadsPerMultiProcessor = capability() == 90 ? 2048 : 1536;
  p->maxBlocksPerMultiProcessor = 16;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = opt_in_shared_memory();
  p->sharedMemPerMultiprocessor = opt_in_shared_memory() + 1024;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->l2CacheSize = 6 << 20;
  p->memoryBusWidth = 384;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 2147483647;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->unifiedAddressing = 1;
  p->pciBusID = d + 1;
  return 0;
}
// The numbers are those of cudaDeviceAttr.
static int attr(int a) {
  switch (a) {
  case 1: return 1024;
  case 5: return 2147483647;
  case 6:
  case 7: return 65535;
  case 8: return 49152;
  case 10: return 32;
  case 12:
  case 82: return 65536;
  case 13: return 1695000;
  case 16: return multiprocessors();
  case 36: return 9751000;
  case 37: return 384;
  case 39: return 1536;
  case 75: return capability() / 10;
  case 76: return capability() % 10;
  case 81: return opt_in_shared_memory() + 1024;
  case 97: return opt_in_shared_memory();
  default: return 0;
  }
}
cudaError_t cudaDeviceGetAttribute(int *v, enum cudaDeviceAttr a, int d) {
  *v = attr(a);
  return 0;
}
cudaError_t cudaMemGetInfo(size_t *f, size_t *t) {
  *t = total();
  *f = total() - used;
  return 0;
}

// Memory. Device memory is unreadable, so host code that touches it crashes.
cudaError_t cudaMalloc(void **p, size_t n) {
  if (used + n > total())
    return last_error = cudaErrorMemoryAllocation;
  null_counts[MALLOC]++;
  *p = mmap(0, n + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  used += n;
  int i = __sync_fetch_and_add(&device_block_count, 1);
  device_blocks[i].p = *p;
  device_blocks[i].n = n;
  device_blocks[i].d = current_device;
  return 0;
}
cudaError_t cudaFree(void *p) {
  for (int i = device_block_count - 1; i >= 0 && p; i--)
    if (device_blocks[i].p == p) {
      used -= device_blocks[i].n;
      munmap(p, device_blocks[i].n + 1);
      device_blocks[i].p = 0;
      device_blocks[i].n = 0;
      break;
    }
  return 0;
}
// The device that holds p, from 1; 0 for the host.
static int device_of(const void *p) {
  for (int i = 0; i < device_block_count; i++)
    if ((char *)p >= device_blocks[i].p && (char *)p < device_blocks[i].p + device_blocks[i].n)
      return device_blocks[i].d + 1;
  return 0;
}
cudaError_t cudaHostRegister(void *p, size_t n, unsigned f) {
  int i = __sync_fetch_and_add(&pinned_block_count, 1);
  pinned_blocks[i].p = p;
  pinned_blocks[i].n = n;
  return 0;
}
cudaError_t cudaHostAlloc(void **p, size_t n, unsigned f) {
  *p = aligned_alloc(4096, (n + 4095) & ~4095);
  return cudaHostRegister(*p, n, 0);
}
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *a, const void *p) {
  memset(a, 0, sizeof *a);
  int d = device_of(p);
  if (d) {
    a->type = cudaMemoryTypeDevice;
    a->device = d - 1;
    a->devicePointer = (void *)p;
    return 0;
  }
  for (int i = 0; i < pinned_block_count; i++)
    if ((char *)p >= pinned_blocks[i].p && (char *)p < pinned_blocks[i].p + pinned_blocks[i].n)
      a->type = cudaMemoryTypeHost;
  return 0;
}
cudaError_t cudaMemcpyAsync(void *d, const void *s, size_t n, enum cudaMemcpyKind k, cudaStream_t t) {
  null_counts[COPY]++;
  if (k == cudaMemcpyDeviceToHost)
    memset(d, 0, n);
  return 0;
}
cudaError_t cudaMemsetAsync(void *d, int v, size_t n, cudaStream_t t) {
  null_counts[COPY]++;
  return 0;
}

// Waits, events and streams.
static __thread cudaStream_t captured; // the stream that a CUDA graph is being made of, if any
static unsigned long long captures;
cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  null_counts[SYNC]++;
  // As on a card, a graph cannot hold a wait.
  return captured && s == captured ? (last_error = cudaErrorStreamCaptureUnsupported) : 0;
}
cudaError_t cudaDeviceSynchronize(void) {
  null_counts[SYNC]++;
  return 0;
}
cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  null_counts[SYNC]++;
  return 0;
}
cudaError_t cudaEventElapsedTime(float *m, cudaEvent_t a, cudaEvent_t b) {
  *m = 5;
  return 0;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned f) {
  *e = NEW_HANDLE;
  return 0;
}
cudaError_t cudaEventCreate(cudaEvent_t *e) {
  *e = NEW_HANDLE;
  return 0;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *s, unsigned f, int p) {
  *s = NEW_HANDLE;
  return 0;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *s, unsigned f) {
  *s = NEW_HANDLE;
  return 0;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *l, int *g) {
  *l = 0;
  *g = -5;
  return 0;
}

// CUDA graphs. Replaying one counts as a single launch.
cudaError_t cudaStreamBeginCapture(cudaStream_t s, enum cudaStreamCaptureMode m) {
  captured = s;
  captures++;
  return 0;
}
cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t *g) {
  captured = 0;
  *g = NEW_HANDLE;
  return 0;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *c) {
  *c = captured && s == captured;
  return 0;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *c, unsigned long long *i,
                                     cudaGraph_t *g, const cudaGraphNode_t **d, const cudaGraphEdgeData **e,
                                     size_t *n) {
  if (i)
    *i = captures;
  if (g)
    *g = (cudaGraph_t)0x100;
  return cudaStreamIsCapturing(s, c);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t g, cudaGraphNode_t *nodes, size_t *n) {
  *n = 1;
  return 0;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *e, cudaGraph_t g, unsigned long long f) {
  // NULL_NO_GRAPHS=1 plays a driver on which they fail.
  *e = NEW_HANDLE;
  return env("NULL_NO_GRAPHS", 0) ? (last_error = cudaErrorNotSupported) : 0;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t e, cudaStream_t s) {
  null_counts[ATEN]++;
  return 0;
}

// ATen's kernels.
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *a, const void *f) {
  memset(a, 0, sizeof *a);
  a->maxThreadsPerBlock = 1024;
  a->ptxVersion = a->binaryVersion = capability();
  a->numRegs = 32;
  a->maxDynamicSharedSizeBytes = 49152;
  return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *f, int b, size_t s, unsigned g) {
  *n = 2;
  return 0;
}
static cudaError_t launch(dim3 g) {
  null_counts[ATEN]++;
  return (!g.x || !g.y || !g.z || g.y > 65535 || g.z > 65535) ? (last_error = cudaErrorInvalidConfiguration) : 0;
}
cudaError_t cudaLaunchKernel(const void *f, dim3 g, dim3 b, void **a, size_t s, cudaStream_t t) { return launch(g); }
cudaError_t __cudaLaunchKernel(void *f, dim3 g, dim3 b, void **a, size_t s, cudaStream_t t) { return launch(g); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **a) { return launch(c->gridDim); }
cudaError_t __cudaGetKernel(void **k, const void *f) {
  *k = (void *)f;
  return 0;
}
static __thread dim3 G, B;
unsigned __cudaPushCallConfiguration(dim3 g, dim3 b, size_t s, void *t) {
  G = g;
  B = b;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3 *g, dim3 *b, size_t *s, void *t) {
  *g = G;
  *b = B;
  *s = 0;
  *(void **)t = 0;
  return 0;
}

// The driver's API, which Triton's kernels go through.
static int nothing(void) { return 0; }
static void *own(const char *n) {
  Dl_info i;
  dladdr(nothing, &i);
  void *f = dlsym(dlopen(i.dli_fname, RTLD_LAZY), n);
  return f ? f : (void *)nothing;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char *n, void **f, unsigned v, unsigned long long g,
                                             enum cudaDriverEntryPointQueryResult *r) {
  *f = own(n);
  if (r)
    *r = 0;
  return 0;
}
cudaError_t cudaGetDriverEntryPoint(const char *n, void **f, unsigned long long g,
                                    enum cudaDriverEntryPointQueryResult *r) {
  *f = own(n);
  if (r)
    *r = 0;
  return 0;
}
CUresult cuDeviceGet(CUdevice *d, int i) {
  *d = i;
  return 0;
}
CUresult cuCtxGetDevice(CUdevice *d) {
  *d = current_device;
  return 0;
}
CUresult cuDriverGetVersion(int *v) {
  *v = 13000;
  return 0;
}
CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice d) {
  *v = attr(a);
  return 0;
}
CUresult cuCtxGetCurrent(CUcontext *c) {
  *c = (void *)0x10;
  return 0;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d) {
  *c = (void *)0x10;
  return 0;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned *f, int *a) {
  *f = 0;
  *a = 1;
  return 0;
}
CUresult cuModuleLoad(CUmodule *m, const char *f) {
  *m = NEW_HANDLE;
  return 0;
}
CUresult cuModuleLoadData(CUmodule *m, const void *f) {
  *m = NEW_HANDLE;
  return 0;
}
CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *n) {
  *f = (CUfunction)strdup(n);
  return 0;
}
CUresult cuFuncGetAttribute(int *v, CUfunction_attribute a, CUfunction f) {
  *v = a == 0 ? 1024 : a == 4 ? 32 : 0;
  return 0;
}
CUresult cuGetErrorString(CUresult e, const char **s) {
  *s = "null driver";
  return 0;
}
CUresult cuPointerGetAttribute(void *o, CUpointer_attribute a, CUdeviceptr p) {
  if (!device_of((void *)p))
    return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr *)o = p;
  return 0;
}
CUresult cuLaunchKernel(CUfunction f, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,
                        unsigned s, CUstream t, void **p, void **e) {
  null_counts[TRITON]++;
  if (null_trace)
    fprintf(stderr, "TRACE T %s\n", (char *)f);
  return y > 65535 || z > 65535;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **p, void **e) {
  null_counts[TRITON]++;
  if (null_trace)
    fprintf(stderr, "TRACE T %s\n", (char *)f);
  return 0;
}

// cuBLAS.
static int gemm(int fp32, double m, double n, double k, double b) {
  if (null_trace)
    fprintf(stderr, "TRACE G %d %.0f %.0f %.0f %.0f\n", fp32, m, n, k, b);
  null_counts[GEMM]++;
  return 0;
}
typedef void *P;
typedef long long L;
int cublasCreate_v2(P *x) {
  *x = NEW_HANDLE;
  return 0;
}
int cublasLtCreate(P *x) {
  *x = NEW_HANDLE;
  return 0;
}
int cublasSgemm_v2(P h, int a, int b, int m, int n, int k) { return gemm(1, m, n, k, 1); }
int cublasGemmEx(P h, int a, int b, int m, int n, int k) { return gemm(0, m, n, k, 1); }
int cublasSgemmEx(P h, int a, int b, int m, int n, int k) { return gemm(0, m, n, k, 1); }
int cublasSgemmStridedBatched(P h, int a, int b, int m, int n, int k, P al, P A, int la, L sa, P B, int lb, L sb, P be,
                              P C, int lc, L sc, int c) {
  return gemm(1, m, n, k, c);
}
int cublasGemmStridedBatchedEx(P h, int a, int b, int m, int n, int k, P al, P A, int ta, int la, L sa, P B, int tb,
                               int lb, L sb, P be, P C, int tc, int lc, L sc, int c) {
  return gemm(0, m, n, k, c);
}
int cublasLtMatmul(void) {
  null_counts[GEMM]++;
  return 0;
}
int cublasLtMatmulAlgoGetHeuristic(P a, P b, P c, P d, P e, P f, P g, int n, P r, int *found) {
  *found = 1;
  return 0;
}

// NCCL. Ranks do not talk to each other through it.
int ncclGetUniqueId(char *i) {
  memset(i, 1, 128);
  return 0;
}
int ncclCommInitRankConfig(P *c) {
  *c = NEW_HANDLE;
  return 0;
}
int ncclCommInitRank(P *c) {
  *c = NEW_HANDLE;
  return 0;
}
int ncclCommSplit(P c, int a, int b, P *n) {
  *n = NEW_HANDLE;
  return 0;
}
int ncclCommGetAsyncError(P c, int *e) {
  *e = 0;
  return 0;
}
static int collective(P p) {
  null_counts[NCCL]++;
  if (p && device_of(p) != current_device + 1) {
    fprintf(stderr, "null driver: NCCL got a pointer that is not on device %d\n", current_device);
    abort();
  }
  return 0;
}
int ncclAllReduce(P p) { return collective(p); }
int ncclBcast(P p) { return collective(p); }
int ncclBroadcast(P p) { return collective(p); }
int ncclAllGather(P p) { return collective(p); }
int ncclReduceScatter(P p) { return collective(p); }
int ncclReduce(P p) { return collective(p); }
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *n, const void *f, int b, size_t s) {
  *n = 2;
  return 0;
}
