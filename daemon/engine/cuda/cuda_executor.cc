#include "daemon/engine/cuda/cuda_executor.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace gradbus::engine::cuda {
namespace {

// Up to this many steps, one kernel over peer pointers is quicker than three phases.
constexpr uint64_t kMaxStepsOverPointers = 2;
// So are such kernels on all GPUs if pieces are so small that a step has this many.
constexpr uint64_t kMinPiecesPerStepOverPointers = 16;
constexpr uint64_t kPartsPerStep = 4;

}  // namespace

std::vector<int> LocalCliques(const Work& work, const Devices& devices, const Options& options) {
  std::vector<int> gpus;
  for (const Request* request : work.requests) gpus.push_back(request->gpu);
  return FindCliques(gpus,
                     [&](int a, int b) { return !options.always_nccl && devices[a]->peers.at(b); });
}

void CudaExecutor::LocateRanks() {
  RankGpus& ranks = operation_.ranks;
  operation_.work = &work();
  operation_.devices = deps_.devices;
  ranks.gpu_of.clear();
  ranks.clique_of.clear();
  if (bootstrap_) {
    ranks.node = bootstrap_->topology().here;
    for (size_t rank = 0; rank < work().gpus.size(); ++rank) {
      const int first = bootstrap_->topology().node_of[rank] * kMaxGpusPerNode;
      ranks.gpu_of.push_back(first + (work().gpus[rank] % kMaxGpusPerNode));
      ranks.clique_of.push_back(first + (work().gpus[rank] / kMaxGpusPerNode % kMaxGpusPerNode));
    }
    return;
  }
  for (const Request* request : work().requests) ranks.gpu_of.push_back(request->gpu);
  ranks.clique_of = LocalCliques(work(), deps_.devices, deps_.options);
  // With always-copy, one round may take a share of the same buffer for each rank.
  const bool one_gpu =
      std::cmp_equal(std::ranges::count(ranks.gpu_of, ranks.gpu_of[0]), ranks.gpu_of.size());
  if (!deps_.options.always_copy || deps_.options.always_nccl || !one_gpu ||
      ranks.gpu_of.size() > PeerWork::kRoundsPerBuffer) {
    return;
  }
  operation_.devices.assign(ranks.gpu_of.size(), deps_.devices[ranks.gpu_of[0]]);
  std::iota(ranks.gpu_of.begin(), ranks.gpu_of.end(), 0);
}

void CudaExecutor::StartSlice(Range steps) {
  LocateRanks();
  CheckDevices();
  work().NoteGpuPath(GpuActivity::kOneGpu);
  positions_ = work().plan->steps().Positions(steps);
  if (TryStartFused()) return;
  if (work().plan->spec().schedule.accumulates) later_stages_.push_back(plan::Stage::kAccumulate);
  later_stages_.push_back(plan::Stage::kDeliver);
}

bool CudaExecutor::TryFinishSlice(OpStats& stats) {
  const CallWatchdog::Call call(deps_.watchdog, "launching or polling an operation");
  try {
    for (; AdvanceRunning(stats); later_stages_.pop_front()) {
      if (later_stages_.empty()) {
        // No kernel has seen the values.
        if (OnlyCopies(work().plan->spec())) stats.sum_of_squares = NAN;
        return true;
      }
      StartStage(later_stages_.front());
    }
  } catch (const Error& error) {
    ThrowWithRanks(error);
  }
  return false;
}

void CudaExecutor::CancelSlice() {
  const CallWatchdog::Call call(deps_.watchdog, "ending an operation");
  running_.clear();
  later_stages_.clear();
  if (bootstrap_) bootstrap_->EndStage();
}

uint64_t CudaExecutor::MinPartElements() const {
  return deps_.options.step_bytes / kPartsPerStep / SizeOf(work().plan->spec().input_type);
}

PeerWork::Description CudaExecutor::Describe(const OpSpec& spec,
                                             std::vector<GpuPiece> pieces) const {
  PeerWork::Description description;
  description.arithmetic = operation_.ArithmeticOf(spec);
  description.may_wait = true;
  const uint64_t bytes = positions_.size() * SizeOf(spec.input_type);
  const bool small = bytes <= kMaxStepsOverPointers * deps_.options.step_bytes;
  const bool scattered =
      bytes * kMinPiecesPerStepOverPointers <= pieces.size() * deps_.options.step_bytes;
  if (OnlyCopies(spec)) {
    description.method = PeerMethod::kCopy;
  } else if ((small || scattered) && std::ranges::all_of(LocalDevices(), [](const Device* device) {
               return device->peers_reach_imports.load();
             })) {
    description.method = PeerMethod::kPeerPointers;
  }
  if (description.method == PeerMethod::kPeerPointers && small) {
    for (GpuPiece& piece : pieces) piece.owner = pieces[0].operands.back().gpu;
    description.pieces = std::move(pieces);
  } else {
    description.pieces = AssignOwners(std::move(pieces), spec.kind, description.method,
                                      description.arithmetic, MinPartElements());
  }
  return description;
}

