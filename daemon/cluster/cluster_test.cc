// Three nodes' clusters and queues in one process, with the network and the clock moved by hand.
#include "daemon/cluster/cluster.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <list>

#include "daemon/cluster/fakes.h"
#include "daemon/queue/fakes.h"

namespace gradbus::cluster {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using queue::FakeRank;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::HasSubstr;
using testing::UnorderedElementsAre;

constexpr Milliseconds kPeerTimeout = 5s;

struct Node {
  Node(FakeWorld& world, FakeTransport::Starts& started, const std::string& name, int number)
      : options{.daemon = static_cast<uint64_t>(number),
                .node_name = name,
                .interface = NetworkInterface{"eth0", {fmt::format("10.0.0.{}", number)}},
                .port = std::nullopt,
                .timeout = kPeerTimeout,
                .tls = std::nullopt},
        network(world, fmt::format("10.0.0.{}", number), kPeerTimeout),
        transport(started) {}

  Options options;
  FakeNetwork network;
  FakeTransport transport;
  queue::FakeEngine engine;
  queue::Queue queue{{engine, engine},
                     queue::kStaging,
                     [](const auto&) {},
                     std::bind_front(&Cluster::OnGroupFormed, &cluster)};
  Cluster cluster{{options, network, queue, transport, [] {},
                   [this](const auto&, const auto& done) { done(options.node_name); },
                   [](uint32_t, std::string_view line) {
                     EXPECT_THAT(line, HasSubstr("meets at a standby"));
                   }}};
};

struct ThreeNodes {
  JoinRequest Request(const Node& node, int rank, int world_size) const {
    JoinRequest join = {"secret", "job", "g", rank, world_size, 2s, 100 + rank};
    join.rendezvous = {
        &node == &a ? RendezvousAddress::Kind::kHere : RendezvousAddress::Kind::kElsewhere,
        RendezvousAddress::NodeSpan::kSeveralNodes, server};
    return join;
  }
  void Join(Node& node, int rank, int world_size = 3) {
    node.cluster.Add(Request(node, rank, world_size), ranks.at(rank), nullptr, world.now);
  }
  void JoinAll() {
    for (int rank = 0; rank < 3; ++rank) Join(*nodes.at(rank), rank);
    Pass(10ms);
  }
  void Submit(int rank) {
    ranks.at(rank).Submit(1);
    for (Node* node : nodes) node->cluster.Wake(ranks.at(rank), world.now);
  }
  // Runs every node until nothing more happens. It ticks a cluster only when that asks for it.
  void Settle() {
    for (bool active = true; active || !world.in_transit.empty();) {
      active = false;
      for (const auto& arrive : std::exchange(world.in_transit, {})) arrive();
      for (Node* node : nodes) {
        if (world.now >= node->cluster.next_tick()) {
          node->cluster.Tick(world.now);
          active = true;
        }
        active |= node->queue.PrepareToSleep(world.now);
      }
    }
  }
  void Pass(Milliseconds time = {}, Milliseconds step = 1ms) {
    Settle();
    for (const Time end = world.now + time; world.now < end; Settle()) world.now += step;
  }

  FakeWorld world;
  FakeTransport::Starts started;
  std::array<FakeRank, 4> ranks;
  std::array<FakeRank, 3> next_ranks;
  Node a{world, started, "a", 1};
  Node b{world, started, "b", 2};
  Node c{world, started, "c", 3};
  std::array<Node*, 3> nodes = {&a, &b, &c};
  NetAddress server = a.cluster.RegisterTicket("secret", 0, {});
};

// NOLINTNEXTLINE(misc-multiple-inheritance): the second base is only data.
class ClusterTest : public testing::Test, protected ThreeNodes {
 protected:
  void Rejoin(int rank, bool shrink) {
    JoinRequest join = Request(*nodes.at(rank), rank, 3);
    join.rejoin = ranks.at(rank).Rejoin(shrink, 20s, OnlyRank(rank == 0 ? 1 : 0));
    nodes.at(rank)->cluster.Add(join, next_ranks.at(rank), &ranks.at(rank), world.now);
  }
  // Has a rank on node c join with a wrong secret, and returns its error once it has given up.
  std::string FailureOfStranger(int rank, int world_size) {
    JoinRequest stranger = Request(c, rank, world_size);
    stranger.secret = "a guess";
    stranger.timeout = 500ms;
    c.cluster.Add(stranger, next_ranks.at(rank), nullptr, world.now);
    Pass(stranger.timeout);
    return next_ranks.at(rank).failure;
  }
  void CutOffTheServer() {
    JoinAll();
    world.cut_off = {"10.0.0.1"};
    Pass(kPeerTimeout, 10ms);
  }
};

TEST_F(ClusterTest, AGroupFormsRunsAndLeavesNothingBehind) {
  JoinAll();
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_THAT(ranks.at(rank).assignment, FieldsAre(rank, 3, 1));
    EXPECT_THAT(nodes.at(rank)->transport.connected,
                ElementsAre("10.0.0.1", "10.0.0.2", "10.0.0.3"));
    Submit(rank);
  }
  Pass();
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(ranks.at(rank).fences, 2);
    nodes.at(rank)->cluster.Remove(ranks.at(rank), kLeftGroup, world.now);
  }
  a.cluster.ReleaseTicket("secret");
  Pass(1s);
  for (const Node* node : nodes) {
    EXPECT_FALSE(node->cluster.connected());
    EXPECT_EQ(node->cluster.next_tick(), kNever);
    EXPECT_EQ(node->transport.open, 0);
    EXPECT_TRUE(node->queue.Status().jobs.empty());
  }
  EXPECT_TRUE(world.listening.empty());
}

