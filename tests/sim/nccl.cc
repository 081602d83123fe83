// NCCL. Ranks in other processes are reached through files. As in the real one, a non-blocking call
// returns before its kernels are on their streams, and a kernel whose peers fail runs until it is
// aborted. The file "nccl-threads" has a line for each thread that the real one would have started.
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <sstream>
#include <utility>

#include "kernel/numerics.h"
#include "tests/sim/sim.h"

namespace gradbus::sim {
namespace {

enum class CallKind : uint8_t { kInit, kAllReduce, kReduceScatter, kAllGather, kBroadcast, kAbort };

struct Call {
  CallKind kind = CallKind::kInit;
  ncclComm_t comm = nullptr;
  CUdeviceptr send = 0;
  CUdeviceptr receive = 0;
  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  int root = 0;
  CUstream stream = nullptr;
};

// One collective of all the ranks in this process.
struct Meeting {
  std::vector<Call> calls;
  uint64_t number = 0;              // Among its communicator's.
  std::vector<std::string> inputs;  // By rank. Each begins with the call's arguments.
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
  std::string id;
  uint64_t collectives = 0;
  CUstream stream = nullptr;
};

namespace gradbus::sim {
namespace {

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
    return Narrow<T>(Widen(a) + Widen(b));
  }
}

std::string ArgumentsOf(const Call& call) {
  const std::array<uint64_t, 4> words = {static_cast<uint64_t>(call.kind), call.count, call.type,
                                         static_cast<uint64_t>(call.root)};
  return {reinterpret_cast<const char*>(words.data()), sizeof(words)};
}

std::string MailOf(const ncclComm& comm, uint64_t number, int rank) {
  return PathOf("nccl-" + comm.id + "-" + std::to_string(number) + "-" + std::to_string(rank));
}

// Returns whether every rank's input is there.
bool Collect(Meeting& meeting, size_t element_bytes) {
  const ncclComm& any = *meeting.calls[0].comm;
  if (meeting.inputs.empty()) {
    meeting.inputs.resize(any.ranks);
    for (const Call& call : meeting.calls) {
      const size_t bytes =
          call.count * element_bytes * (call.kind == CallKind::kReduceScatter ? any.ranks : 1);
      Record("nccl", call.comm->context->gpu, call.comm->context->gpu, bytes);
      const auto* input =
          reinterpret_cast<const char*>(Reach(call.comm->context, call.send, bytes));
      std::string& mail = meeting.inputs[call.comm->rank] = ArgumentsOf(call);
      input != nullptr ? mail.append(input, bytes) : mail.append(bytes, '\0');
      if (std::cmp_equal(meeting.calls.size(), any.ranks)) continue;
      const std::string path = MailOf(any, meeting.number, call.comm->rank);
      std::ofstream(path + ".new") << mail;
      std::filesystem::rename(path + ".new", path);
    }
  }
  for (int rank = 0; rank < any.ranks; ++rank) {
    std::string& mail = meeting.inputs[rank];
    if (mail.empty())
      mail =
          (std::ostringstream() << std::ifstream(MailOf(any, meeting.number, rank)).rdbuf()).str();
    if (mail.empty()) return false;
    if (!mail.starts_with(ArgumentsOf(meeting.calls[0]))) std::abort();
  }
  // Whoever has come to this collective has read the one before.
  for (const Call& call : meeting.calls)
    unlink(MailOf(any, meeting.number - 1, call.comm->rank).c_str());
  return true;
}

template <class T>
bool Carry(Meeting& meeting) {
  if (!Collect(meeting, sizeof(T))) return false;
  const Call& first = meeting.calls.front();
  const size_t ranks = meeting.inputs.size();
  const size_t count = first.count;
  const size_t sent = first.kind == CallKind::kReduceScatter ? count * ranks : count;
  std::vector<T> whole(first.kind == CallKind::kAllGather ? count * ranks : sent);
  // From the last rank down, which is not gradbus's order.
  for (size_t rank = ranks; rank-- > 0;) {
    const auto* input =
        reinterpret_cast<const T*>(&meeting.inputs[rank][ArgumentsOf(first).size()]);
    if (first.kind == CallKind::kAllGather) {
      std::copy_n(input, count, &whole[rank * count]);
    } else if (first.kind == CallKind::kBroadcast || rank == ranks - 1) {
      if (first.kind != CallKind::kBroadcast || std::cmp_equal(rank, first.root)) {
        std::copy_n(input, sent, whole.data());
      }
    } else {
      std::transform(input, input + sent, whole.begin(), whole.begin(), Add<T>);
    }
  }
  const bool scatters = first.kind == CallKind::kReduceScatter;
  const size_t bytes = (scatters ? count : whole.size()) * sizeof(T);
  for (const Call& call : meeting.calls) {
    std::byte* output = Reach(call.comm->context, call.receive, bytes);
    if (output != nullptr)
      std::memcpy(output, &whole[scatters ? call.comm->rank * count : 0], bytes);
  }
  return true;
}

bool RunKernel(const std::shared_ptr<Meeting>& meeting, int rank) {
  const std::scoped_lock lock(TheState().mutex);
  if (meeting->over) return true;
  meeting->arrived.insert(rank);
  if (meeting->arrived.size() < meeting->calls.size() || meeting->broken || Held("hold-nccl")) {
    return false;
  }
  if (Injected("nccl-hang")) {
    Report("nccl-hang.reached", "");
    meeting->broken = true;
    return false;
  }
  if (Injected("nccl-error")) {
    meeting->broken = true;
    meeting->calls.back().comm->error = ncclSystemError;
    return false;
  }
  VisitNcclType(meeting->calls[0].type, [&]<class T>(T) { meeting->over = Carry<T>(*meeting); });
  return meeting->over;
}

ncclResult_t Submit(const Call& call) {
  const std::scoped_lock lock(TheState().mutex);
  // Alone, one thread would wait for ranks that it has yet to call for.
  if (group_depth == 0) return ncclInvalidUsage;
  if (call.kind != CallKind::kAbort && call.comm->polls_left != 0) return ncclInvalidArgument;
  grouped.push_back(call);
  return ncclSuccess;
}

ncclResult_t SubmitCollective(CallKind kind, const void* send, void* receive, size_t count,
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
  if (Enqueue(comm->stream, kernel) != CUDA_SUCCESS) {
    comm->error = ncclUnhandledCudaError;
  }
  cuCtxPopCurrent(&popped);
}

ncclResult_t Begin(const std::vector<Call>& calls) {
  const Call& first = calls.front();
  const auto meeting = std::make_shared<Meeting>(calls, ++first.comm->collectives);
  std::set<int> gpus;
  for (size_t rank = 0; rank < calls.size(); ++rank) {
    const Call& call = calls[rank];
    if (std::cmp_not_equal(call.comm->rank, first.comm->rank + rank) ||
        call.comm->rank >= first.comm->ranks || call.comm->id != first.comm->id ||
        !gpus.insert(call.comm->context->gpu).second ||
        std::tie(call.kind, call.count, call.type, call.root) !=
            std::tie(first.kind, first.count, first.type, first.root)) {
      return ncclInvalidUsage;
    }
    call.comm->polls_left = 2 + static_cast<int>(rank);
    if (call.kind == CallKind::kInit) {
      // With NCCL_COMM_ID, every communicator meets at one address, which its owner is using.
      if (Injected("nccl-init-error") || secure_getenv("NCCL_COMM_ID") != nullptr) {
        call.comm->error = ncclUnhandledCudaError;
      }
      continue;
    }
    // Two communicators at work on one GPU may deadlock.
    std::shared_ptr<Meeting>& running = TheState().running[call.comm->context->gpu];
    if (running && !running->over && running->calls[0].comm != first.comm) return ncclInvalidUsage;
    running = call.comm->meeting = meeting;
    call.comm->stream = call.stream;
  }
  if (!first.comm->blocking) {
    Report("nccl-threads", "");
    return ncclInProgress;
  }
  for (const Call& call : calls) TakeEffect(call.comm);
  return first.comm->error;
}

}  // namespace
}  // namespace gradbus::sim

