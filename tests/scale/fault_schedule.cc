#include "tests/scale/fault_schedule.h"

#include <algorithm>
#include <array>
#include <random>
#include <stdexcept>

#include "tests/scale/simulated_job.h"

namespace gradbus::scale {
namespace {

using Process = SimulatedJob::Process;

constexpr Milliseconds kPeerTimeout{2000};
constexpr Milliseconds kRejoinTimeout{8000};
constexpr Milliseconds kStepTime{300};
constexpr uint64_t kOperations = 6;
constexpr int kMaxFailedRejoins = 2;
constexpr std::chrono::minutes kHangTime{10};

class FaultSchedule {
 public:
  FaultSchedule(uint64_t seed, int nodes)
      : random_(seed),
        nodes_(nodes),
        job_({nodes, 1 + Draw(2), 4096, kPeerTimeout}),
        states_(job_.processes().size()),
        // It takes the handshake, or several steps of the pipeline.
        workload_{OpKind::kAllReduce, Draw(2) == 0 && nodes < 100 ? 2500U : 16U} {}

  ScheduleOutcome Run() {
    VirtualNetwork& network = job_.network();
    job_.JoinAll();
    const Time start = network.now();
    job_.program = std::bind_front(&FaultSchedule::Step, this);
    for (int node = 0; node < nodes_; ++node) network.At(start, node, [] {});
    // A fault often follows another closely, or about when that is noticed.
    Time when = start + Microseconds(Draw(1'000'000));
    for (int faults = 1 + Draw(3); faults != 0; --faults) {
      AddFault(when);
      constexpr std::array kGaps = {0, 300'000, 1'600'000, 4'000'000};
      when += Microseconds(kGaps.at(Draw(3)) + Draw(Draw(1) == 0 ? 2000 : 400'000));
    }
    network.RunUntil([&] { return network.quiet(); }, start + kHangTime);
    const auto left = std::ranges::count(job_.processes(), false, &Process::gone);
    if (left != 0) throw std::logic_error(fmt::format("{} processes hang", left));
    if (!network.quiet() || !job_.Idle()) throw std::logic_error("a daemon never becomes idle");
    return {CheckGenerations(), finished_};
  }

 private:
  struct State {
    Time next_step;
    int failed_rejoins = 0;
    Clock::duration delay{};  // What it adds to each step.
  };

  // From 0 to `most`.
  int Draw(int most) { return static_cast<int>(random_() % (most + 1)); }
  // The server, its standbys and its children have the lowest numbers.
  int DrawNode() { return Draw(Draw(1) == 0 ? std::min(nodes_ - 1, 20) : nodes_ - 1); }

  void AddFault(Time when) {
    VirtualNetwork& network = job_.network();
    const int node = DrawNode();
    const size_t process = node * job_.processes().size() / nodes_;
    switch (Draw(5)) {
      case 0:
        return network.At(when, node, [this, node] { job_.Crash(node); });
      case 1:
        return network.At(when, node,
                          [this, process] { job_.Exit(job_.processes()[process], kVanished); });
      case 2:
        return network.At(when, node, [this, node, process, stalls = Draw(1) == 0] {
          job_.network().SlowDown(node, 50);
          states_[process].delay = stalls ? Milliseconds(40'000) : Milliseconds(500);
        });
      default:
        return AddPartition(when, node);
    }
  }

  // Cuts off one node, a run of nodes, or about half of them. The links may be mended later.
  void AddPartition(Time when, int node) {
    std::vector<int> cut = {node};
    const int kind = Draw(2);
    const int run = Draw(nodes_ / 2);
    for (int other = 0; other < nodes_ && kind != 0; ++other) {
      if (kind == 1 ? other > node && other < node + run : Draw(1) == 0) cut.push_back(other);
    }
    VirtualNetwork& network = job_.network();
    network.At(when, 0, [&network, cut, side = ++sides_] {
      for (const int each : cut) network.SetSide(each, side);
    });
    if (Draw(2) != 0)
      network.At(when + Milliseconds(Draw(12'000)), 0, [&network] { network.Heal(); });
  }

  void Step(Process& process) {
    State& state = states_[process.id];
    const Time now = job_.network().ClockOf(process.node);
    if (now < state.next_step) return;
    if (process.next) {
      if (process.next->assignment.generation == 0 && !process.next->failure) return;
      state.failed_rejoins += process.next->assignment.generation == 0 ? 1 : 0;
      job_.FinishRejoin(process);
    }
    const VirtualRank& rank = *process.rank;
    if (rank.completed == kOperations) {
      ++finished_;
      job_.Exit(process, kLeftGroup);
    } else if (rank.failure) {
      Recover(process, state);
    } else if (rank.unfinished() == 0) {
      // Two at a time, so that one agrees while the other runs.
      job_.Submit(process, workload_);
      job_.Submit(process, workload_);
      state.next_step = now + kStepTime + state.delay;
      job_.network().At(state.next_step, process.node, [] {});
    }
  }

  void Recover(Process& process, const State& state) try {
    if (process.rank->evicted || state.failed_rejoins >= kMaxFailedRejoins)
      return job_.Exit(process, kLeftGroup);
    job_.Rejoin(process, kRejoinTimeout);
  } catch (const Error&) {
    job_.Exit(process, kLeftGroup);
  }

  int CheckGenerations() const {
    const std::set<int>* before = nullptr;
    int count = 0;
    for (const auto& [epoch, generation] : job_.generations()) {
      if (!generation.has_run) continue;
      if (before != nullptr && !std::ranges::includes(*before, generation.processes))
        throw std::logic_error("the group has split");
      before = &generation.processes;
      ++count;
    }
    return count;
  }

  std::mt19937_64 random_;
  const int nodes_;
  SimulatedJob job_;
  std::vector<State> states_;
  const Workload workload_;
  int sides_ = 0;
  int finished_ = 0;
};

}  // namespace

ScheduleOutcome RunFaultSchedule(uint64_t seed, int nodes) {
  return FaultSchedule(seed, nodes).Run();
}

int NodesOfSchedule(uint64_t seed) {
  std::mt19937_64 random(~seed);
  return static_cast<int>(seed % 16 == 0 ? 290 + (random() % 100) : 2 + (random() % 70));
}

}  // namespace gradbus::scale