TEST_F(ClusterTest, AJobOnOneNodeOpensNoPort) {
  Join(a, 0, 2);
  Join(a, 1, 2);
  Pass(1s);
  EXPECT_EQ(ranks[0].fences, 1);
  EXPECT_TRUE(world.listening.empty());
}

TEST_F(ClusterTest, AClientRetriesUntilTheServerListens) {
  Join(b, 1, 2);
  Pass(1s);
  Join(a, 0, 2);
  Pass(100ms);
  EXPECT_THAT(ranks[1].assignment, FieldsAre(1, 2, 1));
}

TEST_F(ClusterTest, AClientGivesUpOnAServerThatNeverListens) {
  Join(b, 1, 2);
  Pass(1999ms);
  EXPECT_EQ(ranks[1].failure, "");
  Pass(1ms);
  EXPECT_THAT(ranks[1].failure, HasSubstr("cannot reach the job's first daemon at 10.0.0.1:7000"));
}

TEST_F(ClusterTest, ANodeWithoutTheSecretLearnsNothingAndFailsNobody) {
  Join(a, 0, 2);
  EXPECT_THAT(FailureOfStranger(1, 2), HasSubstr("it knows no job with this ticket"));
  Join(b, 1, 2);
  Pass(10ms);
  EXPECT_THAT(a.transport.connected, ElementsAre("10.0.0.1", "10.0.0.2"));
}

TEST_F(ClusterTest, TheSecretIsNeverSent) {
  std::string traffic;
  world.rewrite = [&](const peer::PeerMessage& message) { traffic += message.SerializeAsString(); };
  JoinAll();
  EXPECT_EQ(ranks[2].fences, 1);
  EXPECT_THAT(traffic, testing::AllOf(HasSubstr("10.0.0.2"), testing::Not(HasSubstr("secret"))));
}

TEST_F(ClusterTest, ARecordedHandshakeAdmitsNobody) {
  std::map<int, peer::PeerMessage> recorded;
  world.rewrite = [&](peer::PeerMessage& message) {
    if (message.has_hello() || message.has_proof())
      message = recorded.try_emplace(message.body_case(), message).first->second;
  };
  Join(a, 0);
  Join(b, 1);
  Pass(10ms);
  ASSERT_TRUE(b.cluster.connected());
  EXPECT_THAT(FailureOfStranger(2, 3), HasSubstr("it knows no job with this ticket"));
  EXPECT_TRUE(b.cluster.connected());
}

TEST_F(ClusterTest, AServerThatOnlyReturnsTheClientsProofGetsNoJoin) {
  peer::Proof proof;
  world.rewrite = [&](peer::PeerMessage& message) {
    EXPECT_FALSE(message.has_upward());
    if (message.has_proof()) proof = message.proof();
    if (message.has_welcome()) *message.mutable_welcome()->mutable_proof() = proof;
  };
  JoinRequest patient = Request(a, 0, 2);
  patient.timeout = 10s;
  a.cluster.Add(patient, ranks[0], nullptr, world.now);
  Join(b, 1, 2);
  Pass(2s);
  EXPECT_THAT(ranks[1].failure, HasSubstr("does not hold the job's ticket"));
}

