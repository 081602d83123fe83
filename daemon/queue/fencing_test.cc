// Plays every order of rejoins, replacements and restarts of the daemon, and checks in each that a
// rank which the group has gone on without never gets back in, and keeps nobody else out.
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "daemon/queue/fakes.h"
#include "daemon/queue/queue.h"

namespace gradbus::queue {
namespace {

constexpr Milliseconds kJoinTimeout{10'000};

// Events are written as a letter and a process. The processes a, b and c begin as ranks 0, 1 and 2,
// and A, B and C may replace them.
//   j joins    r rejoins    k rejoins to shrink    l leaves and exits
//   R the daemon restarts   T the deadline passes
class Job {
 public:
  explicit Job(int ranks) : ranks_(ranks) {
    Restart();
    for (int rank = 0; rank < ranks; ++rank) Apply(fmt::format("j{:c}", 'a' + rank));
  }

  void Apply(std::string_view event) {
    now_ += event == "T" ? kJoinTimeout : Milliseconds(1);
    if (event == "R") Restart();
    if (event.size() == 2) ApplyToProcess(event[0], event[1]);
    while (queue_->PrepareToSleep(now_)) {
    }
    for (auto& [name, process] : processes_) Adopt(process);
  }

  // Has the stale processes try first, and then those of the latest generation, which must succeed.
  // Returns the names of those.
  std::string Conclude() {
    Apply("T");
    std::string stale;
    std::string latest;
    for (const auto& [name, process] : processes_) {
      if (process.current != nullptr)
        (process.current->lineage.epoch == latest_ ? latest : stale) += name;
    }
    const uint64_t before = latest_;
    for (const char name : stale + latest) Apply(fmt::format("r{}", name));
    for (const char name : latest) {
      const FakeRank& rank = *processes_[name].current;
      if (std::ssize(latest) == rank.assignment.world_size && rank.lineage.epoch == before)
        throw std::logic_error("the latest ranks were kept out");
    }
    return latest;
  }

 private:
  struct Process {
    FakeRank* current = nullptr;
    FakeRank* next = nullptr;
  };

  void Restart() {
    for (FakeRank& channel : channels_) {
      if (channel.failure.empty()) channel.failure = "the daemon has exited";
    }
    queue_ =
        std::make_unique<Queue>(engine::Engines{engine_, engine_}, kStaging, [](const auto&...) {});
  }

  void ApplyToProcess(char action, char name) {
    Process& process = processes_[name];
    if (action == 'l') {
      for (FakeRank** channel : {&process.next, &process.current}) Leave(*channel);
      return;
    }
    JoinRequest join = {"secret", "job", "g", (name | ' ') - 'a', ranks_, kJoinTimeout, name};
    join.min_epoch = now_.time_since_epoch().count();
    if (action != 'j') {
      const FakeRank* earlier = process.current;
      if (earlier == nullptr || process.next != nullptr || earlier->evicted_by != 0) return;
      join.rank = earlier->assignment.rank;
      join.world_size = earlier->assignment.world_size;
      join.rejoin = earlier->Rejoin(action == 'k', kJoinTimeout);
    }
    try {
      FakeRank& channel = channels_.emplace_back();
      queue_->Add(join, channel, process.current, now_);
      process.next = &channel;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it stays where it was.
    }
  }

  void Adopt(Process& process) {
    const FakeRank* next = process.next;
    if (next == nullptr) return;
    if (next->fences == 0) {
      if (!next->failure.empty()) Leave(process.next);
      return;
    }
    if (next->lineage.epoch < latest_) throw std::logic_error("the epoch went back");
    if (next->lineage.epoch != latest_) previous_ = std::exchange(latest_, next->lineage.epoch);
    if (process.current != nullptr && process.current->lineage.epoch != previous_)
      throw std::logic_error("a stale rank got back in");
    Leave(process.current);
    process.current = std::exchange(process.next, nullptr);
  }

  void Leave(FakeRank*& channel) {
    if (channel != nullptr) queue_->Remove(*std::exchange(channel, nullptr), kLeft, now_);
  }

  const int ranks_;
  Time now_;
  FakeEngine engine_;
  std::list<FakeRank> channels_;
  std::map<char, Process> processes_;
  uint64_t latest_ = 0;  // The epochs of the last two generations.
  uint64_t previous_ = 0;
  std::unique_ptr<Queue> queue_;
};

using Events = std::vector<std::string_view>;
using Outcomes = std::set<std::string>;

// Returns the processes that remain of the latest generation, for each order.
Outcomes ExploreFencing(int ranks, const Events& first, Events events) {
  Outcomes outcomes;
  std::ranges::sort(events);
  do {
    try {
      Job job(ranks);
      for (const std::string_view event : first) job.Apply(event);
      for (const std::string_view event : events) job.Apply(event);
      outcomes.insert(job.Conclude());
    } catch (const std::logic_error& violation) {
      ADD_FAILURE() << fmt::format("{} in {}", violation.what(), events);
      return {};
    }
  } while (std::ranges::next_permutation(events).found);
  return outcomes;
}

TEST(FencingTest, AReplacedRankStaysOutWhateverTheDaemonForgets) {
  EXPECT_EQ(ExploreFencing(2, {}, {"ra", "ra", "jB", "rB", "rb", "R", "R", "T"}),
            Outcomes({"ab", "Ba"}));
}

TEST(FencingTest, TwoReplacedRanksDoNotOutvoteTheRest) {
  EXPECT_EQ(ExploreFencing(3, {"ra", "jB", "jC"}, {"kb", "kc", "ra", "rB", "rC", "R", "T"}),
            Outcomes({"BCa"}));
}

TEST(FencingTest, ADroppedRankFormsNoGroupOnceTheOthersHaveFinished) {
  EXPECT_EQ(ExploreFencing(3, {"ka", "kb", "T"}, {"la", "lb", "kc", "kc", "R", "T", "T"}),
            Outcomes({""}));
}

TEST(FencingTest, ARankThatNoDaemonCouldTellIsFencedByTheOthers) {
  EXPECT_EQ(ExploreFencing(3, {"R", "ka", "kb", "T"}, {"ra", "rb", "rc", "kc", "R", "T", "T"}),
            Outcomes({"ab"}));
}

TEST(FencingTest, ANewLaunchGoesBeforeALaterGenerationOfTheOldOne) {
  EXPECT_EQ(ExploreFencing(2, {"ra", "rb", "ra", "rb", "la", "R", "jA", "jB"},
                           {"rb", "kb", "rA", "rB", "R", "R", "T"}),
            Outcomes({"AB"}));
}

TEST(FencingTest, ALaunchMayStartAllRanksAnewAtAnyTime) {
  EXPECT_EQ(ExploreFencing(2, {"ra", "rb"}, {"la", "lb", "jA", "jB", "rA", "rB", "R"}),
            Outcomes({"", "AB"}));
}

}  // namespace
}  // namespace gradbus::queue
