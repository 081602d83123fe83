#include "tests/gpu/fixture.h"

#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

namespace gradbus::test {
namespace {

std::filesystem::path SimulatedDriver() {
  return std::filesystem::absolute("tests/sim/libcuda.so.1");
}

}  // namespace

bool GpuTest::Simulated() {
  const char* choice = secure_getenv("GRADBUS_TEST_GPU");
  return choice == nullptr || std::string_view(choice) != "real";
}

int GpuTest::GpuCount() {
  static const int count = Simulated() ? 8 : Process([] {
                                               int found = 0;
                                               try {
                                                 gpu::Driver::Load().cuDeviceGetCount(&found);
                                               } catch (const Error& error) {
                                                 std::cerr << error.what() << "\n";
                                               }
                                               _exit(found);
                                             }).Join();
  return count;
}

void GpuTest::SetUp() {
  NodeTest::SetUp();
  REQUIRE_GPUS(1);
}

void GpuTest::TearDown() {
  NodeTest::TearDown();
  EXPECT_EQ(Contents("undefined-behaviour"), "");
}

void GpuTest::StartDaemon(const DaemonOptions& options) {
  DaemonOptions completed = options;
  if (Simulated()) {
    setenv("GRADBUS_SIM_DIR", folder().c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
    // Later loads find it by its name.
    ASSERT_NE(dlopen(SimulatedDriver().c_str(), RTLD_NOW), nullptr);
    completed.environment.emplace("LD_LIBRARY_PATH", SimulatedDriver().parent_path());
    completed.environment.emplace("GRADBUS_NCCL", SimulatedDriver());
  }
  // NCCL then takes the daemons for two hosts, even on one GPU.
  completed.environment.emplace("NCCL_HOSTID", "gradbus-node-" + std::to_string(options.node));
  NodeTest::StartDaemon(completed);
}

std::list<Process> GpuTest::StartTrainers(const Job& job, const Body& body) const {
  std::list<Process> trainers;
  for (int rank = 0; rank < job.ranks; ++rank) {
    trainers.emplace_back([&] {
      // NOLINTNEXTLINE(concurrency-mt-unsafe): a fresh fork has one thread.
      if (job.one_hardware_queue) setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
      const Client client(socket(rank * job.nodes / job.ranks));
      Trainer trainer = {Cuda(job.first_gpu + (rank * job.gpus / job.ranks)), nullptr, client,
                         client.Join(ticket(), rank, job.ranks, {.name = job.name})};
      trainer.cuda.share = [&client](const void* memory) { client.Share(memory); };
      trainer.stream = trainer.cuda.NewStream();
      trainer.group.AllReduce(trainer.cuda.Allocate(1, 0.0F), GRADBUS_SUM, trainer.stream).Wait();
      // Opening a real GPU takes longer than a short timeout allows.
      if (job.timeout.count() != 0) {
        trainer.group =
            client.Join(ticket(), rank, job.ranks, {.name = "hasty", .timeout = job.timeout});
      }
      body(trainer);
    });
  }
  return trainers;
}

void GpuTest::Finish(std::list<Process>& trainers) {
  for (Process& trainer : trainers) {
    if (!trainer.running()) continue;
    EXPECT_EQ(trainer.Join(), 0);
  }
}

void GpuTest::RunTrainers(const Job& job, const Body& body) const {
  std::list<Process> trainers = StartTrainers(job, body);
  Finish(trainers);
}

void GpuTest::Inject(const std::string& fault) const {
  std::ofstream(folder() + "/" + fault).flush();
}

void GpuTest::Withdraw(const std::string& fault) const {
  std::filesystem::remove(folder() + "/" + fault);
}

void GpuTest::AwaitReached(const std::string& hold) const {
  ASSERT_TRUE(
      Eventually([&] { return std::filesystem::exists(folder() + "/" + hold + ".reached"); }));
}

std::string GpuTest::Contents(const std::string& name) const {
  return (std::ostringstream() << std::ifstream(folder() + "/" + name).rdbuf()).str();
}

void GpuTest::RedirectErrors(const std::string& name) const {
  dup2(open((folder() + "/" + name).c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600), STDERR_FILENO);
}

int GpuTest::TimesLogged(const std::string& text) const {
  const std::vector<std::string> parts = absl::StrSplit(DaemonLog(), text);
  return static_cast<int>(parts.size()) - 1;
}

}  // namespace gradbus::test