TEST_F(ClusterTest, DaemonsOfDifferentProtocolsRefuseEachOtherAtOnce) {
  Join(a, 0);
  for (const int rank : {1, 2}) {
    world.rewrite = [rank](peer::PeerMessage& message) {
      peer::Version other;
      other.set_protocol(1000);
      other.set_release("9.9.9");
      if (rank == 1 && message.has_hello()) *message.mutable_hello()->mutable_version() = other;
      if (rank == 2 && message.has_welcome()) *message.mutable_welcome()->mutable_version() = other;
    };
    Join(*nodes.at(rank), rank);
    Pass(10ms);
    EXPECT_THAT(ranks.at(rank).failure,
                HasSubstr(fmt::format("runs gradbusd 9.9.9, which cannot work with gradbusd {}",
                                      OwnVersion().release())));
  }
  EXPECT_EQ(ranks[0].failure, "");
}

TEST_F(ClusterTest, ARemoteRankThatDoesNotFitFailsTheGroupEverywhere) {
  Join(a, 0);
  Join(b, 1);
  Pass(10ms);
  Join(c, 2, 4);
  Pass(10ms);
  for (int rank = 0; rank < 3; ++rank)
    EXPECT_THAT(ranks.at(rank).failure, HasSubstr("ranks disagree on the world size"));
}

TEST_F(ClusterTest, EveryNodeNamesTheLateRankOfAnother) {
  JoinAll();
  Submit(0);
  Submit(1);
  Pass(1999ms);
  EXPECT_EQ(ranks[1].failure, "");
  Pass(1ms);
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_THAT(ranks.at(rank).failure,
                HasSubstr("rank 2 on node \"c\" (10.0.0.3) did not arrive within 2 s"));
  }
}

TEST_F(ClusterTest, ASlowNetworkMissesNoDeadline) {
  JoinAll();
  b.transport.stalled = true;
  for (int rank = 0; rank < 3; ++rank) Submit(rank);
  Pass(6s);
  b.transport.stalled = false;
  Pass();
  EXPECT_EQ(ranks[1].failure, "");
  EXPECT_EQ(ranks[1].fences, 2);
}

TEST_F(ClusterTest, ASilentNodeIsLostWithinTheTimeoutAndItsRanksAreNotCalledLate) {
  JoinAll();
  world.cut_off = {"10.0.0.3"};
  for (int rank = 0; rank < 2; ++rank) Submit(rank);
  Pass(kPeerTimeout - 1s);
  EXPECT_EQ(ranks[1].failure, "");
  Pass(1s);
  for (int rank = 0; rank < 2; ++rank) {
    EXPECT_THAT(
        ranks.at(rank).failure,
        HasSubstr("lost rank 2 on node \"c\" (10.0.0.3): the daemon there has been silent"));
  }
  EXPECT_THAT(ranks[2].failure, HasSubstr("lost rank 0 on node \"a\""));
}

TEST_F(ClusterTest, ARankThatLeavesAfterTheLastOperationDoesNotFailItOnASlowerNode) {
  JoinAll();
  b.transport.stalled = true;
  for (int rank = 0; rank < 3; ++rank) Submit(rank);
  Pass();
  c.cluster.Remove(ranks[2], kLeftGroup, world.now);
  Pass(100ms);
  EXPECT_EQ(ranks[1].failure, "");
  EXPECT_EQ(c.transport.open, 1);
  b.transport.stalled = false;
  Pass();
  EXPECT_EQ(ranks[1].fences, 2);
  EXPECT_THAT(ranks[1].failure, HasSubstr("left the group"));
  EXPECT_EQ(c.transport.open, 0);
}

TEST_F(ClusterTest, ARankThatDiesWhileItsGroupFormsIsBlamedByItsOwnNode) {
  Join(b, 1);
  Join(b, 2);
  a.cluster.Add(Request(a, 0, 3), ranks[0], nullptr, world.now);
  world.on_group_formed = [&](const std::string&) {
    world.in_transit.emplace_back([&] { b.cluster.Remove(ranks[2], kVanished, world.now); });
  };
  Pass(10ms);
  for (int rank = 0; rank < 2; ++rank)
    EXPECT_THAT(ranks.at(rank).failure,
                HasSubstr("rank 2 (pid 102) on node \"b\" (10.0.0.2) died"));
}

