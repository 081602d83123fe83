#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "client/allocator.h"
#include "client/fork_guard.h"
#include "client/gpu/device_contexts.h"
#include "client/group.h"
#include "client/include/gradbus.h"
#include "client/session.h"

// Implements the C ABI's client. It owns the memory and the groups, which outlive a daemon, and the
// session with the current daemon. Any thread may call it.
struct gradbus_client {
 public:
  explicit gradbus_client(const gradbus_client_options& options);
  ~gradbus_client();

  bool forked() const { return fork_guard_.forked(); }
  std::shared_ptr<gradbus::client::Connection> connection() const;
  gradbus::client::Allocator& allocator() { return allocator_; }
  gradbus::client::DeviceContexts& devices() { return devices_; }

  // Connects to the restarted daemon if the current one is lost. It must answer by `deadline`.
  void Reconnect(gradbus::Time deadline = gradbus::kNever);

  // Joins without waiting for the other ranks. The client owns the handle until it leaves.
  gradbus_group* Join(const gradbus_group_options& options);
  // Both leave the group. The first passes a failure that nobody has heard of to FailAtExit().
  void Leave(gradbus_group* group);
  void Remove(gradbus_group* group);

  // Sends `join` and returns the new generation. `earlier` is the rank's last one, or null.
  std::shared_ptr<gradbus::client::Group> OpenGroup(gradbus::shm::Join join,
                                                    const gradbus::client::Group* earlier);

 private:
  std::shared_ptr<gradbus::client::Session> session() const;

  const gradbus::client::ForkGuard fork_guard_;
  std::mutex reconnect_mutex_;
  mutable std::mutex mutex_;  // Guards session_ and groups_.
  std::shared_ptr<gradbus::client::Session> session_;
  gradbus::client::Allocator allocator_;
  gradbus::client::DeviceContexts devices_;
  std::atomic<uint64_t> last_channel_ = 0;
  std::vector<std::unique_ptr<gradbus_group>> groups_;
};
