// A result that fits is finite, wherever the ranks' host memory is.
#include <algorithm>
#include <list>
#include <set>

#include "tests/support/node_test_fixture.h"
#include "tests/support/overflow_cases.h"

namespace gradbus::test {
namespace {

class OrdinaryMemory final : public Memory {
 public:
  explicit OrdinaryMemory(size_t bytes) : bytes_(bytes) {}

  std::byte* data() override { return bytes_.data(); }
  void Write(std::span<const std::byte> bytes) override { std::ranges::copy(bytes, data()); }
  Bytes Read() const override { return bytes_; }

 private:
  Bytes bytes_;
};

// The parameter has a digit for each rank, which is its node.
class OverflowTest : public NodeTest, public testing::WithParamInterface<std::string> {};

TEST_P(OverflowTest, AResultThatFitsIsRight) {
  const std::string& nodes = GetParam();
  for (const char node : std::set(nodes.begin(), nodes.end())) {
    if (node != '0') StartDaemon({.node = node - '0'});
  }
  std::list<Process> trainers;
  const int ranks = static_cast<int>(nodes.size());
  for (int rank = 0; rank < ranks; ++rank) {
    trainers.emplace_back([&] {
      Group group = Client(socket(nodes[rank] - '0')).Join(ticket(), rank, ranks);
      RunOverflowCases(group, [](size_t bytes) { return std::make_unique<OrdinaryMemory>(bytes); });
    });
  }
  for (Process& trainer : trainers) EXPECT_EQ(trainer.Join(), 0);
}

INSTANTIATE_TEST_SUITE_P(Nodes, OverflowTest,
                         testing::Values("0000", "0011", "0101", "0112", "0123", "0000000",
                                         "0001122", "0123455"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace gradbus::test
