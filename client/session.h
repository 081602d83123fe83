#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "client/connection.h"
#include "client/discovery.h"
#include "client/group.h"

namespace gradbus::client {

// One client's session with one daemon: the connection, and a watchdog thread that fails the groups
// when the daemon exits or falls silent. Any thread may call it.
class Session {
 public:
  // Connects to the daemon that `find` returns. The timeouts are those of Connection.
  static std::shared_ptr<Session> Open(const std::function<FoundDaemon()>& find,
                                       Milliseconds timeout, Milliseconds hello_timeout);

  Session(FoundDaemon found, Milliseconds timeout, Milliseconds hello_timeout);
  ~Session();

  Connection& connection() { return connection_; }
  // Connects to the same socket again, since tickets name the daemon by its socket.
  FoundDaemon FindRestartedDaemon() const;
  // Ends a session that has no groups if another private daemon of this node has made `ticket`.
  // FindRestartedDaemon() then connects to that one, where the job's other ranks are.
  void FollowTicket(std::string_view ticket);

  // Returns whether the daemon is known to be lost. If so, every group has failed by now.
  bool Lost();

  // Calls Group::WithdrawBuffers() for every group.
  void WithdrawBuffers();

  // Has the watchdog check `group`, which it borrows until Forget().
  void Watch(Group& group);
  void Forget(Group& group);

 private:
  void RunWatchdog();
  void FailGroups(const Error& loss);

  const std::string path_;
  std::shared_ptr<const PrivateDaemon> private_daemon_;  // mutex_ guards it.
  Connection connection_;

  mutable std::mutex mutex_;
  std::vector<Group*> groups_;
  std::optional<Error> loss_;  // Set when the groups have been failed.
  std::jthread watchdog_;
};

}  // namespace gradbus::client
