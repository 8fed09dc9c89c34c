// Stands in for NCCL's set-up, which XLA wants even when its own kernels do the work.
// No call that moves data is here, so a program that needs NCCL fails and is never mistimed.
#include <stdlib.h>
#include <string.h>

typedef struct {
  char bytes[128];
} Id;
typedef struct {
  int ranks, rank;
} Comm;

int ncclGetVersion(int* version) { return *version = 22809, 0; }
int ncclGetUniqueId(Id* id) { return memset(id, 1, sizeof *id), 0; }
int ncclCommInitRankConfig(Comm** comm, int ranks, Id id, int rank, void* config) {
  *comm = malloc(sizeof **comm);
  **comm = (Comm){ranks, rank};
  return 0;
}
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
