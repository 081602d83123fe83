#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <string>

#include "tests/gpu/cuda.h"
#include "tests/support/node_test_fixture.h"

namespace gradbus::test {

// One rank, in a process of its own.
struct Trainer {
  int rank() const { return group.rank(); }
  void Leave() { const Group leaving = std::move(group); }

  Cuda cuda;
  CUstream stream;
  Client client;
  Group group;
};

struct Job {
  int ranks = 2;
  int gpus = 1;  // Consecutive ranks share one.
  int first_gpu = 0;
  std::string name = "world";
  std::chrono::milliseconds timeout{};
  int nodes = 1;                    // Consecutive ranks share one.
  bool one_hardware_queue = false;  // For all of a trainer's streams.
};

// The test's own process never touches CUDA, since its forks then could not.
class GpuTest : public NodeTest {
 protected:
  using Body = std::function<void(Trainer&)>;

  static bool Simulated();
  static int GpuCount();

  void SetUp() override;
  void TearDown() override;
  using NodeTest::StartDaemon;
  void StartDaemon(const DaemonOptions& options) override;

  // Each has joined and done one operation on its GPU before `body` runs.
  std::list<Process> StartTrainers(const Job& job, const Body& body) const;
  static void Finish(std::list<Process>& trainers);
  void RunTrainers(const Job& job, const Body& body) const;

  // Only the simulation takes these; tests/sim has their names.
  void Inject(const std::string& fault) const;
  void Withdraw(const std::string& fault) const;
  void AwaitReached(const std::string& hold) const;

  // The content of a file of the simulated machine's, or of one that the test wrote there.
  std::string Contents(const std::string& name) const;
  // Sends this process's standard error to such a file.
  void RedirectErrors(const std::string& name) const;

  int TimesLogged(const std::string& text) const;
  int CommunicatorsMade() const { return TimesLogged("made a communicator"); }
};

#define REQUIRE_GPUS(count) \
  if (GpuCount() < (count)) GTEST_SKIP() << "needs " << (count) << " GPUs"
#define REQUIRE_SIMULATION() \
  if (!Simulated()) GTEST_SKIP() << "needs a fault that only the simulated driver can inject"

}  // namespace gradbus::test
