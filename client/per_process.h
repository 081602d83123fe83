#pragma once

#include <pthread.h>

namespace gradbus::client {

// Returns the process's one T, which is never destroyed, since clients may outlive static
// destructors. A forked child gets a new one, as its parent's threads may hold the old one's locks.
template <class T>
T& PerProcess() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T; });
    return new T;
  }();
  return *instance;
}

}  // namespace gradbus::client
