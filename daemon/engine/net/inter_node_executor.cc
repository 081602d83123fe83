#include "daemon/engine/net/inter_node_executor.h"

#include <algorithm>
#include <utility>

#include "daemon/engine/wire_format.h"

namespace gradbus::engine::net {
namespace {

// An operation's data goes in the handshake if a node sends no more than this at one level.
constexpr uint64_t kMaxHandshakeBytes = uint64_t{64} << 10;

// An OpResult as it travels, without padding.
struct ResultMessage {
  double sum_of_squares = 0;
  uint64_t nonfinite_count = 0;
  RankList nonfinite_ranks;
  uint32_t unused = 0;
};

ResultMessage AddResults(ResultMessage sum, const ResultMessage& next) {
  sum.sum_of_squares += next.sum_of_squares;
  sum.nonfinite_count += next.nonfinite_count;
  sum.nonfinite_ranks.Merge(next.nonfinite_ranks);
  return sum;
}

}  // namespace

InterNodeExecutor::Shared::Shared(const ExecutorDependencies& given,
                                  const Transport::Options& options,
                                  std::unique_ptr<Endpoints> endpoints,
                                  std::unique_ptr<UcxEndpoints> ucx)
    : dependencies(given),
      lists(*options.topology),
      pipeline(given.host, lists),
      connections(options, given.staging.slot_bytes, std::move(endpoints), std::move(ucx)) {}

std::unique_ptr<GroupExecutor> InterNodeExecutor::Shared::CreateGpuExecutor(Connections& on) const {
  if (dependencies.allows_nccl) return dependencies.gpus.CreateExecutor(on);
  const plan::Topology& topology = connections.topology();
  Throw(ErrorCode::kUnsupported,
        "the daemon of node {} uses TLS, but NCCL would carry GPU memory between nodes "
        "unencrypted; pass host memory, or set trusted-network if nobody can read that network",
        topology.names[topology.here]);
}

void InterNodeExecutor::Start(const Work& work) {
  operation_ = ++shared_.started;
  ++shared_.unfinished;
  shared_.UpdateMonitoring();
  work_ = work;
  path_ = ChooseDataPath();
  own_stats_ = {};
  nonfinite_ranks_ = {};
  moved_gpus_.clear();
  if (path_ != DataPath::kGpus) return;
  if (!shared_.gpu_executor) shared_.gpu_executor = shared_.CreateGpuExecutor(shared_.connections);
  shared_.local_gpus.resize(work.ranks.size(), kHost);
  own_gpus_ = shared_.dependencies.gpus.LocateGpus(work);
  for (size_t index = 0; index < work.ranks.size(); ++index) {
    const int gpu = own_gpus_[index];
    if (std::exchange(shared_.local_gpus[index], gpu) != gpu)
      moved_gpus_ += Pack(static_cast<uint16_t>(work.ranks[index]), static_cast<uint16_t>(gpu));
  }
}

InterNodeExecutor::DataPath InterNodeExecutor::ChooseDataPath() const {
  const plan::Plan& plan = *work_.plan;
  if (plan.steps().count() == 0) return DataPath::kNone;
  if (work_.requests[0]->gpu != kHost) return DataPath::kGpus;
  const uint64_t bytes = plan.total_elements() * SizeOf(plan.spec().reduce_type);
  const int partners = std::min(shared_.connections.topology().nodes(), plan::NodeTree::kRadix) - 1;
  const bool small = plan.steps().count() == 1 && bytes * partners <= kMaxHandshakeBytes;
  return small && EveryNodeCanCombine(plan) ? DataPath::kInHandshake : DataPath::kPipeline;
}

void InterNodeExecutor::BeginHandshake() {
  const bool carries_data = path_ == DataPath::kInHandshake;
  if (carries_data) BuildStep(work_, shared_.lists, {.every_node_combines = true}, small_step_);
  const OpHandshake::Flags flags = {
      .stages = static_cast<uint8_t>(std::ranges::any_of(work_.requests, &Request::staging)),
      .moved_gpus = static_cast<uint8_t>(!moved_gpus_.empty()),
      .lacks_ucx = static_cast<uint8_t>(!shared_.connections.has_ucx())};
  handshake_.emplace(shared_.connections, operation_, work_, flags,
                     carries_data ? &small_step_ : nullptr, own_stats_);
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): Agree() makes the handshake first.

bool InterNodeExecutor::Agree(bool inputs_ready) {
  shared_.connections.CheckPeers();
  if (!handshake_) {
    if (path_ == DataPath::kInHandshake && !inputs_ready) return false;
    BeginHandshake();
  }
  return handshake_->TryFinish() && ExchangeGpus();
}

bool InterNodeExecutor::ExchangeGpus() {
  if (handshake_->flags().moved_gpus == 0) return true;
  if (!gpu_exchange_) {
    gpu_exchange_.emplace(shared_.connections, std::vector<int>(), Connections::Topic::kGpus,
                          operation_, moved_gpus_, TreeReduction::Concatenate);
  }
  return gpu_exchange_->Poll() != nullptr;
}

GroupExecutor::Progress InterNodeExecutor::Run(uint64_t ready_steps, OpStats& stats) {
  shared_.connections.CheckPeers();
  Progress progress = {true, work_.plan->steps().count(), true};
  if (path_ == DataPath::kInHandshake) {
    small_step_.Run(static_cast<int>(shared_.connections.tree().levels().size()), own_stats_);
    stats = own_stats_;
    nonfinite_ranks_ = handshake_->nonfinite_ranks();
  } else if (path_ != DataPath::kNone) {
    progress = stats_sum_ ? Progress{false, progress.finished_steps, true} : MoveData(ready_steps);
    progress.done = progress.done && SumStats(stats);
  }
  if (progress.done) End();
  return progress;
}

GroupExecutor::Progress InterNodeExecutor::MoveData(uint64_t ready_steps) {
  const bool first = !std::exchange(moving_, true);
  if (path_ == DataPath::kGpus) {
    if (first) StartOnGpus();
    return shared_.gpu_executor->Run(ready_steps, own_stats_);
  }
  if (first) {
    shared_.connections.UseUcx(handshake_->flags().lacks_ucx == 0);
    shared_.pipeline.Start(work_, /*in_order=*/handshake_->flags().stages != 0);
  }
  return shared_.pipeline.Run(shared_.connections, ready_steps, own_stats_);
}

// NOLINTEND(bugprone-unchecked-optional-access)

void InterNodeExecutor::StartOnGpus() {
  shared_.gpus.resize(work_.plan->world_size());
  std::string_view moved = gpu_exchange_ ? std::string_view(*gpu_exchange_->Poll()) : "";
  while (!moved.empty()) {
    uint16_t rank = 0;
    uint16_t gpu = 0;
    Unpack(moved, rank, gpu);
    if (rank >= shared_.gpus.size() || gpu > INT16_MAX) ThrowBadMessage();
    shared_.gpus[rank] = gpu;
  }
  // No other node says which of this node's GPUs are used.
  for (size_t index = 0; index < work_.ranks.size(); ++index)
    shared_.gpus[work_.ranks[index]] = own_gpus_[index];
  work_.gpus = shared_.gpus;
  shared_.gpu_executor->Start(work_);
}

// Every node adds the statistics up the same tree, and so gets the same bits.
bool InterNodeExecutor::SumStats(OpStats& stats) {
  if (!stats_sum_) {
    moving_ = false;
    const ResultMessage own = {own_stats_.sum_of_squares, own_stats_.nonfinite_count,
                               NonfiniteRanksOf(work_, own_stats_)};
    stats_sum_.emplace(shared_.connections, std::vector<int>(), Connections::Topic::kStats,
                       operation_, Pack(own), TreeReduction::OfValues<ResultMessage>(AddResults));
  }
  const std::string* sum = stats_sum_->Poll();
  if (sum == nullptr) return false;
  const auto result = UnpackAs<ResultMessage>(*sum);
  stats = {result.sum_of_squares, result.nonfinite_count, own_stats_.nonfinite_ranks};
  nonfinite_ranks_ = result.nonfinite_ranks;
  return true;
}

void InterNodeExecutor::End() {
  if (std::exchange(operation_, 0) == 0) return;
  handshake_.reset();
  gpu_exchange_.reset();
  stats_sum_.reset();
  moving_ = false;
  --shared_.unfinished;
  shared_.UpdateMonitoring();
}

void InterNodeExecutor::Cancel() {
  if (moving_)
    path_ == DataPath::kGpus ? shared_.gpu_executor->Cancel() : shared_.pipeline.Cancel();
  End();
}

}  // namespace gradbus::engine::net
