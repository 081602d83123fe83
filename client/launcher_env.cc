#include "client/launcher_env.h"

#include <sys/stat.h>

#include <algorithm>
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
  const char* local_world_size;
  std::array<const char*, 3> job;
  const char* hostname = "MASTER_ADDR";  // The variable that names the first node.
  const char* port = "MASTER_PORT";
};

// One launcher may run inside another, so the innermost come first.
constexpr std::array<Launcher, 5> kLaunchers = {{
    {"gradbus run",
     "GRADBUS_RANK",
     "GRADBUS_WORLD_SIZE",
     "GRADBUS_LOCAL_WORLD_SIZE",
     {"GRADBUS_TICKET"}},
    {"torchrun",
     "RANK",
     "WORLD_SIZE",
     "LOCAL_WORLD_SIZE",
     {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}},
    {"msrun",
     "MS_NODE_ID",
     "MS_WORKER_NUM",
     "",
     {"MS_SCHED_HOST", "MS_SCHED_PORT"},
     "MS_SCHED_HOST",
     "MS_SCHED_PORT"},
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

// Parses a variable as a number. With `leading`, other text may follow, as in Slurm's "4(x2)".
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

const Launcher* FindLauncher() {
  const auto* const found = std::ranges::find_if(kLaunchers, [](const Launcher& launcher) {
    return !Variable(launcher.rank).empty() && !Variable(launcher.world_size).empty();
  });
  return found == kLaunchers.end() ? nullptr : &*found;
}

// Derives the daemons' rendezvous port from the launcher's own port, which is in use.
uint16_t RendezvousPort(int launchers_port) {
  constexpr int kBlock = 10'000;
  return kBlock + ((static_cast<uint16_t>(launchers_port) + 1) % kBlock);
}

RendezvousAddress RendezvousOf(const Launcher& launcher) {
  const RendezvousAddress::NodeSpan node_span = FindNodeSpan();
  const NetAddress first = FirstNodeAddress();
  if (!first.empty() && !Variable(launcher.port).empty()) {
    return {RendezvousAddress::Kind::kAtAddress,
            node_span,
            {first.host, RendezvousPort(Number(launcher, launcher.port))}};
  }
  if (node_span != RendezvousAddress::NodeSpan::kSeveralNodes) return {};
  const std::string hostname(Variable(launcher.hostname));
  std::string problem = fmt::format("{} and {} are not both set", launcher.hostname, launcher.port);
  if (first.empty() && !hostname.empty()) {
    problem = fmt::format(
        "{} is {:?}, which {}", launcher.hostname, hostname,
        NetAddress::Resolve(hostname) ? "resolves to a loopback address here" : "does not resolve");
  }
  Throw(ErrorCode::kInvalidArgument,
        "{} has spread the ranks over several nodes, but {}; set them to the first node's address "
        "and any port, or pass a ticket",
        launcher.name, problem);
}

}  // namespace

Launch FindLaunch() {
  if (Variable("MS_ROLE") == "MS_SCHED") {
    Throw(ErrorCode::kUnsupported,
          "this process is msrun's scheduler, which is no rank; exit if MS_ROLE is MS_SCHED");
  }
  const Launcher* launcher = FindLauncher();
  if (launcher == nullptr) return {};
  return Launch{Number(*launcher, launcher->rank), Number(*launcher, launcher->world_size)};
}

LaunchedJob FindLaunchedJob() {
  const Launcher* launcher = FindLauncher();
  if (launcher == nullptr) return {};
  std::string job;
  for (const char* name : launcher->job) {
    if (!Variable(name).empty()) job += fmt::format("{:?}", Variable(name));
  }
  if (job.empty()) return {};
  const RendezvousAddress rendezvous = RendezvousOf(*launcher);
  if (rendezvous.kind == RendezvousAddress::Kind::kNone) {
    // Two containers may each have a launcher at the same port. On several nodes, neither this nor
    // the count of restarts would be the same for all.
    struct stat network{};
    stat("/proc/self/ns/net", &network);
    job += fmt::format("{} {}", network.st_ino, Variable("TORCHELASTIC_RESTART_COUNT"));
  }
  return {fmt::format("{} {:x}", launcher->name, std::hash<std::string>()(job)), rendezvous};
}

RendezvousAddress::NodeSpan FindNodeSpan() {
  const Launcher* launcher = FindLauncher();
  if (launcher == nullptr || Variable(launcher->local_world_size).empty())
    return RendezvousAddress::NodeSpan::kUnknown;
  return Number(*launcher, launcher->local_world_size, /*leading=*/true) <
                 Number(*launcher, launcher->world_size)
             ? RendezvousAddress::NodeSpan::kSeveralNodes
             : RendezvousAddress::NodeSpan::kOneNode;
}

NetAddress FirstNodeAddress() {
  const Launcher* launcher = FindLauncher();
  const RendezvousAddress::NodeSpan node_span = FindNodeSpan();
  if (launcher == nullptr || node_span == RendezvousAddress::NodeSpan::kOneNode) return {};
  const std::string hostname(Variable(launcher->hostname));
  const NetAddress address =
      hostname.empty() ? NetAddress() : NetAddress::Resolve(hostname).value_or(NetAddress());
  const bool simulated_nodes = node_span == RendezvousAddress::NodeSpan::kSeveralNodes &&
                               NetAddress::MeansLoopback(hostname);
  return address.loopback() && !simulated_nodes ? NetAddress() : address;
}

}  // namespace gradbus::client
