#include "client/client.h"

#include <algorithm>
#include <utility>

#include "client/exit_status.h"
#include "client/group_handle.h"
#include "client/join_message.h"
#include "shm/endpoint.h"

using gradbus::Milliseconds;
using gradbus::client::Connection;
using gradbus::client::Group;
using gradbus::client::Session;

namespace {

std::shared_ptr<Session> Connect(const gradbus_client_options& options) {
  std::optional<std::string> chosen;
  if (options.socket != nullptr) chosen = options.socket;
  const Milliseconds timeout = options.timeout_ms == 0
                                   ? gradbus::shm::kDaemonTimeout
                                   : gradbus::BoundedTimeout(options.timeout_ms);
  return Session::Open([&] { return gradbus::client::FindDaemon(chosen); }, timeout, timeout);
}

std::shared_ptr<Connection> ConnectionOf(const std::shared_ptr<Session>& session) {
  return {session, &session->connection()};
}

}  // namespace

gradbus_client::gradbus_client(const gradbus_client_options& options)
    : session_(Connect(options)), allocator_(connection()), devices_(connection()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): its formats are checked when compiled.
gradbus_client::~gradbus_client() {
  while (!groups_.empty()) Leave(groups_.back().get());
  session_->connection().Close();
}

std::shared_ptr<Session> gradbus_client::session() const {
  const std::scoped_lock lock(mutex_);
  return session_;
}

std::shared_ptr<Connection> gradbus_client::connection() const { return ConnectionOf(session()); }

void gradbus_client::Reconnect(gradbus::Time deadline) {
  const std::scoped_lock one_at_a_time(reconnect_mutex_);
  const std::shared_ptr<Session> lost = session();
  if (!lost->Lost()) return;
  lost->WithdrawBuffers();
  const Milliseconds timeout = lost->connection().timeout();
  const auto left = std::chrono::ceil<Milliseconds>(deadline - gradbus::Clock::now());
  const auto next = Session::Open([&] { return lost->FindRestartedDaemon(); }, timeout,
                                  std::clamp(left, Milliseconds(1), timeout));
  allocator_.Reconnect(ConnectionOf(next));
  devices_.exports().Reconnect(ConnectionOf(next));
  const std::scoped_lock lock(mutex_);
  session_ = next;
}

std::shared_ptr<Group> gradbus_client::OpenGroup(gradbus::shm::Join join, const Group* earlier) {
  const std::shared_ptr<Session> owner = session();
  join.channel = ++last_channel_;
  if (earlier != nullptr) join.earlier_channel = earlier->NumberOn(owner->connection());
  std::shared_ptr<Group> group(new Group(owner->connection(), allocator_, devices_, join),
                               [owner](Group* leaving) {
                                 owner->Forget(*leaving);
                                 delete leaving;
                               });
  owner->Watch(*group);
  return group;
}

gradbus_group* gradbus_client::Join(const gradbus_group_options& options) {
  if (options.ticket != nullptr) session()->FollowTicket(options.ticket);
  Reconnect();
  auto handle =
      std::make_unique<gradbus_group>(*this, gradbus::client::JoinMessage(options, *connection()));
  const std::scoped_lock lock(mutex_);
  return groups_.emplace_back(std::move(handle)).get();
}

void gradbus_client::Leave(gradbus_group* group) {
  if (const auto failure = group->UnreportedFailure(/*or_unfinished=*/false))
    gradbus::client::FailAtExit(failure->message());
  Remove(group);
}

void gradbus_client::Remove(gradbus_group* group) {
  // Destroyed after the lock is released, since leaving waits for the daemon.
  std::unique_ptr<gradbus_group> leaving;
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(groups_, group, &std::unique_ptr<gradbus_group>::get);
  leaving = std::move(*found);
  groups_.erase(found);
}
