#include "client/gpu/stream_gate.h"

#include <unistd.h>

#include <algorithm>

#include "client/include/gradbus.h"
#include "client/standard_error.h"
#include "shm/channel.h"

namespace gradbus::client {
namespace {

std::atomic<bool> recovery_enabled = false;

}  // namespace

void StreamGate::EndProcess(const Error& cause, bool in_graph) {
  // Several groups often fail together. The first prints its cause, and the others block here.
  static std::mutex first;
  first.lock();
  PrintLine(cause.message());
  PrintLine(fmt::format(
      "process {} ends with code {}, because a CUDA {} waits for that operation and would go on "
      "without its result; {}",
      getpid(), GRADBUS_EXIT_STREAM_FAILED, in_graph ? "graph" : "stream",
      in_graph ? "a graph cannot recover from a failure"
               : "to handle such failures instead, call gradbus.enable_recovery(), or "
                 "gradbus_enable_recovery() in C"));
  _exit(GRADBUS_EXIT_STREAM_FAILED);
}

void StreamGate::EnableRecovery() { recovery_enabled = true; }

bool StreamGate::recovers() { return recovery_enabled; }

bool StreamGate::NoteWait(uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  if (!opened_ && !recovery_enabled) last_awaited_ = std::max(last_awaited_.load(), sequence);
  return !opened_;
}

bool StreamGate::NoteReplay(uint64_t sequence) {
  const std::scoped_lock lock(mutex_);
  replays_ = true;
  last_awaited_ = sequence;
  return !opened_;
}

void StreamGate::Open(uint64_t last_success, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  if (last_awaited_ > last_success) EndProcess(cause, replays_);
  opened_ = true;
  gate_.fetch_or(shm::kGateOpen);
}

}  // namespace gradbus::client
