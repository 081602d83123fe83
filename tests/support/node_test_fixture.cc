#include "tests/support/node_test_fixture.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <iostream>
#include <sstream>

#include "client/exit_status.h"

namespace gradbus::test {

void NodeTest::SetUp() {
  // Bazel's own temporary folder is too deep for a socket.
  folder_ = "/tmp/gradbus-test-XXXXXX";
  ASSERT_NE(mkdtemp(folder_.data()), nullptr);
  StartDaemon();
}

void NodeTest::TearDown() {
  for (auto& [node, process] : daemons_) {
    if (!process.running()) continue;
    process.Thaw();
    ticket_ = Client(socket(node)).CreateTicket();
    {
      std::vector<Rank> ranks = JoinOn({node, node});
      std::vector<int> first = {1};
      std::vector<int> second = {10};
      const Fence sum = ranks[0].group.AllReduce(first);
      ranks[1].group.AllReduce(second).Wait();
      sum.Wait();
      EXPECT_EQ(first[0], 11);
    }
    StopDaemon(node);
  }
}

// Not in TearDown(), which throws if a daemon has crashed.
NodeTest::~NodeTest() {
  client::ClearFailureAtExit();  // Many tests ask only some of their ranks for an outcome.
  if (HasFailure()) std::cerr << "The daemon's log:\n" << DaemonLog();
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void NodeTest::StartDaemon(const DaemonOptions& options) {
  daemons_.erase(options.node);
  daemons_.try_emplace(options.node, [&] {
    std::vector<std::string> words = {"gradbusd",
                                      "--socket",
                                      socket(options.node),
                                      "--node-name",
                                      "n" + std::to_string(options.node),
                                      "--threads",
                                      std::to_string(options.threads),
                                      "--chunk-size",
                                      std::to_string(options.chunk_bytes)};
    words.insert(words.end(), options.flags.begin(), options.flags.end());
    std::vector<char*> arguments(words.size() + 1);
    std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
    // NOLINTBEGIN(concurrency-mt-unsafe): a fresh fork has one thread.
    setenv("TSAN_OPTIONS", "halt_on_error=1:atexit_sleep_ms=0:suppressions=tests/support/tsan.supp",
           1);
    setenv("GRADBUS_INTERFACE", "lo", 1);
    // With RDMA, UCX would patch mmap(), as the sanitizers have.
    setenv("UCX_MEM_EVENTS", "n", 1);
    for (const auto& [name, value] : options.environment) setenv(name.c_str(), value.c_str(), 1);
    const char* program = getenv("GRADBUS_TEST_DAEMON");
    // NOLINTEND(concurrency-mt-unsafe)
    dup2(open((folder_ + "/log").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600),
         STDERR_FILENO);
    execv(program != nullptr ? program : "daemon/gradbusd", arguments.data());
    FAIL() << "cannot run gradbusd";
  });
  ASSERT_TRUE(Eventually([&] {
    try {
      const std::string ticket = Client(socket(options.node)).CreateTicket();
      if (ticket_.empty()) ticket_ = ticket;
      return true;
    } catch (const Exception&) {
      if (daemon(options.node).HasExited()) throw;
      return false;
    }
  }));
}

void NodeTest::RestartDaemon(const DaemonOptions& options) {
  StopDaemon(options.node);
  StartDaemon(options);
}

std::string NodeTest::DaemonLog() const {
  return (std::ostringstream() << std::ifstream(folder_ + "/log").rdbuf()).str();
}

void NodeTest::StopDaemon(int node) {
  kill(daemon(node).pid(), SIGINT);
  EXPECT_EQ(daemon(node).Join(), 0);
}

Group NodeTest::Join(int rank, int world_size, const GroupOptions& options) const {
  return Client(socket()).Join(ticket_, rank, world_size, options);
}

std::vector<NodeTest::Rank> NodeTest::JoinAll(int world_size, const GroupOptions& options) const {
  return JoinOn(std::vector<int>(world_size), options);
}

std::vector<NodeTest::Rank> NodeTest::JoinOn(const std::vector<int>& nodes,
                                             const GroupOptions& options) const {
  const int world_size = static_cast<int>(nodes.size());
  std::vector<std::future<Rank>> joining;
  joining.reserve(world_size);
  for (int rank = 0; rank < world_size; ++rank) {
    joining.push_back(std::async(std::launch::async, [&, rank] {
      const Client client(socket(nodes[rank]));
      return Rank{client, client.Join(ticket_, rank, world_size, options)};
    }));
  }
  std::vector<Rank> ranks;
  ranks.reserve(world_size);
  for (auto& rank : joining) ranks.push_back(rank.get());
  return ranks;
}

int NodeTest::MappedBuffers() {
  std::ifstream maps("/proc/" + std::to_string(daemon().pid()) + "/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:gradbus-buffer") != std::string::npos) ++count;
  }
  return count;
}

}  // namespace gradbus::test
