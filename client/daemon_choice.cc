#include "client/daemon_choice.h"

#include <fcntl.h>
#include <sys/file.h>

#include <atomic>
#include <cstdlib>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "client/launch_identity.h"
#include "client/launcher_env.h"
#include "client/standard_error.h"
#include "client/ticket.h"
#include "shm/endpoint.h"

namespace gradbus::client {
namespace {

std::shared_ptr<const PrivateDaemon> DaemonWith(PrivateSettings settings, UniqueFd job_file = {}) {
  std::string socket = settings.Socket();
  return std::make_shared<PrivateDaemon>(std::move(settings), std::move(socket),
                                         std::move(job_file));
}

void CheckAgainstJob(const PrivateSettings& own, const PrivateSettings& job) {
  std::string ignored;
  for (const auto& [name, value] : own.variables) {
    const auto found = job.variables.find(name);
    if (found != job.variables.end() && found->second == value) continue;
    if (name.starts_with("GRADBUS_")) {
      Throw(ErrorCode::kInvalidArgument,
            "{} is {:?} in this process, but {} in its job's private daemon; set it for the whole "
            "job, before the job starts",
            name, value,
            found == job.variables.end() ? "unset" : fmt::format("{:?}", found->second));
    }
    ignored += (ignored.empty() ? "" : ", ") + name;
  }
  static std::atomic<bool> warned = false;
  if (ignored.empty() || warned.exchange(true)) return;
  PrintLine(
      fmt::format("the job's private daemon was started without this process's {}; to pass a "
                  "variable to the daemon, set it for the whole job, before the job starts",
                  ignored));
}

// Returns the name of the launcher's job, or nothing if this process has no other rank to meet.
std::string JobOfSeveralRanks() try {
  const int world_size = FindLaunch().world_size;
  return world_size > 1 ? FindLaunchedJob("", world_size).name : "";
} catch (const Error&) {
  return "";  // A join reports it, unless the program passes its own rank and ticket.
}

// The job's first rank writes its settings to the job's file, and the others read them. They all
// keep the file locked, so a file that nobody has locked is left from an earlier job.
std::shared_ptr<const PrivateDaemon> DaemonOfJob(const std::string& job, PrivateSettings own) {
  shm::CreatePrivateFolder();
  const std::string path =
      fmt::format("{}/{:x}.job", shm::PrivateFolder(), std::hash<std::string>()(job));
  UniqueFd file = UniqueFd::Checked(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600),
                                    fmt::format("open {:?}", path));
  // flock() has no timeout, and the first rank might be stopped.
  for (const Time deadline = Clock::now() + shm::kDaemonTimeout; Clock::now() < deadline;) {
    if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
      own.Write(path);
      flock(file.get(), LOCK_SH | LOCK_NB);
      break;
    }
    if (errno != EWOULDBLOCK) break;
    if (flock(file.get(), LOCK_SH | LOCK_NB) == 0) {
      PrivateSettings first = PrivateSettings::Read(path);
      if (first.empty()) break;
      CheckAgainstJob(own, first);
      return DaemonWith(std::move(first), std::move(file));
    }
    std::this_thread::sleep_for(Milliseconds(2));
  }
  return DaemonWith(std::move(own), std::move(file));
}

}  // namespace

std::shared_ptr<const PrivateDaemon> ChoosePrivateDaemon() {
  const char* variable = secure_getenv("GRADBUS_TICKET");
  const std::string ticket = variable != nullptr ? variable : "";
  if (auto daemon = ticket.empty() ? nullptr : PrivateDaemonOfTicket(ticket)) return daemon;
  PrivateSettings own = PrivateSettings::OfThisProcess();
  const std::string job = ticket.empty() ? JobOfSeveralRanks() : ticket;
  return job.empty() ? DaemonWith(std::move(own)) : DaemonOfJob(job, std::move(own));
}

std::shared_ptr<const PrivateDaemon> PrivateDaemonOfTicket(std::string_view ticket) {
  for (const std::string& socket : shm::PrivateSockets()) {
    if (!IsTicketOf(ticket, shm::DaemonAddress(socket))) continue;
    PrivateSettings settings = PrivateSettings::Read(shm::SettingsFile(socket));
    if (settings.Socket() != socket) continue;
    CheckAgainstJob(PrivateSettings::OfThisProcess(), settings);
    return DaemonWith(std::move(settings));
  }
  return nullptr;
}

}  // namespace gradbus::client
