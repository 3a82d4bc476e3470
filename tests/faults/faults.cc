// The faults of `moiety_faulty`: the engine, linked so that some of its calls, mostly into MPI and NCCL, come here
// first. $MOIETY_FAULT names the one to plant. Without it, every call goes through unchanged.
#include <mpi.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>

#include "runtime/balance/commands.h"
#include "runtime/engine/command_table.h"

#ifdef MOIETY_HAS_CUDA
#include <nccl.h>

#include "kernels/cuda/virtual_memory.h"
#endif

namespace {

bool Planted(std::string_view fault) {
  const char* named = std::getenv("MOIETY_FAULT");
  return named != nullptr && fault == named;
}

int WorldRank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's --wrap fixes these names.
extern "C" {

decltype(MPI_Isend) __real_MPI_Isend;
int __wrap_MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
                     MPI_Request* request) {
  if (comm != MPI_COMM_WORLD && count >= 1024 && WorldRank() == 1 && to == 2) {
    if (Planted("link-corrupts")) static_cast<char*>(const_cast<void*>(data))[1001] = 77;
    if (Planted("link-loses-data")) std::memset(const_cast<void*>(data), 0, 1024);
    if (Planted("link-is-slow")) std::this_thread::sleep_for(std::chrono::milliseconds(400));
  }
  return __real_MPI_Isend(data, count, type, to, tag, comm, request);
}

decltype(MPI_Iallreduce) __real_MPI_Iallreduce;
int __wrap_MPI_Iallreduce(const void* from, void* values, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm,
                          MPI_Request* request) {
  if (Planted("sum-is-wrong") && WorldRank() == 1) static_cast<float*>(values)[count - 1] += 1;
  return __real_MPI_Iallreduce(from, values, count, type, op, comm, request);
}

#ifdef __clang__
#pragma clang diagnostic ignored "-Wreturn-type-c-linkage"
#endif

// CommandTable::Run. The C++ ABI passes `this` as a first argument. Rank 1 lacks room for the second layer that moves.
moiety::EncodedReply __real__ZNK6moiety12CommandTable3RunERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_(
    const moiety::CommandTable*, const std::string&, const std::string&);
moiety::EncodedReply __wrap__ZNK6moiety12CommandTable3RunERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_(
    const moiety::CommandTable* table, const std::string& name, const std::string& request) {
  static std::atomic<int> layers = 0;
  if (Planted("no-room-for-experts") && name == moiety::kMakeRoomForExperts.name && WorldRank() == 1 && ++layers == 2)
    return {absl::StatusCode::kResourceExhausted, "the GPU is full"};
  return __real__ZNK6moiety12CommandTable3RunERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES8_(table, name,
                                                                                                        request);
}

#ifdef MOIETY_HAS_CUDA

decltype(ncclAllReduce) __real_ncclAllReduce;
ncclResult_t __wrap_ncclAllReduce(const void* from, void* values, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                  ncclComm_t comm, cudaStream_t stream) {
  // Only a step whose rows are a multiple of 37 gets stuck, so the engine starts.
  if (Planted("sum-is-stuck") && count % 37 == 0) {
    cudaLaunchHostFunc(
        stream, [](void* /*unused*/) { std::this_thread::sleep_for(std::chrono::hours(1)); }, nullptr);
  }
  if (Planted("sum-is-wrong") && WorldRank() == 1) cudaMemsetAsync(values, 0x42, 2, stream);
  return __real_ncclAllReduce(from, values, count, type, op, comm, stream);
}

decltype(ncclCommInitRank) __real_ncclCommInitRank;
ncclResult_t __wrap_ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  if (Planted("connect-is-stuck") && rank == 1) std::this_thread::sleep_for(std::chrono::hours(1));
  return __real_ncclCommInitRank(comm, ranks, id, rank);
}

// The network fails once the file $MOIETY_FAULT_TRIGGER exists.
decltype(ncclCommGetAsyncError) __real_ncclCommGetAsyncError;
ncclResult_t __wrap_ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  const ncclResult_t result = __real_ncclCommGetAsyncError(comm, error);
  const char* trigger = std::getenv("MOIETY_FAULT_TRIGGER");
  if (Planted("network-fails") && WorldRank() == 1 && trigger != nullptr && access(trigger, F_OK) == 0)
    *error = ncclRemoteError;
  return result;
}

// Makes VirtualMemory::MapShared(Range, int) give private memory, which is how a link that loses every write looks.
moiety::Status __real__ZN6moiety4cuda13VirtualMemory9MapSharedENS_5RangeEi(moiety::cuda::VirtualMemory*, moiety::Range,
                                                                           int);
moiety::Status __wrap__ZN6moiety4cuda13VirtualMemory9MapSharedENS_5RangeEi(moiety::cuda::VirtualMemory* memory,
                                                                           moiety::Range piece, int descriptor) {
  if (Planted("peer-writes-vanish") && WorldRank() == 1) return memory->MapForSharing(piece).status();
  return __real__ZN6moiety4cuda13VirtualMemory9MapSharedENS_5RangeEi(memory, piece, descriptor);
}

#endif
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
