#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gradbus.hpp"
#include "tests/support/process.h"

namespace gradbus::test {

// Owns a real gradbusd on a socket of its own, and more if a test starts them as further nodes. The
// test fails unless each still serves at the end and then exits cleanly, which is also where its
// sanitizers report.
class NodeTest : public testing::Test {
 protected:
  // Chunks are as small as can be, so that small tensors cross their edges.
  static constexpr size_t kChunkBytes = 4096;

  ~NodeTest() override;

  void SetUp() override;
  void TearDown() override;

  struct DaemonOptions {
    int threads = 3;
    size_t chunk_bytes = kChunkBytes;
    // NOLINTBEGIN(readability-redundant-member-init): lets callers leave fields out unwarned.
    std::vector<std::string> flags{};
    std::map<std::string, std::string> environment{};
    // NOLINTEND(readability-redundant-member-init)
    int node = 0;
  };
  virtual void StartDaemon(const DaemonOptions& options);
  void StartDaemon() { StartDaemon({.threads = 3}); }
  void RestartDaemon(const DaemonOptions& options);
  void StopDaemon(int node = 0);
  Process& daemon(int node = 0) { return daemons_.at(node); }

  // Of all nodes.
  std::string DaemonLog() const;

  const std::string& folder() const { return folder_; }
  std::string socket(int node = 0) const { return folder_ + "/" + std::to_string(node) + ".sock"; }
  // Node 0 made it.
  const std::string& ticket() const { return ticket_; }

  // Joins with a client of its own.
  Group Join(int rank, int world_size, const GroupOptions& options = {}) const;
  // Makes this process all the ranks of a group, each with its own client.
  struct Rank {
    Client client;
    Group group;
  };
  std::vector<Rank> JoinAll(int world_size, const GroupOptions& options = {}) const;
  // The same, with each rank on the node that `nodes` gives it.
  std::vector<Rank> JoinOn(const std::vector<int>& nodes, const GroupOptions& options = {}) const;

  // How many of its clients' buffers the daemon has mapped.
  int MappedBuffers();

  std::string ticket_;

 private:
  std::string folder_;
  std::map<int, Process> daemons_;
};

// Matches a callable that throws a gradbus::Exception with this status, these ranks and this text.
inline auto FailsWith(gradbus_status status, const std::vector<int>& ranks,
                      const std::string& text) {
  const auto listed = [](const Exception& error) {
    return std::vector<int>(error.ranks().begin(), error.ranks().end());
  };
  return testing::Throws<Exception>(
      testing::AllOf(testing::Property("what", &Exception::what, testing::HasSubstr(text)),
                     testing::Property("status", &Exception::status, status),
                     testing::ResultOf("ranks", listed, ranks)));
}

// Matches a callable that throws a gradbus::Exception with these gradbus_touched values.
inline auto Touches(uint32_t touched, const std::string& text) {
  return testing::Throws<Exception>(
      testing::AllOf(testing::Property("what", &Exception::what, testing::HasSubstr(text)),
                     testing::Property("touched", &Exception::touched, touched)));
}

inline std::function<void()> WaitingFor(Fence fence) {
  return [fence] { fence.Wait(); };
}

}  // namespace gradbus::test
