#include "client/snapshot/keeper.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <functional>

#include "client/background_thread.h"
#include "client/launcher_env.h"
#include "client/ticket.h"

namespace gradbus::client::snapshot {
namespace {

// No event fires when a daemon begins to listen, so the keeper polls.
constexpr Milliseconds kReconnectInterval{20};

shm::HoldSnapshots JobOfTicket(std::string_view ticket, const Connection& connection) {
  shm::HoldSnapshots job;
  job.secret = decltype(job.secret)::Of(ReadTicket(ticket, connection.daemon().address).secret);
  return job;
}

// Names the job and the daemon, since the jobs that a rank starts inherit its variables.
std::string AnnouncementOf(const shm::HoldSnapshots& job, const Connection& connection) {
  return fmt::format("{:x}", std::hash<std::string>()(fmt::format("{} {}", job.secret.str(),
                                                                  connection.daemon().address)));
}

}  // namespace

Keeper::Keeper(gradbus_client& client, std::string_view ticket)
    : Keeper(client, JobOfTicket(ticket, *client.connection())) {}

Keeper::Keeper(gradbus_client& client, const shm::HoldSnapshots& job)
    : client_(client),
      announcement_(AnnouncementOf(job, *client.connection())),
      files_(client, job, std::nullopt),
      stop_(UniqueFd::Checked(eventfd(0, EFD_CLOEXEC), "create an eventfd")) {
  Attach();
  thread_ = StartBackgroundThread("gradbus-keeper", std::bind_front(&Keeper::Run, this));
}

Keeper::~Keeper() {
  thread_.request_stop();
  eventfd_write(stop_.get(), 1);
}

bool Keeper::IsAnnounced(const shm::HoldSnapshots& job, const Connection& connection) {
  return Variable(kVariable) == AnnouncementOf(job, connection);
}

// The daemon reports the hold as a launcher's only once it has all the launcher's files.
void Keeper::Attach() {
  files_.Synchronize();
  changes_ = files_.Watch();
  files_.Synchronize();
}

void Keeper::Run(const std::stop_token& stop) {
  for (;;) {
    std::array watched = {pollfd{stop_.get(), POLLIN, 0}, pollfd{changes_.get(), POLLIN, 0}};
    poll(watched.data(), watched.size(), changes_ ? -1 : kReconnectInterval.count());
    if (stop.stop_requested()) return;
    try {
      std::array<char, 512> notices{};
      if (changes_ && read(changes_.get(), notices.data(), notices.size()) > 0) {
        files_.Synchronize();
      } else {
        client_.Reconnect();
        Attach();
      }
    } catch (const std::exception&) {
      changes_.Reset();
    }
  }
}

}  // namespace gradbus::client::snapshot