TEST_F(ClusterTest, AGroupWithNoRankAtTheServerFormsAndCanBeAbortedThere) {
  JoinAll();
  a.cluster.Remove(ranks[0], kVanished, world.now);
  Pass();
  for (const int rank : {1, 2}) {
    JoinRequest join = Request(*nodes.at(rank), rank, 3);
    join.rejoin = ranks.at(rank).Rejoin(true, 1s, OnlyRank(0));
    nodes.at(rank)->cluster.Add(join, next_ranks.at(rank), &ranks.at(rank), world.now);
  }
  Pass();
  EXPECT_THAT(next_ranks[1].assignment, FieldsAre(0, 2, 2));
  EXPECT_THAT(next_ranks[2].assignment, FieldsAre(1, 2, 2));
  EXPECT_THAT(c.transport.connected, ElementsAre("10.0.0.2", "10.0.0.3"));

  a.queue.AbortJob(a.queue.JobId("secret"), "", {ErrorCode::kAborted, "an operator said so"},
                   world.now);
  Pass();
  for (const int rank : {1, 2})
    EXPECT_THAT(next_ranks.at(rank).failure, HasSubstr("an operator said so"));
}

TEST_F(ClusterTest, AMajorityShrinksAtAStandbyAndTheCutOffServerDoesNot) {
  CutOffTheServer();
  for (const int rank : {0, 2}) Rejoin(rank, /*shrink=*/true);
  Pass(1s);
  Rejoin(1, /*shrink=*/true);
  Pass(200ms);
  EXPECT_THAT(next_ranks[1].assignment, FieldsAre(0, 2, 2));
  EXPECT_THAT(next_ranks[2].assignment, FieldsAre(1, 2, 2));
  EXPECT_THAT(c.transport.connected, ElementsAre("10.0.0.2", "10.0.0.3"));
  Pass(20s, 100ms);
  EXPECT_THAT(next_ranks[0].failure,
              HasSubstr("only rank 0 came within 20 s, which is no majority"));
  EXPECT_EQ(next_ranks[1].failure, "");
}

TEST_F(ClusterTest, AStandbyHandsItsJoinsBackWhenTheServerAnswersAgain) {
  CutOffTheServer();
  for (const int rank : {0, 1, 2}) Rejoin(rank, /*shrink=*/false);
  Pass(1s);
  world.cut_off.clear();
  Pass(1200ms);
  for (const int rank : {0, 1, 2})
    EXPECT_THAT(next_ranks.at(rank).assignment, FieldsAre(rank, 3, 2));
  world.cut_off = {"10.0.0.2"};
  Pass(kPeerTimeout, 10ms);
  EXPECT_THAT(next_ranks[2].failure, HasSubstr("lost rank 1 on node \"b\""));
  EXPECT_THAT(next_ranks[1].failure, HasSubstr("lost rank 0 on node \"a\""));
}

TEST_F(ClusterTest, ARankThatMissedTheFormingOfAGenerationMayStillRejoin) {
  JoinAll();
  world.on_group_formed = [&](const std::string& host) {
    if (host == "10.0.0.3") world.cut_off = {host};
  };
  for (const int rank : {0, 1, 2}) Rejoin(rank, /*shrink=*/false);
  Pass(kPeerTimeout, 10ms);
  ASSERT_EQ(next_ranks[2].fences, 0);
  world.on_group_formed = [](const auto&) {};
  world.cut_off.clear();
  std::array<FakeRank, 2> third;
  for (const int rank : {0, 1}) {
    JoinRequest join = Request(*nodes.at(rank), rank, 3);
    join.rejoin = next_ranks.at(rank).Rejoin(false, 20s);
    nodes.at(rank)->cluster.Add(join, third.at(rank), &next_ranks.at(rank), world.now);
  }
  Pass(1200ms);
  EXPECT_THAT(next_ranks[2].assignment, FieldsAre(2, 3, 3));
  for (const int rank : {0, 1})
    nodes.at(rank)->cluster.Remove(third.at(rank), kLeftGroup, world.now);
}

// A job whose ranks shrink their group whenever they are told to, and believe all the others lost.
// Events are a node's letter, whose ranks then rejoin, or one of these:
//   1, 2, 3  only that node is cut off    F the next node to be told of a group is cut off instead
//   H        all links are mended         T the peer timeout passes
class ShrinkingJob {
 public:
  explicit ShrinkingJob(const std::string& placement) {
    for (const char node : placement) {
      Process& process = processes_.emplace_back(job_.nodes.at(node - 'a'));
      Add(process, job_.Request(*process.node, std::ssize(processes_) - 1, std::ssize(placement)));
    }
    Pass(20ms);
  }

