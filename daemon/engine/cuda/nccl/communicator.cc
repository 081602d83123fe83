#include "daemon/engine/cuda/nccl/communicator.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace gradbus::engine::cuda {
namespace {

// Sums wrap alike with and without a sign.
std::optional<ncclDataType_t> ToNccl(DataType type) {
  switch (type) {
    case DataType::kFloat32:
      return ncclFloat32;
    case DataType::kBFloat16:
      return ncclBfloat16;
    case DataType::kFloat16:
      return ncclFloat16;
    case DataType::kFloat64:
      return ncclFloat64;
    case DataType::kInt8:
    case DataType::kUint8:
      return ncclUint8;
    case DataType::kInt32:
    case DataType::kUint32:
      return ncclUint32;
    case DataType::kInt64:
    case DataType::kUint64:
      return ncclUint64;
    default:
      return std::nullopt;
  }
}

}  // namespace

bool NcclCanAdd(DataType type) { return ToNccl(type).has_value(); }

// NOLINTBEGIN(bugprone-unchecked-optional-access): nccl_ is set wherever there are handles.

Communicator::Communicator(Devices regions, std::optional<ncclUniqueId> id, const Options& options,
                           DriverTasks& tasks)
    : regions_(std::move(regions)),
      devices_(regions_),
      options_(options),
      tasks_(tasks),
      sequence_(fmt::format("making or aborting NCCL communicator {}", fmt::ptr(this))),
      id_(id) {
  std::erase(devices_, nullptr);
}

int Communicator::RegionOf(int index) const {
  return std::ranges::find(regions_, devices_[index]) - regions_.begin();
}

void Communicator::Enter(State state) {
  state_ = state;
  if (!busy()) blocks_.clear();
  deadline_ = idle() || gone() ? kNever : Clock::now() + options_.timeout;
}

void Communicator::Connect() {
  Enter(State::kCreating);
  tasks_.Post(sequence_, [self = shared_from_this()]() -> DriverTasks::FollowUp {
    try {
      self->Create();
    } catch (const Error& error) {
      return [self, error] { self->Abort(error); };
    }
    return [self] {
      if (!self->failure_) self->Enter(State::kConnecting);
    };
  });
}

// One thread drives every GPU, which NCCL allows only inside a group.
template <class Call>
void Communicator::InOneGroup(const char* action, Call call) const {
  nccl_->Check(nccl_->ncclGroupStart(), action);
  ncclResult_t first_error = ncclSuccess;
  for (int index = 0; std::cmp_less(index, devices_.size()); ++index) {
    const gpu::ContextScope scope(devices_[index]->context());
    const ncclResult_t result = call(index);
    if (first_error == ncclSuccess && result != ncclInProgress) first_error = result;
  }
  const gpu::ContextScope scope(devices_.front()->context());
  const ncclResult_t ended = nccl_->ncclGroupEnd();
  nccl_->Check(first_error, action);
  nccl_->Check(ended, action);
}

void Communicator::Create() {
  nccl_.emplace(options_.nccl_library);
  if (spans_nodes()) nccl_->CheckFitForNodes();
  if (!id_) nccl_->Check(nccl_->ncclGetUniqueId(&id_.emplace()), "make a communicator");
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = spans_nodes() ? 0 : 1;
  handles_.resize(devices_.size());
  InOneGroup("make a communicator", [&](int index) {
    return nccl_->ncclCommInitRankConfig(&handles_[index], regions_.size(), *id_, RegionOf(index),
                                         &config);
  });
}

void Communicator::Start(const NcclCall& call) {
  try {
    Enter(State::kLaunching);
    blocks_ = call.blocks;
    InOneGroup("start a collective", [&](int index) { return Enqueue(call, index); });
  } catch (const Error& error) {
    Abort(error);
  }
}

