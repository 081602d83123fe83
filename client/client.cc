#include "client/client.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "base/membership.h"
#include "client/background_thread.h"
#include "client/discovery.h"
#include "client/launcher.h"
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

// Fills in the rank and the job.
void Identify(const gradbus_group_options& options, const Connection& connection, shm::Join& join) {
  const char* ticket = options.ticket != nullptr ? options.ticket : secure_getenv("GRADBUS_TICKET");
  const bool has_ticket = ticket != nullptr && (ticket == options.ticket || *ticket != 0);
  const bool has_rank = options.world_size != 0;
  const Launch launch = has_ticket && has_rank ? Launch() : FindLaunch().value_or(Launch());
  join.rank = has_rank ? options.rank : launch.rank;
  join.world_size = has_rank ? options.world_size : launch.world_size;
  CheckRank(join.rank, join.world_size);
  const uint64_t address = connection.daemon().address;
  if (has_ticket || (join.world_size == 1 && launch.job.empty())) {
    const std::string text = has_ticket ? ticket : CreateTicket(address);
    join.secret = decltype(join.secret)::Of(SecretOfTicket(text, address));
  } else if (!launch.job.empty()) {
    connection.Require(shm::kFeatureSharding, "rank without a ticket");
    join.launch = decltype(join.launch)::Of(launch.job);
  } else {
    Throw(ErrorCode::kInvalidArgument,
          "there is no ticket, and no launcher says which job this is; pass a ticket, or start the "
          "ranks with gradbus run");
  }
}

shm::Join JoinMessage(const gradbus_group_options& options, const Connection& connection) {
  const char* name = options.name != nullptr ? options.name : "world";
  const char* job = options.job_name != nullptr ? options.job_name : program_invocation_short_name;
  CheckNameLength(name, "group");
  CheckNameLength(job, "job");
  shm::Join join;
  join.timeout_ms = options.timeout_ms;
  Identify(options, connection, join);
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
  gradbus::shm::Join join = gradbus::client::JoinMessage(options, *connection_);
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
