#pragma once

#include <pthread.h>

#include <csignal>
#include <thread>
#include <utility>

namespace gradbus::client {

// Runs `function(stop_token)` on a new thread; every thread of the library starts here. The thread
// blocks all signals, so that the trainer's handlers run on the trainer's own threads.
template <class Function>
std::jthread StartBackgroundThread(const char* name, Function function) {
  struct BlockSignals {
    BlockSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~BlockSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before{};
  } const inherited;
  return std::jthread([name, function = std::move(function)](const std::stop_token& stop) {
    pthread_setname_np(pthread_self(), name);
    function(stop);
  });
}

}  // namespace gradbus::client