using namespace gradbus::sim;  // NOLINT(google-build-using-namespace)

ncclResult_t ncclGetVersion(int* version) {
  *version = Held("old-nccl") ? NCCL_VERSION(2, 27, 2) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "unhandled system error" : "another simulated error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  *id = {};
  (std::to_string(getpid()) + "." + std::to_string(++made))
      .copy(id->internal, sizeof(id->internal));
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth != 0 || grouped.empty()) return ncclSuccess;
  std::unique_lock lock(TheState().mutex);
  const std::vector<Call> calls = std::exchange(grouped, {});
  if (calls.front().kind != CallKind::kAbort) return Begin(calls);
  for (const Call& call : calls) {
    if (call.comm->meeting) call.comm->meeting->over = true;
  }
  lock.unlock();
  for (const Call& call : calls) {
    Drain(call.comm->context);
    delete call.comm;
  }
  return ncclSuccess;
}

// NOLINTNEXTLINE(readability-non-const-parameter)
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (CheckContext() != CUDA_SUCCESS) return ncclUnhandledCudaError;
  const bool blocking = config == nullptr || config->blocking != 0;
  *comm = new ncclComm{CurrentContext(), rank, ranks, blocking, 0, ncclSuccess, {}, id.internal};
  return Submit({CallKind::kInit, *comm});
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return comm == nullptr ? ncclSuccess : Submit({CallKind::kAbort, comm});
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
  return SubmitCollective(CallKind::kAllReduce, send, receive, count, type, 0, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return ncclInvalidArgument;
  return SubmitCollective(CallKind::kReduceScatter, send, receive, count, type, 0, comm, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return SubmitCollective(CallKind::kAllGather, send, receive, count, type, 0, comm, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* receive, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return SubmitCollective(CallKind::kBroadcast, send, receive, count, type, root, comm, stream);
}
