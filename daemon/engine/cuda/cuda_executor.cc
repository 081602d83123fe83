#include "daemon/engine/cuda/cuda_executor.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>

namespace gradbus::engine::cuda {
namespace {

constexpr auto kEveryRank = [] {
  std::array<int, kMaxRanksPerGpu> ranks{};
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}();

// Queues the transfers of a set that stays on one GPU.
void AddTransfers(const GpuOperation& operation, const TransferSet& set,
                  std::span<const int> input_ranks, KernelStream& stream) {
  const int gpu = set.gpus[0];
  std::vector<CUdeviceptr> addresses;
  for (const plan::SplitTransfer& split : set.transfers) {
    const plan::Transfer& transfer = split.transfer;
    addresses.clear();
    const uint32_t sources =
        operation.AppendAddresses(transfer.sources, transfer.range, gpu, addresses);
    const uint32_t destinations =
        operation.AppendAddresses(transfer.destinations, transfer.range, gpu, addresses);
    stream.Add({transfer.range.elements.size(), CountsOf(transfer.stage, sources, destinations),
                addresses, operation.FirstSourceIndex(transfer, gpu, input_ranks),
                transfer.measured});
  }
}

}  // namespace

void CudaExecutor::StartSlice(Range steps) {
  const plan::Plan& plan = *work().plan;
  operation_.work = &work();
  RankGpus& ranks = operation_.ranks;
  ranks.node = bootstrap_ ? bootstrap_->topology().here : 0;
  ranks.gpu_of.resize(plan.world_size());
  for (size_t rank = 0; rank < ranks.gpu_of.size(); ++rank) {
    const int node = bootstrap_ ? bootstrap_->topology().node_of[rank] : 0;
    ranks.gpu_of[rank] = (node * kGpusPerNode) +
                         (work().gpus.empty() ? work().requests[rank]->gpu : work().gpus[rank]);
  }
  CheckDevices();
  if (bootstrap_) bootstrap_->BeginSlice(LocalDevices());

  const Range positions = plan.steps().Positions(steps);
  if (bootstrap_ || RanksOn(*DeviceOf(0)).count() != plan.world_size() ||
      dependencies_.options.always_nccl) {
    stages_ = PlanAcrossGpus(plan, positions, ranks);
    stage_ = 0;
    return;
  }
  // The fused kernel reads the inputs, and keeps the accumulators in registers between the stages.
  OpSpec spec = plan::SpecOf(plan, plan::Stage::kDeliver);
  spec.input_type = plan.spec().input_type;
  fused_.emplace(*DeviceOf(0), work(), operation_.ArithmeticOf(spec),
                 std::span(kEveryRank).first(plan.world_size()),
                 [this, positions](KernelStream& stream) { AddPieces(positions, stream); });
}

bool CudaExecutor::TryFinishSlice(OpStats& stats) {
  const CallWatchdog::Call call(dependencies_.watchdog, "launching or polling an operation");
  try {
    if (bootstrap_ && !bootstrap_->MayLaunch()) return false;
    if (!(fused_ ? fused_->Advance(stats) : AdvanceStages(stats))) return false;
  } catch (const Error& error) {
    ThrowWithRanks(error);
  }
  CancelSlice();
  return true;
}

void CudaExecutor::CancelSlice() {
  const CallWatchdog::Call call(dependencies_.watchdog, "ending an operation");
  fused_.reset();
  running_.clear();
  stages_.clear();
  if (bootstrap_) bootstrap_->EndSlice();
}

void CudaExecutor::AddPieces(Range positions, KernelStream& stream) const {
  const int gpu = operation_.ranks.gpu_of[0];
  std::vector<CUdeviceptr> addresses;
  work().plan->ForEachPiece(positions, [&](const plan::Piece& piece) {
    addresses.clear();
    const auto append = [&](plan::Side side, plan::Ranks ranks) {
      return operation_.AppendAddresses({side, ranks}, piece.range, gpu, addresses);
    };
    const OperandCounts counts = {append(plan::Side::kInput, piece.sources),
                                  append(plan::Side::kAccumulator, piece.accumulators),
                                  append(plan::Side::kOutput, piece.destinations)};
    stream.Add(
        {piece.range.elements.size(), counts, addresses, piece.sources.first, piece.measured});
  });
}

void CudaExecutor::StartSet(const TransferSet& set) {
  RunningSet& running = running_.emplace_back();
  Devices devices;
  for (const int gpu : set.gpus) devices.push_back(Find(gpu));
  std::ranges::remove_copy(devices, std::back_inserter(running.devices), nullptr);
  if (set.gpus.size() > 1 || dependencies_.options.always_nccl) {
    running.work = std::make_unique<Collective>(
        Collective::Dependencies{dependencies_.communicators, dependencies_.scheduler,
                                 bootstrap_.get(), dependencies_.options.nccl_buffer_bytes},
        operation_, set, devices);
    return;
  }
  running.input_ranks = set.InputRanks(operation_.ranks, set.gpus[0]);
  running.work = std::make_unique<SingleGpuWork>(
      *devices[0], work(), operation_.ArithmeticOf(set.spec), running.input_ranks,
      [&](KernelStream& stream) { AddTransfers(operation_, set, running.input_ranks, stream); });
}

bool CudaExecutor::AdvanceStages(OpStats& stats) {
  for (; stage_ < stages_.size(); ++stage_) {
    if (running_.empty()) {
      for (const TransferSet& set : stages_[stage_]) StartSet(set);
    }
    // Across nodes, every GPU must take its sets in the same order.
    Devices taken;
    for (RunningSet& set : running_) {
      const bool waits = std::ranges::find_first_of(set.devices, taken) != set.devices.end();
      if (set.work && !waits && set.work->Advance(set.stats)) set.work.reset();
      if (set.work && bootstrap_) taken.insert(taken.end(), set.devices.begin(), set.devices.end());
    }
    if (std::ranges::any_of(running_, [](const RunningSet& set) { return set.work != nullptr; }))
      return false;
    for (const RunningSet& set : running_) stats += set.stats;
    running_.clear();
  }
  return true;
}

Devices CudaExecutor::LocalDevices() const {
  Devices devices;
  for (const int rank : work().ranks) {
    Device* device = DeviceOf(rank);
    if (device != nullptr && std::ranges::count(devices, device) == 0) devices.push_back(device);
  }
  return devices;
}

RankSet CudaExecutor::RanksOn(const Device& device) const {
  RankSet ranks;
  for (const int rank : work().ranks) ranks[rank] = DeviceOf(rank) == &device;
  return ranks;
}

Error CudaExecutor::Blame(const RankSet& ranks, const Error& error) const {
  const std::string who =
      bootstrap_ ? bootstrap_->topology().Describe(ranks) : DescribeRanks(ranks);
  return {error.code(), fmt::format("{}: {}", who, error.what()), RankList::Of(ranks)};
}

void CudaExecutor::CheckDevices() const {
  for (const Device* device : LocalDevices()) {
    if (const auto& fault = device->fault()) throw Blame(RanksOn(*device), *fault);
    if (work().ranks.size() > kMaxRanksPerGpu && RanksOn(*device).count() > kMaxRanksPerGpu) {
      throw Error(ErrorCode::kResourceExhausted,
                  fmt::format("more than {} ranks share {}; spread them over more GPUs",
                              kMaxRanksPerGpu, device->context().uuid),
                  RankList::Of(RanksOn(*device)));
    }
  }
}

// Names the ranks of the GPU that has failed or, if none is known to have, those of all GPUs here.
void CudaExecutor::ThrowWithRanks(const Error& error) const {
  RankSet ranks;
  for (Device* device : LocalDevices()) {
    device->Diagnose();
    ranks |= RanksOn(*device);
  }
  CheckDevices();
  throw Blame(ranks, error);
}

}  // namespace gradbus::engine::cuda
