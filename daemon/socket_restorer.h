#pragma once

#include <sys/stat.h>

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/unique_fd.h"
#include "daemon/session/listener.h"

namespace gradbus {

// Puts the daemon's folder, lock and sockets back after something has removed them, such as a
// cleaner of temporary files. It leaves them alone while another daemon has taken their place.
//
// It has a thread of its own, which sleeps until the folder changes or a client misses the socket.
class SocketRestorer {
 public:
  // Borrows the lock and the listeners. It calls `on_restored` on its thread after each repair.
  SocketRestorer(std::string socket, session::SocketLock& lock,
                 std::vector<session::Listener*> listeners, std::function<void()> on_restored);
  ~SocketRestorer();

 private:
  void Run();
  // Waits until `timeout` has passed, a client asks, or if `for_changes` the folder changes.
  void Wait(Milliseconds timeout, bool for_changes);
  // Returns whether the kernel will report the next change.
  bool WatchFolders() const;
  bool Intact() const;
  void Restore();
  void RestoreFolder() const;

  const std::string socket_;
  const std::string folder_;
  session::SocketLock& lock_;
  const std::vector<session::Listener*> listeners_;
  const std::function<void()> on_restored_;
  struct stat folder_status_{};  // As it last was while the sockets were in it.
  std::string last_error_;

  const UniqueFd stop_;
  const UniqueFd changes_;   // An inotify descriptor, if the user has one left.
  const UniqueFd requests_;  // Listens at shm::RestoreAddress().
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace gradbus
