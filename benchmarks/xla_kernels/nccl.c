// Stands in for NCCL's set-up and its symmetric windows, which XLA wants even when its own kernels
// do the work. All ranks are in one process, so a peer's window is only its address. No call that
// moves data is here, so a program that needs NCCL fails and is never mistimed.
#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { kCliques = 64, kWindows = 4096, kRanks = 16 };
typedef struct {
  unsigned char bytes[128];
} Id;
typedef struct {
  int ranks, rank, clique, windows;
} Comm;
typedef struct {
  char* _Atomic of[kRanks];
} Window;  // Ranks register theirs in one order.
static Window windows[kCliques][kWindows];
static _Atomic int cliques;

int ncclGetVersion(int* version) { return *version = 22907, 0; }
int ncclGetUniqueId(Id* id) { return memset(id, ++cliques, sizeof *id), cliques >= kCliques; }
int ncclCommInitRankConfig(Comm** comm, int ranks, Id id, int rank, void* config) {
  *comm = malloc(sizeof **comm);
  **comm = (Comm){ranks, rank, id.bytes[0], 0};
  return 0;
}
int ncclCommWindowRegister(Comm* comm, void* address, size_t size, Window** window, int flags) {
  if (comm->windows == kWindows) return 1;
  *window = &windows[comm->clique][comm->windows++];
  (*window)->of[comm->rank] = address;
  return 0;
}
int ncclGetPeerDevicePointer(Window* window, size_t offset, int peer, void** address) {
  while (!window->of[peer]) sched_yield();
  return *address = window->of[peer] + offset, 0;
}
int ncclGetLsaDevicePointer(Window* window, size_t offset, int peer, void** address) {
  return ncclGetPeerDevicePointer(window, offset, peer, address);
}
int ncclGetLsaMultimemDevicePointer(Window* window, size_t offset, void** address) {
  return *address = 0, 0;
}
int ncclMemAlloc(void** address, size_t size) {
  int (*allocate)(void**, size_t) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2");
  return allocate(address, size) != 0;
}
int ncclMemFree(void* address) { return 0; }
int ncclCommWindowDeregister(Comm* comm, Window* window) { return 0; }
int ncclCommQueryProperties(Comm* comm, void* properties) { return 0; }
int ncclCommGetAsyncError(Comm* comm, int* error) { return *error = 0; }
int ncclCommCount(Comm* comm, int* ranks) { return *ranks = comm->ranks, 0; }
int ncclCommUserRank(Comm* comm, int* rank) { return *rank = comm->rank, 0; }
int ncclCommFinalize(Comm* comm) { return 0; }
int ncclCommDestroy(Comm* comm) { return 0; }
int ncclCommAbort(Comm* comm) { return 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }
const char* ncclGetErrorString(int error) { return "NCCL cannot run on the split GPU"; }
const char* ncclGetLastError(Comm* comm) { return ""; }
