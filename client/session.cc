#include "client/session.h"

#include <utility>

#include "client/background_thread.h"
#include "client/ticket.h"

namespace gradbus::client {
namespace {

constexpr Milliseconds kWatchdogInterval{250};

}  // namespace

std::shared_ptr<Session> Session::Open(const std::function<FoundDaemon()>& find,
                                       Milliseconds timeout, Milliseconds hello_timeout) {
  const Time deadline = Clock::now() + hello_timeout;
  for (bool retried = false;; retried = true) {
    FoundDaemon found = find();
    const bool is_private = found.private_daemon != nullptr;
    try {
      return std::make_shared<Session>(std::move(found), timeout, hello_timeout);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDaemonLost) throw;
      // An idle private daemon may have been exiting just as this client connected.
      if (is_private && !retried && Clock::now() < deadline) continue;
      throw Error(ErrorCode::kDaemonUnavailable, error.message());
    }
  }
}

Session::Session(FoundDaemon found, Milliseconds timeout, Milliseconds hello_timeout)
    : path_(found.path),
      private_daemon_(std::move(found.private_daemon)),
      connection_(found.path, std::move(found.socket), timeout, hello_timeout),
      watchdog_(StartBackgroundThread("gradbus-watch", [this](const auto&) { RunWatchdog(); })) {}

// NOLINTNEXTLINE(bugprone-exception-escape): its formats are checked when compiled.
Session::~Session() { connection_.Close(); }

FoundDaemon Session::FindRestartedDaemon() const {
  std::unique_lock lock(mutex_);
  std::shared_ptr<const PrivateDaemon> daemon = private_daemon_;
  lock.unlock();
  return daemon ? FindPrivateDaemon(std::move(daemon)) : FindDaemon(path_);
}

void Session::FollowTicket(std::string_view ticket) {
  const std::scoped_lock lock(mutex_);
  if (!private_daemon_ || !groups_.empty() || IsTicketOf(ticket, connection_.daemon().address))
    return;
  if (auto daemon = PrivateDaemonOfTicket(ticket)) {
    private_daemon_ = std::move(daemon);
    connection_.Close();
  }
}

bool Session::Lost() {
  const std::optional<Error> loss = connection_.AwaitLoss(Milliseconds(0));
  if (loss) FailGroups(*loss);
  return loss.has_value();
}

void Session::WithdrawBuffers() {
  const std::scoped_lock lock(mutex_);
  for (Group* group : groups_) group->WithdrawBuffers();
}

void Session::Watch(Group& group) {
  const std::scoped_lock lock(mutex_);
  if (loss_) group.OnDaemonLost(*loss_);
  groups_.push_back(&group);
}

void Session::Forget(Group& group) {
  const std::scoped_lock lock(mutex_);
  std::erase(groups_, &group);
}

void Session::FailGroups(const Error& loss) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(loss_, loss)) return;
  for (Group* group : groups_) group->OnDaemonLost(loss);
}

void Session::RunWatchdog() {
  for (;;) {
    if (const auto loss = connection_.AwaitLoss(kWatchdogInterval)) return FailGroups(*loss);
    const std::scoped_lock lock(mutex_);
    for (Group* group : groups_) group->CheckDaemon(kWatchdogInterval);
  }
}

}  // namespace gradbus::client
