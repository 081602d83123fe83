#include "client/client.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/membership.h"
#include "client/background_thread.h"
#include "client/discovery.h"
#include "client/ticket.h"
#include "shm/endpoint.h"

namespace gradbus::client {
namespace {

constexpr Milliseconds kWatchdogInterval{250};

std::unique_ptr<Connection> Connect(const gradbus_client_options& options) {
  std::optional<std::string> chosen;
  if (options.socket != nullptr) chosen = options.socket;
  const Milliseconds patience =
      options.timeout_ms == 0 ? shm::kDaemonPatience : BoundedTimeout(options.timeout_ms);
  const Time deadline = Clock::now() + patience;
  for (bool retried = false;; retried = true) {
    FoundDaemon found = FindDaemon(chosen);
    try {
      return std::make_unique<Connection>(found.path, std::move(found.socket), patience);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDaemonLost) throw;
      // A private daemon may have been leaving for idleness just as this client knocked.
      if (found.is_private && !retried && Clock::now() < deadline) continue;
      throw Error(ErrorCode::kDaemonUnavailable, error.message());
    }
  }
}

shm::Join JoinMessage(const gradbus_group_options& options, uint64_t daemon_address) {
  CheckRank(options.rank, options.world_size);
  const char* name = options.name != nullptr ? options.name : "world";
  const char* job = options.job_name != nullptr ? options.job_name : program_invocation_short_name;
  CheckNameLength(name, "group");
  CheckNameLength(job, "job");
  shm::Join join;
  join.timeout_ms = options.timeout_ms;
  join.rank = options.rank;
  join.world_size = options.world_size;
  join.secret = decltype(join.secret)::Of(
      SecretOfTicket(options.ticket != nullptr ? options.ticket : "", daemon_address));
  join.job_name = decltype(join.job_name)::Of(job);
  join.group_name = decltype(join.group_name)::Of(name);
  return join;
}

}  // namespace
}  // namespace gradbus::client

gradbus_group::gradbus_group(gradbus_client& owner, const gradbus::shm::Join& join)
    : client(owner), group(owner.connection(), owner.allocator(), owner.gpus(), join) {}

gradbus_client::gradbus_client(const gradbus_client_options& options)
    : connection_(gradbus::client::Connect(options)),
      allocator_(*connection_),
      gpus_(*connection_),
      watchdog_(
          gradbus::client::StartBackgroundThread("gradbus-watch", [this] { RunWatchdog(); })) {}

gradbus_client::~gradbus_client() {
  while (!groups_.empty()) Leave(groups_.back().get());
  connection_->Close();
  watchdog_.join();
}

gradbus_group* gradbus_client::Join(const gradbus_group_options& options) {
  gradbus::shm::Join join = gradbus::client::JoinMessage(options, connection_->daemon().address);
  join.channel = ++last_channel_;
  auto owned = std::make_unique<gradbus_group>(*this, join);
  const std::scoped_lock lock(mutex_);
  if (loss_) owned->group.OnDaemonLost(*loss_);
  return groups_.emplace_back(std::move(owned)).get();
}

void gradbus_client::Leave(gradbus_group* group) {
  // Destroyed after the lock is released, since leaving waits for the daemon.
  std::unique_ptr<gradbus_group> leaving;
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(groups_, group, &std::unique_ptr<gradbus_group>::get);
  leaving = std::move(*found);
  groups_.erase(found);
}

void gradbus_client::RunWatchdog() {
  using gradbus::client::kWatchdogInterval;
  for (;;) {
    std::optional<gradbus::Error> loss = connection_->AwaitLoss(kWatchdogInterval);
    const std::scoped_lock lock(mutex_);
    if (loss) {
      for (const auto& handle : groups_) handle->group.OnDaemonLost(*loss);
      loss_ = std::move(loss);
      return;
    }
    for (const auto& handle : groups_) handle->group.CheckDaemon(kWatchdogInterval);
  }
}
