// Plays every order of a set of events on a fresh queue, with the clock and the engine moved by
// hand, and checks in each that every fence ends exactly once.
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "daemon/queue/fakes.h"
#include "daemon/queue/queue.h"

namespace gradbus::queue {
namespace {

constexpr Milliseconds kTimeout{10'000};

// A rank in one generation. It throws as soon as the queue treats it wrongly.
class CheckedRank final : public FakeRank {
 public:
  explicit CheckedRank(const FakeEngine& engine) : engine_(engine) {}

  // `steps` of 0 stands for an invalid descriptor.
  void Queue(uint64_t steps) {
    sizes_.push_back(steps);
    rang = asleep;
  }
  int submitted() const { return 1 + static_cast<int>(sizes_.size()); }
  void Depart() {
    CheckIdle();
    gone = true;
  }

  void Admit(const RankAssignment& given, const Lineage& its_lineage) override {
    CheckLive();
    Require(fences == 0, "a join completed twice");
    FakeRank::Admit(given, its_lineage);
  }
  const Request* Next() override {
    CheckLive();
    Require(fences != 0 && !request, "an operation was taken out of turn");
    if (fences == submitted()) return nullptr;
    if (sizes_[fences - 1] == 0) Throw(ErrorCode::kInvalidArgument, "garbage");
    Submit(sizes_[fences - 1]);
    rang = false;
    return FakeRank::Next();
  }
  bool Begin(size_t /*ahead*/) override {
    CheckLive();
    return true;
  }
  void Complete(const OpResult& result) override {
    CheckLive();
    CheckIdle();
    Require(request.has_value(), "a fence completed twice, or before its operation");
    FakeRank::Complete(result);
  }
  void Fail(const Error& error) override {
    CheckLive();
    CheckIdle();
    FakeRank::Fail(error);
    code = error.code();
  }

  static void Require(bool condition, const char* otherwise) {
    if (!condition) throw std::logic_error(otherwise);
  }

  bool added = false;
  bool gone = false;
  ErrorCode code = ErrorCode::kOk;

 private:
  void CheckLive() const {
    Require(!gone, "a port was used after its rank had gone");
    Require(failure.empty(), "a port was used after it had failed");
  }
  void CheckIdle() const {
    Require(!request || std::ranges::count(engine_.writing, &*request) == 0,
            "a fence ended while the engine was writing");
  }

  const FakeEngine& engine_;
  std::vector<uint64_t> sizes_;
};

// Events are written as a letter and a rank:
//   j joins       s submits        m submits another size   g submits garbage   a aborts
//   d dies        r rejoins        k rejoins to shrink      n a new process joins in its place
//   T the deadline passes          E the engine finishes    X the engine fails
class World {
 public:
  // The queue either has its turns after each event, or only sees several at once.
  World(int ranks, bool eager) : ranks_(ranks), eager_(eager) { engine_.stalled = true; }

  void Apply(std::string_view event) {
    if (event.size() == 2) {
      ApplyToRank(event[0], event[1] - '0');
    } else if (event == "T") {
      now_ += kTimeout;
      Turn();
    } else {
      Run(event == "E" ? engine_.stalled : engine_.broken);
    }
    if (eager_) Turn();
  }

  // Lets everything run out, checks how it ended, and returns the codes that ranks heard.
  std::set<ErrorCode> Conclude() {
    engine_.stalled = false;
    for (int round = 0; round < 2; ++round) {
      Turn();
      now_ += kTimeout;
    }
    Turn();
    std::set<ErrorCode> codes;
    std::map<uint32_t, const CheckedRank*> generations;
    for (const CheckedRank& port : ports_) {
      if (!port.added || port.gone) continue;
      codes.insert(port.code);
      CheckedRank::Require(!port.failure.empty() || port.fences == port.submitted(),
                           "a fence never ended");
      if (port.fences == 0) continue;
      const CheckedRank* peer =
          generations.emplace(port.assignment.generation, &port).first->second;
      CheckedRank::Require(peer->fences == port.fences && peer->failure == port.failure,
                           "the ranks of a generation heard different things");
    }
    for (CheckedRank& port : ports_) Remove(port, kLeft);
    CheckedRank::Require(queue_.Status().jobs.empty() && engine_.writing.empty(),
                         "something is left");
    return codes;
  }

 private:
  void Run(bool& flag) {
    flag = !flag;
    Turn();
    flag = !flag;
  }

  void ApplyToRank(char action, int rank) {
    CheckedRank* port = current_.at(rank);
    if (action == 'j' || action == 'n') return Add(rank, nullptr, std::nullopt);
    if (port == nullptr || port->gone) return;
    if (action == 'd') {
      for (CheckedRank* own : owned_.at(rank)) Remove(*own, kDied);
    } else if (action == 'a') {
      queue_.Abort(*port, {"no"}, now_);
    } else if (action == 'r' || action == 'k') {
      if (port->fences != 0) Add(rank, port, port->Rejoin(action == 'k', kTimeout));
    } else {
      port->Queue(std::string_view("gsm").find(action));
    }
  }

  void Add(int rank, CheckedRank* earlier, const std::optional<RejoinInfo>& rejoin) {
    CheckedRank& port = ports_.emplace_back(engine_);
    JoinRequest join = {"secret", "job", "g", rank, ranks_, kTimeout};
    join.rejoin = rejoin;
    try {
      queue_.Add(join, port, earlier, now_);
    } catch (const Error&) {
      return CheckedRank::Require(port.fences == 0 && port.failure.empty(),
                                  "a refused join ended twice");
    }
    port.added = true;
    current_.at(rank) = &port;
    owned_.at(rank).push_back(&port);
  }

  void Remove(CheckedRank& port, const Departure& departure) {
    if (!port.added || port.gone) return;
    queue_.Remove(port, departure, now_);
    port.Depart();
  }

  // Ends asleep, so that a lost wake-up shows as a fence that never ends.
  void Turn() {
    for (CheckedRank& port : ports_) {
      if (port.TakeRing() && !port.gone) queue_.Wake(port, now_);
    }
    while (queue_.PrepareToSleep(now_)) {
    }
  }

  const int ranks_;
  const bool eager_;
  Time now_;
  FakeEngine engine_;
  std::list<CheckedRank> ports_;
  std::array<CheckedRank*, 3> current_{};
  std::array<std::vector<CheckedRank*>, 3> owned_;
  Queue queue_{{engine_, engine_}, kStaging, [](const auto&...) {}};
};

using Events = std::vector<std::string_view>;

// Returns every code that any order gave.
std::set<ErrorCode> Explore(int ranks, const Events& first, Events events) {
  std::set<ErrorCode> codes;
  std::ranges::sort(events);
  do {
    for (const bool eager : {true, false}) {
      try {
        World world(ranks, eager);
        for (const std::string_view event : first) world.Apply(event);
        for (const std::string_view event : events) world.Apply(event);
        codes.merge(world.Conclude());
      } catch (const std::logic_error& violation) {
        ADD_FAILURE() << fmt::format("{} in {}, eager: {}", violation.what(), events, eager);
        return {};
      }
    }
  } while (std::ranges::next_permutation(events).found);
  return codes;
}

using enum ErrorCode;

TEST(OrdersTest, OfJoinsADeathAndTheDeadline) {
  EXPECT_EQ(Explore(3, {}, {"j0", "j1", "j2", "d2", "n2", "T"}),
            std::set({kOk, kMismatch, kRankLost, kDeadlineExceeded}));
}

TEST(OrdersTest, OfArrivalsADeathTheDeadlineAndTheEngine) {
  EXPECT_EQ(Explore(3, {"j0", "j1", "j2"}, {"s0", "s1", "s2", "d1", "a0", "T", "E"}),
            std::set({kRankLost, kDeadlineExceeded, kAborted}));
}

TEST(OrdersTest, OfTwoQueuedOperationsAndAnEngineThatMayFail) {
  EXPECT_EQ(Explore(2, {"j0", "j1"}, {"s0", "s0", "s1", "s1", "T", "E", "E", "X"}),
            std::set({kOk, kDeadlineExceeded, kGpuFailed}));
}

TEST(OrdersTest, OfAMismatchAndGarbage) {
  EXPECT_EQ(Explore(2, {"j0", "j1"}, {"s0", "s0", "s1", "m1", "g1", "T", "E"}),
            std::set({kInvalidArgument, kMismatch, kDeadlineExceeded}));
}

TEST(OrdersTest, OfReplacingARankWhileAnOperationRuns) {
  EXPECT_EQ(Explore(2, {"j0", "j1", "s0", "s1"}, {"d1", "r0", "n1", "s0", "s1", "T", "E"}),
            std::set({kOk, kRankLost, kDeadlineExceeded, kAborted}));
}

TEST(OrdersTest, OfShrinkingWhileAnotherRankDies) {
  EXPECT_EQ(
      Explore(3, {"j0", "j1", "j2", "s0", "s1", "s2"}, {"d2", "k0", "k1", "d1", "s0", "T", "E"}),
      std::set({kOk, kRankLost, kDeadlineExceeded, kAborted}));
}

}  // namespace
}  // namespace gradbus::queue
