// NCCL, for communicators within one process. As in the real one, a non-blocking call returns
// before its kernels are on their streams, and a kernel whose peers fail runs until it is aborted.
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "daemon/engine/numerics.h"
#include "tests/sim/sim.h"

namespace gradbus::sim {
namespace {

enum class Kind : uint8_t { kInit, kAllReduce, kReduceScatter, kAllGather, kBroadcast, kAbort };

struct Call {
  Kind kind = Kind::kInit;
  ncclComm_t comm = nullptr;
  CUdeviceptr send = 0;
  CUdeviceptr receive = 0;
  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  int root = 0;
  CUstream stream = nullptr;
};

// One collective of all the ranks.
struct Meeting {
  std::vector<Call> calls;  // By rank.
  std::set<int> arrived;
  bool broken = false;
  bool over = false;
};

struct State {
  std::mutex mutex;
  std::map<int, std::shared_ptr<Meeting>> running;  // By GPU.
};

State& TheState() {
  static auto* const state = new State;
  return *state;
}

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped;

}  // namespace
}  // namespace gradbus::sim

struct ncclComm {  // NOLINT(readability-identifier-naming): nccl.h names it.
  CUcontext context = nullptr;
  int rank = 0;
  int ranks = 0;
  bool blocking = false;
  int polls_left = 0;  // Until the last call takes effect.
  ncclResult_t error = ncclSuccess;
  std::shared_ptr<gradbus::sim::Meeting> meeting;
};