ncclResult_t Communicator::Enqueue(const NcclCall& call, int index) const {
  const Device& device = *devices_[index];
  const uint64_t bytes = call.region_bytes;
  const auto region = [&](int number) {
    return std::bit_cast<void*>(*call.blocks[index] + (number * bytes));
  };
  const uint64_t count = bytes / SizeOf(call.type);
  ncclComm_t handle = handles_[index];
  CUstream stream = device.nccl_stream();
  switch (call.kind) {
    case OpKind::kAllReduce:
      return nccl_->ncclAllReduce(region(0), region(0), count, *ToNccl(call.type), ncclSum, handle,
                                  stream);
    case OpKind::kReduceScatter:
      return nccl_->ncclReduceScatter(region(0), region(RegionOf(index)), count, *ToNccl(call.type),
                                      ncclSum, handle, stream);
    case OpKind::kAllGather:
      return nccl_->ncclAllGather(region(RegionOf(index)), region(0), bytes, ncclUint8, handle,
                                  stream);
    default:
      return nccl_->ncclBroadcast(region(call.root), region(call.root), bytes, ncclUint8, call.root,
                                  handle, stream);
  }
}

// Until they have, NCCL's kernels may not be on the streams yet.
bool Communicator::CallsHaveReturned() const {
  const char* action = ever_connected_ ? "finish a collective" : "make a communicator";
  bool returned = true;
  for (ncclComm_t handle : handles_) {
    ncclResult_t state = ncclSuccess;
    nccl_->Check(nccl_->ncclCommGetAsyncError(handle, &state), action);
    returned &= nccl_->Check(state, action);
  }
  return returned;
}

bool Communicator::StreamsAreIdle() const {
  return std::ranges::all_of(devices_, [](Device* device) {
    const gpu::ContextScope scope(device->context());
    const gpu::Driver& cu = *device->context().driver;
    const CUresult result = cu.cuStreamQuery(device->nccl_stream());
    if (result != CUDA_ERROR_NOT_READY) cu.Check(result, "run a collective");
    return result == CUDA_SUCCESS;
  });
}

bool Communicator::Advance() {
  if (idle() || gone()) return false;
  const State before = state_;
  const bool overdue = Clock::now() >= deadline_;
  try {
    if (state_ == State::kConnecting && CallsHaveReturned()) {
      ever_connected_ = true;
      Enter(State::kIdle);
      options_.log(fmt::format("made a communicator for {} GPUs with NCCL {}", regions_.size(),
                               nccl_->VersionText()));
    } else if (state_ == State::kLaunching && CallsHaveReturned()) {
      Enter(State::kRunning);
    } else if (state_ == State::kRunning) {
      // In this order, since a kernel that meets an error may still end.
      const bool finished = StreamsAreIdle();
      if (CallsHaveReturned() && finished) Enter(State::kIdle);
    }
  } catch (const Error& error) {
    Abort(error);
  }
  if (state_ != before || !overdue) return state_ != before;
  if (failure_) {
    // If its kernels still run, the next ones on their streams will time out.
    Enter(State::kGone);
  } else {
    Abort({ErrorCode::kGpuFailed,
           fmt::format("NCCL did not finish within {} s; run gradbusd with NCCL_DEBUG=WARN to see "
                       "why, or raise its --gpu-timeout",
                       Seconds(options_.timeout))});
  }
  return true;
}

void Communicator::Abort(const Error& cause) {
  if (failure_) return;
  failure_ = cause;
  Enter(State::kAborting);
  // The sequence is this communicator's alone. Any other call might be waiting for its kernels.
  tasks_.Post(sequence_, [self = shared_from_this()]() -> DriverTasks::FollowUp {
    try {
      // Each abort waits for kernels that only the others' aborts release, hence the group.
      if (!self->handles_.empty()) {
        self->InOneGroup(
            "abort", [&](int index) { return self->nccl_->ncclCommAbort(self->handles_[index]); });
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): there is nothing more to try.
    }
    return [self] { self->Enter(State::kGone); };
  });
}

// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace gradbus::engine::cuda
