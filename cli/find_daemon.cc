#include "cli/find_daemon.h"

#include <algorithm>

#include "cli/control_client.h"
#include "client/daemon_choice.h"
#include "shm/endpoint.h"

namespace gradbus::cli {
namespace {

bool IsRunning(const std::string& socket) {
  return !shm::ConnectSocket(shm::ControlSocket(socket), SOCK_STREAM).no_listener();
}

// Returns no jobs for a daemon that does not answer, since the others can still be used.
v1::GetStatusResponse StatusOrNothing(const CommonOptions& daemon) try {
  return ControlClient(daemon, std::chrono::seconds(2)).GetStatus();
} catch (const std::exception&) {
  return {};
}

bool HasJob(const CommonOptions& daemon, const std::string& wanted) {
  return std::ranges::any_of(StatusOrNothing(daemon).jobs(), [&](const v1::Job& job) {
    return job.name() == wanted || std::to_string(job.id()) == wanted;
  });
}

std::string ListDaemons(const std::vector<CommonOptions>& daemons) {
  std::string text;
  for (const CommonOptions& daemon : daemons) {
    text += "\n  --socket " + daemon.socket.value_or("");
    const v1::GetStatusResponse status = StatusOrNothing(daemon);
    for (const v1::Job& job : status.jobs())
      text += fmt::format("  job {} {:?}", job.id(), job.name());
  }
  return text;
}

std::vector<CommonOptions> WithOwnSettings(std::vector<CommonOptions> daemons) {
  const auto own = client::ChoosePrivateDaemon();
  const auto exact = std::ranges::find(daemons, own->socket, &CommonOptions::socket);
  if (exact != daemons.end()) return {*exact};
  // A trainer differs from its shell in the libraries that it has loaded.
  std::erase_if(daemons, [&](const CommonOptions& daemon) {
    return client::PrivateSettings::Read(shm::SettingsFile(daemon.socket.value_or(""))).variables !=
           own->settings.variables;
  });
  return daemons;
}

}  // namespace

std::vector<CommonOptions> FindDaemons(const CommonOptions& common) {
  if (common.socket || !common.address.empty()) return {common};
  std::vector<CommonOptions> daemons;
  if (IsRunning(shm::kSystemSocket)) {
    daemons.emplace_back(common).socket = shm::kSystemSocket;
    return daemons;
  }
  for (const std::string& socket : shm::PrivateSockets()) {
    if (IsRunning(socket)) daemons.emplace_back(common).socket = socket;
  }
  if (!daemons.empty()) return daemons;
  Throw(ErrorCode::kDaemonUnavailable,
        "no daemon is running at {:?} or in {:?}; a training job starts one, or name yours with "
        "--socket",
        shm::kSystemSocket, shm::PrivateFolder());
}

CommonOptions ChooseDaemon(const CommonOptions& common, const std::string& job) {
  const std::vector<CommonOptions> all = FindDaemons(common);
  if (all.size() == 1) return all[0];
  std::vector<CommonOptions> fitting = job.empty() ? WithOwnSettings(all) : all;
  if (!job.empty())
    std::erase_if(fitting, [&](const CommonOptions& daemon) { return !HasJob(daemon, job); });
  if (fitting.size() == 1) return fitting[0];
  const bool unknown = !job.empty() && fitting.empty();
  throw Failure(
      unknown ? kNoSuchJob : kBadInput,
      fmt::format("{}you have {} private daemons; choose one with:{}",
                  unknown ? fmt::format("no job has the name or number {:?}, and ", job) : "",
                  all.size(), ListDaemons(all)));
}

}  // namespace gradbus::cli
