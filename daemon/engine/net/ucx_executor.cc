#include "daemon/engine/net/ucx_executor.h"

#include <algorithm>
#include <utility>

#include "daemon/engine/wire_format.h"
#include "kernel/kernel.h"

namespace gradbus::engine::net {
namespace {

// An operation's data goes in the handshake if a node sends all the others no more than this.
constexpr uint64_t kMaxHandshakeBytes = uint64_t{64} << 10;

// The settings that a node puts before its UCX address, for the others to compare with theirs.
struct AddressHeader {
  uint32_t step_bytes = 0;
  std::array<char, 12> kernels{};
};

AddressHeader OwnHeader(StagingGeometry staging) {
  AddressHeader header = {staging.slot_bytes};
  std::string_view(KernelTarget()).copy(header.kernels.data(), header.kernels.size());
  return header;
}

}  // namespace

UcxExecutor::UcxExecutor(const Dependencies& dependencies, const plan::Topology& topology,
                         Transport::Options options)
    : dependencies_(dependencies),
      pipeline_(dependencies.host),
      connections_(dependencies.ucx, topology, std::move(options)) {}

std::string UcxExecutor::TransportAddress() const {
  return Pack(OwnHeader(dependencies_.staging)) + connections_.address();
}

void UcxExecutor::Connect(const std::vector<std::string>& addresses) try {
  const plan::Topology& nodes = topology();
  const AddressHeader own = OwnHeader(dependencies_.staging);
  std::vector<std::string_view> ucx_addresses(addresses.begin(), addresses.end());
  for (int node = 0; node < nodes.nodes(); ++node) {
    AddressHeader header;
    Unpack(ucx_addresses[node], header);
    if (ucx_addresses[node].empty()) ThrowBadMessage();
    same_kernels_ &= header.kernels == own.kernels;
    if (header.step_bytes == own.step_bytes) continue;
    throw Error(
        ErrorCode::kMismatch,
        fmt::format("nodes disagree on the chunk size: {} has {} bytes but {} has {}; "
                    "start every gradbusd with the same --chunk-size",
                    nodes.names[nodes.here], own.step_bytes, nodes.names[node], header.step_bytes),
        RankList::Of(nodes.RanksOn(nodes.here) | nodes.RanksOn(node)));
  }
  connections_.Connect(ucx_addresses);
  connected_ = true;
} catch (const Error& error) {
  connect_error_ = error;
}

void UcxExecutor::CheckHealth() const {
  if (connect_error_) throw Error(*connect_error_);
  connections_.CheckPeers();
}

void UcxExecutor::MonitorForMessages(bool monitor) {
  has_messages_ = monitor;
  connections_.MonitorPeers(has_messages_ || handshake_);
}

const Error* UcxExecutor::LossOf(int node) const {
  const std::optional<Error>& loss = connect_error_ ? connect_error_ : connections_.SilenceOf(node);
  return loss ? &*loss : nullptr;
}

void UcxExecutor::Start(const Work& work) {
  work_ = work;
  handshake_.emplace(connections_, ++operation_, work_);
  path_.reset();
  stats_sent_ = false;
  own_stats_ = {};
  connections_.MonitorPeers(true);
}

UcxExecutor::DataPath UcxExecutor::ChooseDataPath(const OpHandshake& handshake) const {
  const plan::Plan& plan = *work_.plan;
  if (plan.steps().count() == 0) return DataPath::kNone;
  if (handshake.own().gpu != kHost) return DataPath::kGpus;
  const uint64_t bytes = plan.total_elements() * SizeOf(plan.spec().reduce_type);
  const bool small = plan.steps().count() == 1 && !plan.spec().schedule.accumulates &&
                     bytes * (topology().nodes() - 1) <= kMaxHandshakeBytes;
  return small && same_kernels_ ? DataPath::kInHandshake : DataPath::kPipeline;
}

void UcxExecutor::SendHandshake(const OpHandshake& handshake) {
  path_ = ChooseDataPath(handshake);
  if (path_ == DataPath::kInHandshake) {
    small_step_.Build(work_, topology(), {.every_node_combines = true});
    small_step_.Run(0, own_stats_);
  }
  for (const int node : topology().Peers()) {
    std::string payload;
    if (path_ == DataPath::kInHandshake) {
      const std::span<std::byte> partials = small_step_.Outgoing(0, node);
      payload = Pack(own_stats_.nonfinite_ranks);
      payload.append(reinterpret_cast<const char*>(partials.data()), partials.size());
    }
    handshake.Send(node, payload);
  }
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): Start() has made the handshake.

bool UcxExecutor::Agree() {
  CheckHealth();
  if (!connected_) return false;
  if (!path_) SendHandshake(*handshake_);
  if (!handshake_->TryFinish()) return false;
  if (path_ == DataPath::kGpus) StartOnGpus(*handshake_);
  if (path_ == DataPath::kPipeline) {
    const OpKind kind = work_.plan->spec().kind;
    const bool chunked = kind != OpKind::kAllReduce && kind != OpKind::kBroadcast;
    pipeline_.Start(work_, topology(), /*interleave=*/chunked && !handshake_->any_rank_stages());
  }
  return true;
}

GroupExecutor::Progress UcxExecutor::Run(uint64_t ready_steps, OpStats& stats) {
  CheckHealth();
  Progress progress = {true, work_.plan->steps().count(), true};
  if (path_ == DataPath::kInHandshake) {
    FinishInHandshake(*handshake_);
    stats = own_stats_;
  } else if (path_ != DataPath::kNone) {
    progress = path_ == DataPath::kGpus ? gpu_executor_->Run(ready_steps, own_stats_)
                                        : pipeline_.Run(connections_, ready_steps, own_stats_);
    progress.done = progress.done && ExchangeStats(stats);
  }
  if (progress.done) EndOperation();
  return progress;
}

// NOLINTEND(bugprone-unchecked-optional-access)

void UcxExecutor::FinishInHandshake(const OpHandshake& handshake) {
  for (const int node : topology().Peers()) {
    std::string_view payload = handshake.PayloadOf(node);
    RankSet nonfinite;
    Unpack(payload, nonfinite);
    own_stats_.nonfinite_ranks |= nonfinite & topology().RanksOn(node);
    const std::span<std::byte> partials = small_step_.Incoming(0, node);
    if (!small_step_.Expects(0, node, payload.size())) ThrowBadMessage();
    std::ranges::copy(std::as_bytes(std::span(payload)), partials.begin());
  }
  small_step_.Run(1, own_stats_);
}

void UcxExecutor::StartOnGpus(const OpHandshake& handshake) {
  if (!gpu_executor_) gpu_executor_ = dependencies_.gpus.CreateExecutor(connections_);
  remote_requests_.resize(work_.ranks.size());
  all_requests_.assign(work_.ranks.begin(), work_.ranks.end());
  for (size_t rank = 0; rank < all_requests_.size(); ++rank) {
    if (all_requests_[rank] != nullptr) continue;
    remote_requests_[rank].gpu = handshake.GpuOf(static_cast<int>(rank));
    all_requests_[rank] = &remote_requests_[rank];
  }
  gpu_executor_->Start({work_.plan, work_.tenant, all_requests_, work_.arrivals});
}

// Every node adds the statistics in the order of the nodes, and so gets the same bits.
bool UcxExecutor::ExchangeStats(OpStats& stats) {
  constexpr Connections::Topic kTopic = Connections::Topic::kStats;
  if (!std::exchange(stats_sent_, true)) connections_.SendAll(kTopic, operation_, Pack(own_stats_));
  std::vector<Connections::Message> messages = connections_.TakeAll(kTopic, operation_);
  if (messages.empty()) return false;
  messages.insert(messages.begin() + topology().here, {Pack(own_stats_), {}});
  for (const Connections::Message& message : messages) {
    std::string_view bytes = message.bytes;
    OpStats of_node;
    Unpack(bytes, of_node);
    stats += of_node;
  }
  stats.nonfinite_ranks &= AllRanks(static_cast<int>(work_.ranks.size()));
  return true;
}

void UcxExecutor::EndOperation() {
  handshake_.reset();
  connections_.MonitorPeers(has_messages_);
}

void UcxExecutor::Cancel() {
  pipeline_.Cancel();
  if (gpu_executor_) gpu_executor_->Cancel();
  EndOperation();
}

}  // namespace gradbus::engine::net
