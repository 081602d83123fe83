// Three nodes' clusters and queues in one process, with the network and the clock moved by hand.
#include "daemon/cluster/cluster.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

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
  Node(FakeWorld& world, std::map<std::string, int>& started, const std::string& name, int number)
      : options{.daemon = static_cast<uint64_t>(number),
                .node_name = name,
                .interface = NetworkInterface{"eth0", {fmt::format("10.0.0.{}", number)}},
                .port = std::nullopt,
                .timeout = kPeerTimeout,
                .tls = std::nullopt},
        network(world, fmt::format("10.0.0.{}", number), kPeerTimeout),
        transport(name, started) {}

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
                   [](uint32_t, std::string_view line) { ADD_FAILURE() << line; }}};
};

class ClusterTest : public testing::Test {
 protected:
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
  void Pass(Milliseconds time = {}) {
    Settle();
    for (const Time end = world.now + time; world.now < end; Settle()) world.now += 1ms;
  }

  FakeWorld world;
  std::map<std::string, int> started;
  std::array<FakeRank, 4> ranks;
  std::array<FakeRank, 3> next_ranks;
  Node a{world, started, "a", 1};
  Node b{world, started, "b", 2};
  Node c{world, started, "c", 3};
  std::array<Node*, 3> nodes = {&a, &b, &c};
  NetAddress server = a.cluster.RegisterTicket("secret", 0, {});
};

TEST_F(ClusterTest, AGroupFormsRunsAndLeavesNothingBehind) {
  JoinAll();
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_THAT(ranks.at(rank).assignment, FieldsAre(rank, 3, 1));
    EXPECT_THAT(nodes.at(rank)->transport.connected, ElementsAre("a", "b", "c"));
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
  JoinRequest stranger = Request(c, 1, 2);
  stranger.secret = "a guess";
  stranger.timeout = 500ms;
  c.cluster.Add(stranger, next_ranks[1], nullptr, world.now);
  Pass(500ms);
  EXPECT_THAT(next_ranks[1].failure, HasSubstr("it knows no job with this ticket"));
  Join(b, 1, 2);
  Pass(10ms);
  EXPECT_THAT(a.transport.connected, ElementsAre("a", "b"));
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
  world.rewrite = [&](const peer::PeerMessage& message) {
    if (message.has_group_formed())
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
    join.rejoin = {1, true, OnlyRank(0), 1s};
    nodes.at(rank)->cluster.Add(join, next_ranks.at(rank), &ranks.at(rank), world.now);
  }
  Pass();
  EXPECT_THAT(next_ranks[1].assignment, FieldsAre(0, 2, 2));
  EXPECT_THAT(next_ranks[2].assignment, FieldsAre(1, 2, 2));
  EXPECT_THAT(c.transport.connected, ElementsAre("b", "c"));

  a.queue.AbortJob(a.queue.JobId("secret"), "", {ErrorCode::kAborted, "an operator said so"},
                   world.now);
  Pass();
  for (const int rank : {1, 2})
    EXPECT_THAT(next_ranks.at(rank).failure, HasSubstr("an operator said so"));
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