void CudaExecutor::StartInClique(PeerWork::Description description) {
  running_.emplace_back().work = std::make_unique<PeerWork>(
      PeerWork::Dependencies{deps_.options, deps_.peer_scheduler, operation_},
      std::move(description));
}

bool CudaExecutor::TryStartFused() {
  if (bootstrap_ || deps_.options.always_nccl) return false;
  const plan::Plan& plan = *work().plan;
  std::vector<int> members = operation_.MembersOf(operation_.ranks.clique_of[0]);
  if (members.size() != plan.world_size()) return false;
  std::vector<GpuPiece> pieces;
  bool accumulators_apart = false;
  plan.ForEachPiece(positions_, [&](const plan::Piece& whole) {
    GpuPiece& piece = pieces.emplace_back();
    const auto append = [&](plan::Side side, plan::Ranks ranks) {
      return operation_.Append({side, ranks}, whole.range, members, piece);
    };
    piece.count = whole.range.elements.size();
    piece.counts = {append(plan::Side::kInput, whole.sources),
                    append(plan::Side::kAccumulator, whole.accumulators),
                    append(plan::Side::kOutput, whole.destinations)};
    piece.measured = whole.measured;
    for (const int rank : whole.accumulators) {
      accumulators_apart |=
          operation_.ranks.gpu_of[rank] != operation_.ranks.gpu_of[whole.accumulators.first];
    }
  });
  // The kernel reads the inputs, and keeps the accumulators in registers between the stages.
  OpSpec spec = plan::SpecOf(plan, plan::Stage::kDeliver);
  spec.input_type = plan.spec().input_type;
  PeerWork::Description description = Describe(spec, std::move(pieces));
  if (accumulators_apart && description.method != PeerMethod::kPeerPointers) return false;
  description.blamed = std::move(members);
  StartInClique(std::move(description));
  return true;
}

void CudaExecutor::StartStage(plan::Stage stage) {
  const OpSpec spec = plan::SpecOf(*work().plan, stage);
  stage_ = PlanStage(*work().plan, positions_, stage, operation_.ranks,
                     {MinPartElements(), deps_.options.always_nccl});
  for (const auto& [clique, transfers] : stage_.within_cliques) {
    const std::vector<int> members = operation_.MembersOf(clique);
    std::vector<GpuPiece> pieces;
    for (const plan::Transfer& transfer : transfers) {
      GpuPiece& piece = pieces.emplace_back();
      const uint32_t sources = operation_.Append(transfer.sources, transfer.range, members, piece);
      piece.counts = CountsOf(
          stage, sources, operation_.Append(transfer.destinations, transfer.range, members, piece));
      piece.count = transfer.range.elements.size();
      piece.measured = transfer.measured;
    }
    PeerWork::Description description = Describe(spec, std::move(pieces));
    if (transfers[0].reads_inputs()) description.blamed = members;
    StartInClique(std::move(description));
  }
  Devices nccl_devices;
  for (const TransferSet& set : stage_.sets) {
    Running& running = running_.emplace_back();
    for (const int gpu : set.gpus) {
      if (Device* device = operation_.Find(gpu)) running.nccl_devices.push_back(device);
    }
    nccl_devices.insert(nccl_devices.end(), running.nccl_devices.begin(),
                        running.nccl_devices.end());
    running.work = std::make_unique<Collective>(
        Collective::Dependencies{{deps_.options, deps_.peer_scheduler, operation_},
                                 deps_.communicators,
                                 deps_.nccl_scheduler,
                                 bootstrap_.get()},
        spec, set);
    work().NoteGpuPath(GpuActivity::kNccl);
  }
  if (stage_.spans_nodes) bootstrap_->BeginStage(std::move(nccl_devices));
}

bool CudaExecutor::AdvanceRunning(OpStats& stats) {
  const bool may_call_nccl = !bootstrap_ || bootstrap_->MayLaunch();
  bool done = may_call_nccl;
  // Across nodes, every GPU must take its sets in the same order.
  Devices taken;
  for (Running& each : running_) {
    if (!each.work) continue;
    const Devices& own = each.nccl_devices;
    const bool waits =
        !own.empty() && (!may_call_nccl || std::ranges::find_first_of(own, taken) != own.end());
    if (!waits && each.work->Advance(each.stats)) {
      each.work.reset();
      continue;
    }
    done = false;
    if (bootstrap_) taken.insert(taken.end(), own.begin(), own.end());
  }
  if (!done) return false;
  for (const Running& each : running_) stats += each.stats;
  running_.clear();
  if (bootstrap_) bootstrap_->EndStage();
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
    if (work().ranks.size() > kMaxRanksPerClique && RanksOn(*device).count() > kMaxRanksPerClique) {
      throw Error(ErrorCode::kResourceExhausted,
                  fmt::format("more than {} ranks share {}; spread them over more GPUs",
                              kMaxRanksPerClique, device->context().uuid),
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
