#include "client/xla/device_rendezvous.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

namespace gradbus::ffi {
namespace {

// No event fires when a group fails, so devices that wait for a missing one poll.
constexpr std::chrono::milliseconds kCheckInterval{100};

struct Rendezvous {
  std::condition_variable changed;
  int32_t arrived = 0;
  int32_t first_ordinal = INT32_MAX;
  std::optional<xla::ffi::Error> outcome;
};

struct RendezvousTable {
  std::mutex mutex;  // Guards the entries too.
  // Holds those that still miss a device, by group and run.
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<Rendezvous>> open;
};

}  // namespace

xla::ffi::Error RunOnFirstDevice(const DeviceCall& call,
                                 const std::function<xla::ffi::Error()>& run,
                                 const std::function<xla::ffi::Error()>& check) {
  static auto* const table = new RendezvousTable;  // XLA's threads outlive static destructors.
  const std::pair key(call.group, call.run);
  std::unique_lock lock(table->mutex);
  const std::shared_ptr<Rendezvous> rendezvous =
      table->open.try_emplace(key, std::make_shared<Rendezvous>()).first->second;
  rendezvous->first_ordinal = std::min(rendezvous->first_ordinal, call.ordinal);
  if (++rendezvous->arrived == call.devices) {
    table->open.erase(key);
    rendezvous->changed.notify_all();
  }

  const auto closed = [&] { return rendezvous->arrived == call.devices || rendezvous->outcome; };
  while (!rendezvous->changed.wait_for(lock, kCheckInterval, closed)) {
    lock.unlock();
    xla::ffi::Error failure = check();
    lock.lock();
    if (failure.failure() && !closed()) {
      table->open.erase(key);
      rendezvous->outcome = std::move(failure);
      rendezvous->changed.notify_all();
    }
  }

  if (!rendezvous->outcome && rendezvous->first_ordinal == call.ordinal) {
    lock.unlock();
    xla::ffi::Error outcome = run();
    lock.lock();
    rendezvous->outcome = std::move(outcome);
    rendezvous->changed.notify_all();
  }
  while (!rendezvous->outcome) rendezvous->changed.wait(lock);
  return *rendezvous->outcome;
}

}  // namespace gradbus::ffi
