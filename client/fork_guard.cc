#include "client/fork_guard.h"

#include <pthread.h>

#include <mutex>
#include <vector>

namespace gradbus::client {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<ForkGuard*> guards;
};

// Never destroyed, since clients may outlive static destructors.
Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

}  // namespace

ForkGuard::ForkGuard(UniqueFd* socket) : socket_(socket) {
  [[maybe_unused]] static const int installed = pthread_atfork(
      [] { TheRegistry().mutex.lock(); }, [] { TheRegistry().mutex.unlock(); }, AfterForkInChild);
  const std::scoped_lock lock(TheRegistry().mutex);
  TheRegistry().guards.push_back(this);
}

ForkGuard::~ForkGuard() {
  const std::scoped_lock lock(TheRegistry().mutex);
  std::erase(TheRegistry().guards, this);
}

void ForkGuard::AfterForkInChild() {
  for (ForkGuard* guard : TheRegistry().guards) {
    guard->forked_ = true;
    if (guard->socket_ != nullptr) guard->socket_->Reset();
  }
  TheRegistry().mutex.unlock();
}

}  // namespace gradbus::client
