#include "client/launcher.h"

#include <sys/stat.h>

#include <array>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace gradbus::client {
namespace {

struct Launcher {
  const char* name;
  const char* rank;
  const char* world_size;
  const char* ranks_here;  // On this node.
  std::array<const char*, 4> job;
};

// One launcher may run inside another, so the innermost come first.
constexpr std::array<Launcher, 5> kLaunchers = {{
    {"gradbus run", "GRADBUS_RANK", "GRADBUS_WORLD_SIZE", "", {"GRADBUS_TICKET"}},
    {"torchrun",
     "RANK",
     "WORLD_SIZE",
     "LOCAL_WORLD_SIZE",
     {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
    {"msrun", "MS_NODE_ID", "MS_WORKER_NUM", "", {"MS_SCHED_HOST", "MS_SCHED_PORT"}},
    {"mpirun",
     "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    // A batch script has SLURM_PROCID too, but only srun's tasks are in a step.
    {"Slurm",
     "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_STEP_TASKS_PER_NODE",
     {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}};

std::string_view Variable(const char* name) {
  const char* value = name != nullptr ? secure_getenv(name) : nullptr;
  return value != nullptr ? value : "";
}

// With `leading`, other text may follow, as in Slurm's "4(x2)".
int Number(const Launcher& launcher, const char* name, bool leading = false) {
  const std::string_view text = Variable(name);
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || (!leading && end != text.end())) {
    Throw(ErrorCode::kInvalidArgument,
          "{} is {:?}, but {} sets it to a number; correct or unset it", name, text, launcher.name);
  }
  return number;
}

std::string JobOf(const Launcher& launcher) {
  std::string job;
  for (const char* name : launcher.job) {
    if (!Variable(name).empty()) job += fmt::format("{:?}", Variable(name));
  }
  if (job.empty()) return job;
  // Two containers may each have a launcher at the same port.
  struct stat network{};
  stat("/proc/self/ns/net", &network);
  return fmt::format("{} {} {:x}", launcher.name, network.st_ino, std::hash<std::string>()(job));
}

}  // namespace

std::optional<Launch> FindLaunch() {
  if (Variable("MS_ROLE") == "MS_SCHED") {
    Throw(ErrorCode::kUnsupported,
          "this process is msrun's scheduler, which is no rank; exit if MS_ROLE is MS_SCHED");
  }
  for (const Launcher& launcher : kLaunchers) {
    if (Variable(launcher.rank).empty() || Variable(launcher.world_size).empty()) continue;
    Launch launch = {Number(launcher, launcher.rank), Number(launcher, launcher.world_size),
                     JobOf(launcher)};
    if (!Variable(launcher.ranks_here).empty() &&
        Number(launcher, launcher.ranks_here, /*leading=*/true) < launch.world_size) {
      Throw(ErrorCode::kUnsupported,
            "{} has spread the {} ranks over several nodes, but a group cannot span daemons; run "
            "them on one",
            launcher.name, launch.world_size);
    }
    return launch;
  }
  return std::nullopt;
}

}  // namespace gradbus::client
