#include "client/launcher_env.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string>

#include "client/process_info.h"

namespace gradbus::client {
namespace {

using NodeSpan = RendezvousAddress::NodeSpan;

// Where the processes do not show which launcher runs inside which, the earlier one is taken.
constexpr std::array<Launcher, 6> kLaunchers = {{
    {"gradbus run", "GRADBUS_RANK", "GRADBUS_WORLD_SIZE", "GRADBUS_LOCAL_WORLD_SIZE",
     "GRADBUS_LOCAL_WORLD_SIZE"},
    {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
    {"msrun", "MS_NODE_ID", "MS_WORKER_NUM", "", "MS_ROLE", "MS_SCHED_HOST", "MS_SCHED_PORT"},
    {"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
     "OMPI_COMM_WORLD_RANK"},
    {"mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "PMI_RANK"},
    // A batch script has SLURM_PROCID too, but only srun's tasks are in a step.
    {"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_PROCID"},
}};

// Other variables that hold a rank or a number of ranks. They say too little to form a group.
constexpr std::array kOtherRankVariables = {"LOCAL_RANK",
                                            "NODE_RANK",
                                            "GROUP_RANK",
                                            "PMIX_RANK",
                                            "PMI_ID",
                                            "PALS_RANKID",
                                            "ALPS_APP_PE",
                                            "FLUX_TASK_RANK",
                                            "MPI_LOCALRANKID",
                                            "HOROVOD_RANK",
                                            "MV2_COMM_WORLD_RANK",
                                            "JSM_NAMESPACE_RANK",
                                            "SLURM_LOCALID",
                                            "OMPI_COMM_WORLD_LOCAL_RANK"};
constexpr std::array kOtherSizeVariables = {
    "GRADBUS_LOCAL_WORLD_SIZE", "LOCAL_WORLD_SIZE",  "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",          "FLUX_JOB_SIZE",     "HOROVOD_SIZE",
    "MV2_COMM_WORLD_SIZE",      "JSM_NAMESPACE_SIZE"};

bool IsSet(const char* name) { return !Variable(name).empty(); }

bool Exceeds(const char* name, int number) {
  const std::string_view text = Variable(name);
  int value = 0;
  std::from_chars(text.begin(), text.end(), value);
  return value > number;
}

bool IsComplete(const Launcher& launcher) {
  return IsSet(launcher.rank) && IsSet(launcher.world_size);
}

bool Agree(const Launcher& a, const Launcher& b) {
  return Variable(a.rank) == Variable(b.rank) && Variable(a.world_size) == Variable(b.world_size);
}

int DistanceOf(const Launcher& launcher) {
  return FindSourceOf({launcher.rank, launcher.world_size}).distance;
}

std::string Quote(const char* name) { return fmt::format("{}={:?}", name, Variable(name)); }

// Throws if `chosen` may not be the launcher that counts. That is certain only if it runs inside
// the other one, is known to be a launcher, or has started more ranks than the other.
void CheckNoConflict(const Launcher& chosen, const Launcher& other) {
  if (Agree(chosen, other) || !Exceeds(other.world_size, 1) || IsSet(chosen.proof)) return;
  const int world_size = Number(chosen, chosen.world_size);
  const bool overrides = &chosen == kLaunchers.data() || DistanceOf(chosen) < DistanceOf(other);
  if (world_size > Number(other, other.world_size) || (overrides && world_size > 1)) return;
  Throw(ErrorCode::kInvalidArgument,
        "the environment says {} and {}, but {} has set {} and {}; unset the pair that is wrong",
        Quote(chosen.rank), Quote(chosen.world_size), other.name, Quote(other.rank),
        Quote(other.world_size));
}

// Throws if any variable says that this process is one of several ranks.
void CheckAlone(bool has_launcher) {
  const auto refuse = [](const char* name, const std::string& missing) {
    Throw(ErrorCode::kInvalidArgument,
          "{} says that this process is one of several ranks, but {}; set GRADBUS_RANK and "
          "GRADBUS_WORLD_SIZE, or unset {} to run alone",
          Quote(name), missing, name);
  };
  for (const Launcher& launcher : kLaunchers) {
    if (IsComplete(launcher)) continue;
    if (Exceeds(launcher.world_size, 1))
      refuse(launcher.world_size, fmt::format("{} is not set", launcher.rank));
    const bool may_be_alone = has_launcher || &launcher == &kLaunchers.back();
    if (may_be_alone ? Exceeds(launcher.rank, 0) : IsSet(launcher.rank))
      refuse(launcher.rank, fmt::format("{} is not set", launcher.world_size));
  }
  if (has_launcher) return;
  for (const char* name : kOtherRankVariables) {
    if (Exceeds(name, 0)) refuse(name, "no variable gives the world size");
  }
  for (const char* name : kOtherSizeVariables) {
    if (Exceeds(name, 1)) refuse(name, "no variable gives its rank");
  }
}

}  // namespace

std::string_view Variable(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

int Number(const Launcher& launcher, const char* name, bool leading) {
  const std::string_view text = Variable(name);
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || (!leading && end != text.end())) {
    Throw(ErrorCode::kInvalidArgument,
          "{} is {:?}, but {} sets it to a number; correct or unset it", name, text, launcher.name);
  }
  return number;
}

std::vector<const Launcher*> FindLaunchers() {
  std::vector<const Launcher*> found;
  for (const Launcher& launcher : kLaunchers) {
    if (IsComplete(launcher)) found.push_back(&launcher);
  }
  if (found.size() < 2) return found;
  const Launcher* innermost =
      std::ranges::min(found, {}, [](const Launcher* each) { return DistanceOf(*each); });
  // Variables that were set by hand for gradbus override those of any launcher.
  if (found[0] == kLaunchers.data() && !IsSet(found[0]->proof)) innermost = found[0];
  std::erase_if(found, [&](const Launcher* each) { return !Agree(*each, *innermost); });
  std::ranges::rotate(found, std::ranges::find(found, innermost));
  return found;
}

Launch FindLaunch() {
  if (Variable("MS_ROLE") == "MS_SCHED") {
    Throw(ErrorCode::kUnsupported,
          "this process is msrun's scheduler, which is no rank; exit if MS_ROLE is MS_SCHED");
  }
  const std::vector<const Launcher*> launchers = FindLaunchers();
  Launch launch;
  if (!launchers.empty()) {
    const Launcher& chosen = *launchers[0];
    launch = {Number(chosen, chosen.rank), Number(chosen, chosen.world_size)};
    for (const Launcher& other : kLaunchers) {
      if (IsComplete(other)) CheckNoConflict(chosen, other);
    }
  }
  if (launch.world_size == 1) CheckAlone(!launchers.empty());
  return launch;
}

NodeSpan FindNodeSpan(int world_size) {
  for (const Launcher* launcher : FindLaunchers()) {
    if (!IsSet(launcher->local_world_size)) continue;
    const int local = Number(*launcher, launcher->local_world_size, /*leading=*/true);
    if (local < Number(*launcher, launcher->world_size)) return NodeSpan::kSeveralNodes;
    // A group that is larger than the launch also has ranks from elsewhere.
    return world_size <= local ? NodeSpan::kOneNode : NodeSpan::kUnknown;
  }
  return NodeSpan::kUnknown;
}

NetAddress FirstNodeAddress() {
  const std::vector<const Launcher*> launchers = FindLaunchers();
  const std::string hostname(Variable(launchers.empty() ? "MASTER_ADDR" : launchers[0]->hostname));
  if (hostname.empty() || FindNodeSpan(1) == NodeSpan::kOneNode) return {};
  const NetAddress address = NetAddress::Resolve(hostname).value_or(NetAddress());
  return address.loopback() && !NetAddress::MeansLoopback(hostname) ? NetAddress() : address;
}

}  // namespace gradbus::client
