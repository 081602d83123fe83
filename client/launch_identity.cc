#include "client/launch_identity.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <filesystem>

#include "client/launcher_env.h"
#include "client/process_info.h"

namespace gradbus::client {
namespace {

constexpr const char* kDigits = "0123456789";

// Derives the daemons' rendezvous port from the launcher's own port, which is in use.
uint16_t RendezvousPort(int launchers_port) {
  constexpr int kBlock = 10'000;
  return kBlock + ((static_cast<uint16_t>(launchers_port) + 1) % kBlock);
}

RendezvousAddress RendezvousOf(const Launcher& launcher, int world_size) {
  const RendezvousAddress::NodeSpan node_span = FindNodeSpan(world_size);
  const bool several_nodes = node_span == RendezvousAddress::NodeSpan::kSeveralNodes;
  const NetAddress first = FirstNodeAddress();
  if (!first.empty() && !Variable(launcher.port).empty() && (several_nodes || !first.loopback())) {
    return {RendezvousAddress::Kind::kAtAddress,
            node_span,
            {first.host, RendezvousPort(Number(launcher, launcher.port))}};
  }
  if (!several_nodes) return {};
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

std::string Values(std::initializer_list<const char*> names) {
  std::string values;
  for (const char* name : names) {
    if (!Variable(name).empty()) values += fmt::format("{:?}", Variable(name));
  }
  return values;
}

// Returns the folder that torchrun has made on this node for this attempt of this launch.
std::filesystem::path TorchrunFolder() {
  return std::filesystem::path(Variable("TORCHELASTIC_ERROR_FILE")).parent_path().parent_path();
}

// Returns what only one launch by `launcher` has, or nothing if there is no such thing.
std::string LaunchId(const Launcher& launcher, bool one_machine) {
  const std::string_view name = launcher.name;
  if (name == "mpirun") return Values({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"});
  if (name == "Slurm") return Values({"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"});
  if (name == "mpiexec") {
    // Hydra's proxy on each node is told where that launch's mpiexec listens.
    const std::vector<std::string> proxy = CommandLineOf(FindSourceOf({launcher.rank}).pid);
    const auto flag = std::ranges::find(proxy, "--control-port");
    return proxy.end() - flag > 1 ? flag[1] : Values({"PMI_JOBID"});
  }
  if (name != "torchrun" || Variable(launcher.proof).empty()) return "";
  // No variable is the same on all nodes of one launch and differs in the next. But only one launch
  // at a time can hold MASTER_PORT, so OutlivedTorchrun() is enough there.
  if (!one_machine) return Values({launcher.proof});
  const std::string folder = TorchrunFolder();
  return Values({launcher.proof, "TORCHELASTIC_RESTART_COUNT"}) +
         (folder.empty() ? std::to_string(FindSourceOf({launcher.proof}).pid) : folder);
}

// Replaces each whole number that could be a rank, since the ranks of one job may differ in those.
std::string MaskRanks(std::string text, int world_size) {
  for (size_t begin = 0; (begin = text.find_first_of(kDigits, begin)) != std::string::npos;) {
    const size_t end = std::min(text.size(), text.find_first_not_of(kDigits, begin));
    const auto digit_at = [&](size_t at) {
      return at < text.size() && std::isdigit(text[at]) != 0;
    };
    const std::string_view before = std::string_view(text).substr(0, begin);
    const bool in_real_number = (before.ends_with('.') && digit_at(begin - 2)) ||
                                (before.ends_with("e-") && digit_at(begin - 3)) ||
                                (text.compare(end, 1, ".") == 0 && digit_at(end + 1)) ||
                                text.compare(end, 2, "e-") == 0;
    int number = world_size;
    std::from_chars(&text[begin], &text[end], number);
    const bool mask = number < world_size && !in_real_number;
    if (mask) text.replace(begin, end - begin, "#");
    begin = mask ? begin + 1 : end;
  }
  return text;
}

// For a child of Python's multiprocessing, whose own says nothing of the script, it is the
// parent's.
std::vector<std::string> OwnCommandLine() {
  const std::vector<std::string> words = CommandLineOf(getpid());
  return std::ranges::count(words, "--multiprocessing-fork") != 0 ? CommandLineOf(getppid())
                                                                  : words;
}

// Returns the command line without the folder of its program, which may differ between nodes.
std::string ProgramCommand() {
  const std::vector<std::string> words = OwnCommandLine();
  std::string command = words.empty() ? "" : std::filesystem::path(words[0]).filename().string();
  for (size_t i = 1; i < words.size(); ++i) command += '\0' + words[i];
  return command;
}

LaunchFingerprint FingerprintOf(const Launcher& launcher, std::string_view job_name,
                                bool one_machine) {
  std::error_code unknown;
  const std::string program =
      fmt::format("{} {} {}", job_name, ProgramCommand(),
                  one_machine ? std::filesystem::current_path(unknown).string() : "");
  LaunchFingerprint fingerprint = {
      std::hash<std::string>()(MaskRanks(program, Number(launcher, launcher.world_size))) | 1};
  // A process counts as the launcher only if it has started another rank too, and so is no wrapper
  // such as `timeout`. msrun exits while its ranks start, and users may start them in terminals.
  const VariableSource source = FindSourceOf({launcher.rank, launcher.world_size});
  if (one_machine && launcher.name != std::string_view("msrun") && source.pid > 1 &&
      source.readable && !IsLoginShell(source.pid) && HasSimilarChild(source.pid, source.child)) {
    fingerprint.launcher_pid = source.pid;
  }
  fingerprint.own_pid = getpid();
  return fingerprint;
}

}  // namespace

LaunchedJob FindLaunchedJob(std::string_view job_name, int world_size) {
  const std::vector<const Launcher*> launchers = FindLaunchers();
  if (launchers.empty()) return {};
  const Launcher& launcher = *launchers[0];
  LaunchedJob job = {"", RendezvousOf(launcher, world_size), {}};
  const bool one_machine = job.rendezvous.kind == RendezvousAddress::Kind::kNone;
  std::string id = Values({"GRADBUS_JOB_ID"});
  for (const Launcher* each : launchers) {
    if (id.empty()) id = LaunchId(*each, one_machine);
  }
  const std::string place = Values({launcher.hostname, launcher.port});
  if (id.empty()) {
    const bool has_pmi = !Variable("PMI_RANK").empty();
    if (place.empty() && !has_pmi) return {};
    job.fingerprint = FingerprintOf(launcher, job_name, one_machine);
  }
  // Two containers may each have a launcher with the same port or pid.
  struct stat network{};
  if (one_machine) stat("/proc/self/ns/net", &network);
  job.name = fmt::format(
      "{:x}", std::hash<std::string>()(fmt::format("{} {} {}", id, place, network.st_ino)));
  return job;
}

LaunchFingerprint FingerprintOfScript() {
  const std::vector<const Launcher*> launchers = FindLaunchers();
  const auto is_real = [](const Launcher* launcher) { return !Variable(launcher->proof).empty(); };
  if (Variable("MASTER_PORT").empty() || std::ranges::any_of(launchers, is_real)) return {};
  std::string name = Values({"GRADBUS_JOB_ID"});
  for (const std::string& word : OwnCommandLine()) {
    if (name.empty() && word.ends_with(".py"))
      name = MaskRanks(std::filesystem::path(word).filename(), kMaxRanksPerNode);
  }
  return {name.empty() ? 0 : std::hash<std::string>()(name) | 1};
}

bool OutlivedTorchrun(int rank, int world_size) {
  if (world_size == 1 || Variable("RANK") != std::to_string(rank) ||
      Variable("WORLD_SIZE") != std::to_string(world_size) ||
      access(TorchrunFolder().c_str(), F_OK) != 0) {
    return false;
  }
  // Reading a process's mappings is slow, and the answer holds until this process is adopted.
  static std::atomic<int> living_source = 0;
  const int source = FindSourceOf({"TORCHELASTIC_ERROR_FILE"}).pid;
  if (source == living_source) return false;
  // An orphan is adopted by init or by a subreaper, neither of which runs PyTorch.
  for (int pid = source; pid != 0; pid = ParentOf(pid)) {
    const std::vector<std::string> words = CommandLineOf(pid);
    const auto is_torchrun = [](const std::string& word) { return word.ends_with("bin/torchrun"); };
    if (words.empty() || std::ranges::any_of(words, is_torchrun) || HasMapped(pid, "libtorch"))
      break;
    if (pid == 1) return true;
  }
  living_source = source;
  return false;
}

}  // namespace gradbus::client