  void Apply(char event) {
    FakeWorld& world = job_.world;
    if (event >= '1' && event <= '3') world.cut_off = {fmt::format("10.0.0.{}", event)};
    if (event == 'H') world.cut_off.clear();
    if (event == 'F') {
      world.on_group_formed = [&world, armed = true](const std::string& host) mutable {
        if (std::exchange(armed, false)) world.cut_off = {host};
      };
    }
    for (Process& process : processes_) {
      if (event < 'a' || process.node != job_.nodes.at(event - 'a') || process.next != nullptr)
        continue;
      const FakeRank& earlier = *process.current;
      if (earlier.evicted_by != 0) continue;
      const auto [rank, world_size, generation] = earlier.assignment;
      JoinRequest join = job_.Request(*process.node, rank, world_size);
      join.rejoin =
          earlier.Rejoin(true, 12s, earlier.failure.empty() ? RankSet() : OthersOf(process));
      Add(process, join);
    }
    Pass(event == 'T' ? kPeerTimeout : 20ms);
  }

  // Returns whether two generations, of which all ranks were told, have no process in common.
  bool IsSplit() const {
    std::vector<RankSet> complete;
    for (const auto& [epoch, generation] : generations_) {
      if (std::cmp_equal(generation.told.count(), generation.size))
        complete.push_back(generation.told);
    }
    return std::ranges::any_of(complete, [&](const RankSet& one) {
      return std::ranges::any_of(complete,
                                 [&](const RankSet& other) { return (one & other).none(); });
    });
  }
  bool HasShrunk() const { return generations_.rbegin()->second.size < std::ssize(processes_); }

 private:
  struct Process {
    Node* node;
    FakeRank* current = nullptr;
    FakeRank* next = nullptr;
  };
  struct Generation {
    int size = 0;
    RankSet told;  // By process.
  };

  // Returns the ranks of the process's generation that are not on its node.
  RankSet OthersOf(const Process& process) const {
    RankSet others = AllRanks(process.current->assignment.world_size);
    for (const Process& each : processes_) {
      if (each.node == process.node &&
          each.current->lineage.epoch == process.current->lineage.epoch)
        others.reset(each.current->assignment.rank);
    }
    return others;
  }

  void Add(Process& process, JoinRequest join) try {
    FakeRank& channel = channels_.emplace_back();
    join.min_epoch = EpochNow();
    process.node->cluster.Add(join, channel, process.current, job_.world.now);
    process.next = &channel;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is stale.
  }

  void Pass(Milliseconds time) {
    job_.Pass(time, time / 20);
    for (size_t i = 0; i < processes_.size(); ++i) {
      Process& process = processes_[i];
      FakeRank* next = process.next;
      if (next == nullptr || (next->fences == 0 && next->failure.empty())) continue;
      process.next = nullptr;
      if (next->fences != 0) {
        generations_[next->lineage.epoch].size = next->assignment.world_size;
        generations_[next->lineage.epoch].told.set(i);
        std::swap(next, process.current);
      }
      if (next != nullptr) process.node->cluster.Remove(*next, kLeftGroup, job_.world.now);
    }
  }

  std::list<FakeRank> channels_;
  ThreeNodes job_;
  std::vector<Process> processes_;
  std::map<uint64_t, Generation> generations_;  // By epoch.
};

TEST(CutLinkTest, NoOrderOfCutsAndRejoinsSplitsAGroup) {
  for (const std::string placement : {"abc", "aabc", "abcc", "ab"}) {
    int shrunk = 0;
    for (std::string events : {"1HTabc", "2FTabc", "3HTabc"}) {
      do {
        ShrinkingJob job(placement);
        for (const char event : events + "TabcTHabcT") job.Apply(event);
        ASSERT_FALSE(job.IsSplit()) << placement << " " << events;
        shrunk += job.HasShrunk() ? 1 : 0;
      } while (std::ranges::next_permutation(events).found);
    }
    EXPECT_GT(shrunk, 0) << placement;
  }
}

TEST_F(ClusterTest, ANodeThatCannotOpenItsTransportIsNamed) {
  c.transport.broken = true;
  JoinAll();
  EXPECT_THAT(ranks[0].failure, HasSubstr("rank 2 on node \"c\" (10.0.0.3): UCX is missing"));
}

TEST_F(ClusterTest, AClientCollectsTheDiagnosesOfAllNodesThatAnswerInTime) {
  JoinAll();
  std::vector<std::string> diagnoses;
  const auto keep = [&](std::vector<std::string> given) { diagnoses = std::move(given); };
  b.cluster.CollectDiagnoses("secret", keep);
  Pass();
  EXPECT_THAT(diagnoses, UnorderedElementsAre("a", "b", "c"));
  world.cut_off = {"10.0.0.3"};
  b.cluster.CollectDiagnoses("secret", keep);
  Pass(1s);
  EXPECT_THAT(diagnoses, UnorderedElementsAre("a", "b"));
}

}  // namespace
}  // namespace gradbus::cluster
