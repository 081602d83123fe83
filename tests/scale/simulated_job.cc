#include "tests/scale/simulated_job.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "daemon/cluster/cluster.h"

namespace gradbus::scale {
namespace {

constexpr const char* kSecret = "ticket of the simulation";
constexpr std::chrono::seconds kOperationTimeout{30};
constexpr std::chrono::minutes kPhaseLimit{1};

// NOLINTNEXTLINE(misc-multiple-inheritance): both are interfaces.
struct NoGpus final : engine::Engine, engine::InterNodeEngine {
  std::unique_ptr<engine::GroupExecutor> CreateExecutor() override {
    return host->CreateExecutor();
  }
  std::unique_ptr<engine::GroupExecutor> CreateExecutor(engine::Connections&) override {
    throw std::logic_error("the simulation has no GPUs");
  }
  std::vector<int> LocateGpus(const engine::Work& /*work*/) const override { return {}; }

  engine::Engine* host = nullptr;
};

}  // namespace

struct SimulatedJob::Daemon {
  Daemon(Fabric& fabric, int node, const Options& job)
      : options{.daemon = static_cast<uint64_t>(node + 1),
                .node_name = fmt::format("n{}", node),
                .interface = cluster::NetworkInterface{"eth0", {Fabric::AddressOf(node).host}},
                .port = std::nullopt,
                .timeout = job.peer_timeout,
                .tls = std::nullopt},
        network(CreatePeerNetwork(fabric, node, job.peer_timeout)),
        staging{8, job.chunk_bytes},
        transport(fabric, node, {host, gpus, staging}) {
    gpus.host = &host;
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory would throw.
  ~Daemon() {
    cluster.Disconnect();
    queue.Stop("the daemon has crashed", network->Now());
  }

  static const NumaTopology& Topology() {
    static const NumaTopology topology = NumaTopology::OfMachine();
    return topology;
  }

  const cluster::Options options;
  const std::unique_ptr<cluster::PeerNetwork> network;
  const StagingGeometry staging;
  engine::HostEngine host{1, [] {}, Topology()};
  NoGpus gpus;
  VirtualTransport transport;
  queue::Queue queue{{host, gpus},
                     staging,
                     [](const auto&) {},
                     std::bind_front(&cluster::Cluster::OnGroupFormed, &cluster)};
  cluster::Cluster cluster{{options, *network, queue, transport, [] {},
                            [this](const auto&, const auto& done) { done(options.node_name); },
                            [](uint32_t, std::string_view) {}}};
  bool acted = false;   // One of its processes has called it.
  Time alarm = kNever;  // The earliest time for which it has asked to be woken.
};

SimulatedJob::SimulatedJob(const Options& options)
    : options_(options),
      fabric_{{options.nodes, options.costs, std::bind_front(&SimulatedJob::Settle, this)},
              std::vector<Sockets>(options.nodes)} {
  for (int node = 0; node < options.nodes; ++node)
    daemons_.push_back(std::make_unique<Daemon>(fabric_, node, options));
  for (int id = 0; id < options.nodes * options.ranks_per_node; ++id)
    processes_.push_back({id, id / options.ranks_per_node, nullptr, nullptr});
  server_ = daemons_[0]->cluster.RegisterTicket(kSecret, 0, {});
}

SimulatedJob::~SimulatedJob() = default;

void SimulatedJob::Settle(int node) {
  const std::span local =
      std::span(processes_)
          .subspan(size_t{1} * node * options_.ranks_per_node, options_.ranks_per_node);
  for (bool active = true; active && !Crashed(node);) {
    Daemon& daemon = *daemons_[node];
    const Time now = network().ClockOf(node);
    active = now >= daemon.cluster.next_tick();
    if (active) daemon.cluster.Tick(now);
    active |= daemon.transport.Advance();
    active |= daemon.queue.PrepareToSleep(network().ClockOf(node));
    active |= daemon.host.Help();
    for (Process& process : local) {
      if (process.rank) NoteGeneration(process, *process.rank);
      if (program && !process.gone) program(process);
    }
    active |= std::exchange(daemon.acted, false);
  }
  if (Crashed(node)) return;
  Daemon& daemon = *daemons_[node];
  const Time next = std::min(
      {daemon.cluster.next_tick(), daemon.queue.NextDeadline(), daemon.transport.NextDeadline()});
  if (next >= daemon.alarm) return;
  network().At(daemon.alarm = next, node, [this, node, next] {
    if (!Crashed(node) && daemons_[node]->alarm == next) daemons_[node]->alarm = kNever;
  });
}

void SimulatedJob::NoteGeneration(const Process& process, const VirtualRank& rank) {
  if (rank.assignment.generation == 0 || rank.completed != 0) return;
  Generation& generation = generations_[rank.lineage.epoch];
  if (generation.processes.insert(process.id).second)
    generation.total_weight += VirtualRank::WeightOf(process.id);
}

std::unique_ptr<VirtualRank> SimulatedJob::CreateRank(const Process& process) {
  const auto total_weight = [this](const VirtualRank& rank) {
    Generation& generation = generations_.at(rank.lineage.epoch);
    generation.has_run = true;
    return generation.total_weight;
  };
  return std::make_unique<VirtualRank>(
      process.id, total_weight, [this, node = process.node] { return network().ClockOf(node); });
}

JoinRequest SimulatedJob::RequestOf(const Process& process, int rank, int world_size) const {
  using Kind = RendezvousAddress::Kind;
  JoinRequest join = {kSecret,          "job", "world", rank, world_size, kOperationTimeout,
                      1000 + process.id};
  join.client = process.id + 1;
  join.rendezvous = {process.node == 0 ? Kind::kHere : Kind::kElsewhere,
                     RendezvousAddress::NodeSpan::kSeveralNodes, server_};
  join.min_epoch = EpochNow();
  return join;
}

void SimulatedJob::Join(Process& process) {
  Daemon& daemon = *daemons_[process.node];
  daemon.acted = true;
  process.rank = CreateRank(process);
  daemon.cluster.Add(RequestOf(process, process.id, static_cast<int>(processes_.size())),
                     *process.rank, nullptr, network().ClockOf(process.node));
}

// It brings along what the library would.
void SimulatedJob::Rejoin(Process& process, Milliseconds timeout) {
  Daemon& daemon = *daemons_[process.node];
  daemon.acted = true;
  VirtualRank& earlier = *process.rank;
  const auto [rank, world_size, generation] = earlier.assignment;
  JoinRequest join = RequestOf(process, rank, world_size);
  join.rendezvous.standbys = earlier.standbys;
  join.rejoin = {generation, /*shrink=*/true, {}, timeout, earlier.lineage, rank};
  if (earlier.completed != 0) join.rejoin->lineage.dropped = 0;
  if (earlier.failure && IsLoss(earlier.failure->code()))
    join.rejoin->lost = RangesOf(earlier.failure->ranks().Listed());
  auto next = CreateRank(process);
  daemon.cluster.Add(join, *next, &earlier, network().ClockOf(process.node));
  process.next = std::move(next);
}

void SimulatedJob::FinishRejoin(Process& process) {
  if (process.next->assignment.generation != 0) {
    process.rank.swap(process.next);
    NoteGeneration(process, *process.rank);
  }
  daemons_[process.node]->acted = true;
  daemons_[process.node]->cluster.Remove(*process.next, kLeftGroup,
                                         network().ClockOf(process.node));
  process.next.reset();
}

void SimulatedJob::Submit(Process& process, const Workload& workload) {
  NoteGeneration(process, *process.rank);
  process.rank->Submit(workload);
  daemons_[process.node]->acted = true;
  daemons_[process.node]->cluster.Wake(*process.rank, network().ClockOf(process.node));
}

void SimulatedJob::Exit(Process& process, const Departure& departure) {
  if (std::exchange(process.gone, true)) return;
  Daemon& daemon = *daemons_[process.node];
  daemon.acted = true;
  for (const auto* rank : {&process.next, &process.rank}) {
    if (*rank) daemon.cluster.Remove(**rank, departure, network().ClockOf(process.node));
  }
  const auto first_node = std::span(processes_).first(options_.ranks_per_node);
  if (process.node == 0 && std::ranges::all_of(first_node, &Process::gone) &&
      std::exchange(holds_ticket_, false)) {
    daemon.cluster.ReleaseTicket(kSecret);
  }
}

void SimulatedJob::Crash(int node) {
  daemons_[node].reset();
  for (int index = 0; index < options_.ranks_per_node; ++index)
    processes_[(node * options_.ranks_per_node) + index].gone = true;
}

bool SimulatedJob::Idle() const {
  return std::ranges::all_of(daemons_, [](const std::unique_ptr<Daemon>& daemon) {
    return !daemon || (!daemon->cluster.connected() && daemon->queue.Status().jobs.empty());
  });
}

size_t SimulatedJob::CountDiagnoses(int node) {
  std::optional<size_t> count;
  network().At({}, node, [&] {
    daemons_[node]->cluster.CollectDiagnoses(kSecret, [&](const std::vector<std::string>& all) {
      count = std::set(all.begin(), all.end()).size();
    });
  });
  network().RunUntil([&] { return count.has_value(); }, network().now() + kPhaseLimit);
  return count.value_or(0);
}

Time SimulatedJob::RunPhase(const std::function<bool(Process&, bool)>& step,
                            bool failures_expected) {
  enum class State : uint8_t { kNew, kBegun, kDone };
  std::vector<State> states(processes_.size());
  auto left = std::ranges::count(processes_, false, &Process::gone);
  Time last = network().now();
  program = [&](Process& process) {
    State& state = states[process.id];
    if (state == State::kDone) return;
    const bool done = step(process, std::exchange(state, State::kBegun) == State::kNew);
    const VirtualRank& rank = process.next ? *process.next : *process.rank;
    if (rank.failure && !failures_expected) throw std::logic_error(rank.failure->message());
    if (!done) return;
    state = State::kDone;
    last = std::max(last, rank.last_event);
    --left;
  };
  for (int node = 0; node < options_.nodes; ++node) network().At({}, node, [] {});
  const bool finished = network().RunUntil([&] { return left == 0; }, last + kPhaseLimit);
  program = nullptr;
  if (!finished) throw std::logic_error(fmt::format("{} processes hang", left));
  // The next phase begins with all cores idle.
  for (Time busy = std::max(last, network().now()) + Microseconds(1); busy > network().now();) {
    network().RunUntil([] { return false; }, busy + Milliseconds(20));
    for (int node = 0; node < options_.nodes; ++node)
      busy = std::max(busy, network().ClockOf(node));
  }
  return last;
}

Clock::duration SimulatedJob::JoinAll() {
  const Time start = network().now();
  const auto step = [this](Process& process, bool first) {
    if (first) Join(process);
    return process.rank->assignment.generation != 0;
  };
  return RunPhase(step) - start;
}

Clock::duration SimulatedJob::ShrinkAll() {
  const Time start = network().now();
  const auto step = [this](Process& process, bool first) {
    if (first) Rejoin(process, kOperationTimeout);
    if (process.next->assignment.generation == 0) return false;
    FinishRejoin(process);
    return true;
  };
  return RunPhase(step) - start;
}

Clock::duration SimulatedJob::RunAll(const Workload& workload, int count, int in_flight) {
  const Time start = network().now();
  std::vector<int> unsubmitted(processes_.size(), count);
  const auto step = [&](Process& process, bool /*first*/) {
    int& left = unsubmitted[process.id];
    for (; left != 0 && std::cmp_less(process.rank->unfinished(), in_flight); --left)
      Submit(process, workload);
    return process.rank->unfinished() == 0;
  };
  return RunPhase(step) - start;
}

Time SimulatedJob::AwaitFailures() {
  return RunPhase([](Process& process, bool) { return process.rank->failure.has_value(); },
                  /*failures_expected=*/true);
}

}  // namespace gradbus::scale
