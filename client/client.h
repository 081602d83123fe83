#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "client/allocator.h"
#include "client/connection.h"
#include "client/gpu/gpus.h"
#include "client/group.h"
#include "client/include/gradbus.h"

// The C ABI's handles.

struct gradbus_group {
  gradbus_group(gradbus_client& owner, const gradbus::shm::Join& join);

  gradbus_client& client;
  gradbus::client::Group group;
};

// A session: its connection, its memory, its groups, and a watchdog thread that fails the groups
// when the daemon exits or falls silent. Any thread may call it.
struct gradbus_client {
 public:
  explicit gradbus_client(const gradbus_client_options& options);
  ~gradbus_client();

  gradbus::client::Connection& connection() { return *connection_; }
  gradbus::client::Allocator& allocator() { return allocator_; }
  gradbus::client::Gpus& gpus() { return gpus_; }

  // Does not wait for the other ranks. The client owns the group until Leave().
  gradbus_group* Join(const gradbus_group_options& options);
  void Leave(gradbus_group* group);

 private:
  void RunWatchdog();

  const std::unique_ptr<gradbus::client::Connection> connection_;
  gradbus::client::Allocator allocator_;
  gradbus::client::Gpus gpus_;
  std::atomic<uint64_t> last_channel_ = 0;

  std::mutex mutex_;
  std::vector<std::unique_ptr<gradbus_group>> groups_;
  std::optional<gradbus::Error> loss_;  // Set when the watchdog has failed the groups.
  std::thread watchdog_;
};