namespace gradbus::sim {
namespace {

using engine::BFloat16;
using engine::Float16;

template <class Visitor>
void VisitNcclType(ncclDataType_t type, Visitor visit) {
  switch (type) {
    case ncclFloat32:
      return visit(float{});
    case ncclFloat64:
      return visit(double{});
    case ncclFloat16:
      return visit(Float16{});
    case ncclBfloat16:
      return visit(BFloat16{});
    case ncclUint8:
      return visit(uint8_t{});
    case ncclUint32:
      return visit(uint32_t{});
    case ncclUint64:
      return visit(uint64_t{});
    default:
      std::abort();
  }
}

// Rounds at every hop.
template <class T>
T Add(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return a + b;
  } else {
    return engine::Narrow<T>(engine::Widen(a) + engine::Widen(b));
  }
}

template <class T>
void Carry(const std::vector<Call>& calls) {
  const Call& first = calls.front();
  const size_t count = first.count;
  const size_t sent = first.kind == Kind::kReduceScatter ? count * calls.size() : count;
  std::vector<T> whole(first.kind == Kind::kAllGather ? count * calls.size() : sent);
  // From the last rank down, which is not gradbus's order.
  for (size_t rank = calls.size(); rank-- > 0;) {
    const auto* input = reinterpret_cast<const T*>(
        Reach(calls[rank].comm->context, calls[rank].send, sent * sizeof(T)));
    if (input == nullptr) return;
    if (first.kind == Kind::kAllGather) {
      std::copy_n(input, count, &whole[rank * count]);
    } else if (first.kind == Kind::kBroadcast || rank == calls.size() - 1) {
      if (first.kind != Kind::kBroadcast || std::cmp_equal(rank, first.root)) {
        std::copy_n(input, sent, whole.data());
      }
    } else {
      std::transform(input, input + sent, whole.begin(), whole.begin(), Add<T>);
    }
  }
  const bool scatters = first.kind == Kind::kReduceScatter;
  const size_t bytes = (scatters ? count : whole.size()) * sizeof(T);
  for (size_t rank = 0; rank < calls.size(); ++rank) {
    std::byte* output = Reach(calls[rank].comm->context, calls[rank].receive, bytes);
    if (output != nullptr) std::memcpy(output, &whole[scatters ? rank * count : 0], bytes);
  }
}

bool RunKernel(const std::shared_ptr<Meeting>& meeting, int rank) {
  const std::scoped_lock lock(TheState().mutex);
  if (meeting->over) return true;
  meeting->arrived.insert(rank);
  if (meeting->arrived.size() < meeting->calls.size() || meeting->broken || Held("hold-nccl")) {
    return false;
  }
  if (Injected("nccl-error")) {
    meeting->broken = true;
    meeting->calls.back().comm->error = ncclSystemError;
    return false;
  }
  VisitNcclType(meeting->calls[0].type, [&]<class T>(T) { Carry<T>(meeting->calls); });
  meeting->over = true;
  return true;
}

ncclResult_t Submit(const Call& call) {
  const std::scoped_lock lock(TheState().mutex);
  // Alone, one thread would wait for ranks that it has yet to call for.
  if (group_depth == 0) return ncclInvalidUsage;
  if (call.kind != Kind::kAbort && call.comm->polls_left != 0) return ncclInvalidArgument;
  grouped.push_back(call);
  return ncclSuccess;
}

ncclResult_t SubmitCollective(Kind kind, const void* send, void* receive, size_t count,
                              ncclDataType_t type, int root, ncclComm_t comm, CUstream stream) {
  return Submit({kind, comm, std::bit_cast<CUdeviceptr>(send), std::bit_cast<CUdeviceptr>(receive),
                 count, type, root, stream});
}

void TakeEffect(ncclComm_t comm) {
  comm->polls_left = 0;
  if (!comm->meeting) return;
  const auto kernel = [meeting = comm->meeting, rank = comm->rank](CUcontext) {
    return RunKernel(meeting, rank);
  };
  CUcontext popped = nullptr;
  cuCtxPushCurrent(comm->context);
  if (Enqueue(comm->meeting->calls[comm->rank].stream, kernel) != CUDA_SUCCESS) {
    comm->error = ncclUnhandledCudaError;
  }
  cuCtxPopCurrent(&popped);
}

ncclResult_t Begin(const std::vector<Call>& calls) {
  const auto meeting = std::make_shared<Meeting>(calls);
  const Call& first = calls.front();
  std::set<int> gpus;
  for (size_t rank = 0; rank < calls.size(); ++rank) {
    const Call& call = calls[rank];
    if (std::cmp_not_equal(call.comm->rank, rank) ||
        std::cmp_not_equal(call.comm->ranks, calls.size()) ||
        !gpus.insert(call.comm->context->gpu).second ||
        std::tie(call.kind, call.count, call.type, call.root) !=
            std::tie(first.kind, first.count, first.type, first.root)) {
      return ncclInvalidUsage;
    }
    call.comm->polls_left = 2 + static_cast<int>(rank);
    if (call.kind == Kind::kInit) {
      if (Injected("nccl-init-error")) call.comm->error = ncclUnhandledCudaError;
      continue;
    }
    // Two communicators at work on one GPU may deadlock.
    std::shared_ptr<Meeting>& running = TheState().running[call.comm->context->gpu];
    if (running && !running->over && running->calls[0].comm != first.comm) return ncclInvalidUsage;
    running = call.comm->meeting = meeting;
  }
  if (!first.comm->blocking) return ncclInProgress;
  for (const Call& call : calls) TakeEffect(call.comm);
  return ncclSuccess;
}

}  // namespace
}  // namespace gradbus::sim

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "another simulated error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth != 0 || grouped.empty()) return ncclSuccess;
  const std::scoped_lock lock(TheState().mutex);
  const std::vector<Call> calls = std::exchange(grouped, {});
  if (calls.front().kind != Kind::kAbort) return Begin(calls);
  for (const Call& call : calls) {
    if (call.comm->meeting) call.comm->meeting->over = true;
    delete call.comm;
  }
  return ncclSuccess;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId /*id*/, int rank,
                                    ncclConfig_t* config) {
  if (config != nullptr && config->blocking != 0) return ncclInvalidArgument;
  if (CheckContext() != CUDA_SUCCESS) return ncclUnhandledCudaError;
  *comm = new ncclComm{CurrentContext(), rank, ranks, config == nullptr, 0, ncclSuccess, {}};
  return Submit({Kind::kInit, *comm});
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return comm == nullptr ? ncclSuccess : Submit({Kind::kAbort, comm});
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::scoped_lock lock(TheState().mutex);
  if (comm->polls_left == 1) TakeEffect(comm);
  if (comm->polls_left != 0) --comm->polls_left;
  *state = comm->polls_left != 0 ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return ncclInvalidArgument;
  return SubmitCollective(Kind::kAllReduce, send, receive, count, type, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return ncclInvalidArgument;
  return SubmitCollective(Kind::kReduceScatter, send, receive, count, type, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return SubmitCollective(Kind::kAllGather, send, receive, count, type, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return SubmitCollective(Kind::kBroadcast, send, receive, count, type, root, comm, stream);
}
