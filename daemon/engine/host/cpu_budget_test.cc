#include "daemon/engine/host/cpu_budget.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <fstream>
#include <thread>

namespace gradbus::engine {
namespace {

class CpuBudgetTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void Write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text;
  }

  const std::filesystem::path root = testing::TempDir() + "/root";
};

TEST_F(CpuBudgetTest, TakesTheTightestQuotaOnTheWayUp) {
  Write("proc/self/cgroup", "0::/pods/pod/box\n");
  Write("sys/fs/cgroup/pods/pod/box/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/pods/pod/cpu.max", "250000 100000\n");
  Write("sys/fs/cgroup/pods/cpu.max", "800000 100000\n");
  EXPECT_EQ(CgroupCpuQuota(root), 2.5);
}

TEST_F(CpuBudgetTest, ReadsAVersionOneContainerWhoseMountIsItsOwnCgroup) {
  Write("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(CgroupCpuQuota(root), 0.5);
  EXPECT_EQ(UsableCpus(root), 1);
}

TEST_F(CpuBudgetTest, FindsNoQuotaWhereThereIsNone) {
  EXPECT_EQ(CgroupCpuQuota(root), std::nullopt);
  Write("proc/self/cgroup", "1:cpu:/\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(CgroupCpuQuota(root), std::nullopt);
}

TEST_F(CpuBudgetTest, FollowsTheAffinityMask) {
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
    EXPECT_EQ(UsableCpus(root), 1);
  }).join();
}

}  // namespace
}  // namespace gradbus::engine
