#include "client/fence_tracker.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "base/spin.h"
#include "client/await_signal.h"
#include "client/background_thread.h"
#include "client/liveness_futex.h"

namespace gradbus::client {

namespace {

// A thread that waits for other ranks in the exchange looks for a failure this often.
constexpr Milliseconds kExchangePollInterval{5};

}  // namespace

FenceTracker::FenceTracker(const shm::Channel& channel, Stager& stager, int world_size)
    : header_(channel.header()),
      stager_(stager),
      world_size_(world_size),
      gate_(header_.gate),
      thread_(
          StartBackgroundThread("gradbus-stage", [this](const auto& stop) { RunThread(stop); })) {}

FenceTracker::~FenceTracker() {
  thread_.request_stop();
  header_.idle_signal.Notify();
  header_.step_signal.Notify();
  thread_.join();
  SignalWatchers(UINT64_MAX);
}

uint64_t FenceTracker::CompletedOnHost() const {
  // `completed` is read first, because an operation reaches the stager before it can complete.
  const uint64_t completed = header_.completed.load(std::memory_order_acquire);
  return std::min(completed, stager_.oldest() - 1);
}

uint64_t FenceTracker::Finished() const {
  // `completed` is read first, because a copy back is expected before its operation can complete.
  const uint64_t completed = CompletedOnHost();
  const uint64_t copied = header_.copied_back.load(std::memory_order_acquire);
  if (last_copy_back_.load(std::memory_order_acquire) <= copied) return completed;
  const std::scoped_lock lock(copy_backs_mutex_);
  const auto next = std::ranges::upper_bound(copy_backs_, copied);
  return next == copy_backs_.end() ? completed : std::min(completed, *next - 1);
}

void FenceTracker::ExpectCopyBack(uint64_t sequence) {
  const std::scoped_lock lock(copy_backs_mutex_);
  const uint64_t copied = header_.copied_back.load(std::memory_order_acquire);
  copy_backs_.erase(copy_backs_.begin(), std::ranges::upper_bound(copy_backs_, copied));
  copy_backs_.push_back(sequence);
  last_copy_back_.store(sequence, std::memory_order_release);
}

bool FenceTracker::CopiesOutstanding() const {
  return CopyingBack() ||
         (failed() && !stream_failed_ && header_.copied_back.load() < last_queued_copy_back_);
}

void FenceTracker::AwaitQueuedCopies(Milliseconds timeout) const {
  const Time deadline = Clock::now() + timeout;
  while (header_.copied_back.load() < last_queued_copy_back_ && !stream_failed_ &&
         Clock::now() < deadline) {
    std::this_thread::sleep_for(kStreamPollInterval);
  }
}

bool FenceTracker::CopyingBack() const {
  const uint64_t completed = CompletedOnHost();
  return Finished() < completed && !stream_failed_;
}

bool FenceTracker::failed() const {
  return header_.failed.load(std::memory_order_acquire) != 0 || failed_locally_.load();
}

std::optional<uint64_t> FenceTracker::StagedByCaller(uint64_t sequence) const {
  const uint64_t oldest = stager_.oldest();
  if (oldest > sequence || oldest <= delegated_.load()) return std::nullopt;
  return oldest;
}

bool FenceTracker::Poll(uint64_t sequence) {
  if (!failed()) {
    if (const auto staged = StagedByCaller(sequence)) stager_.CatchUp(*staged);
    return sequence <= Finished();
  }
  RecordFailure();
  const bool succeeded = sequence <= last_success_;
  if (succeeded && sequence <= Finished()) return true;
  if (succeeded && !stream_failed_) return false;
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  throw Error(succeeded ? *local_failure_ : *failure_);
}

bool FenceTracker::Wait(uint64_t sequence, Milliseconds timeout) {
  const Time start = Clock::now();
  if (timeout.count() == 0 || !StagedByCaller(sequence))
    return WaitUntil(sequence, start, start + timeout);
  const auto leave = [](FenceTracker* tracker) {
    --tracker->header_.waiters;
    tracker->DelegateIfUnattended();
  };
  ++header_.waiters;
  const std::unique_ptr<FenceTracker, decltype(leave)> waiter(this, leave);
  return WaitUntil(sequence, start, start + timeout);
}

void FenceTracker::DelegateIfUnattended() {
  if (header_.waiters.load() != 0 || failed()) return;
  const uint64_t decided = header_.verdict.load() / 2;
  if (decided >= stager_.oldest() && decided > delegated_.load()) Delegate(decided);
}

void FenceTracker::AwaitStager(shm::Signal& signal, uint32_t seen, Time now, Time deadline) const {
  // Another thread has begun or ended an exchange, so nobody may notify this signal any more.
  if (&signal != &stager_.signal()) return;
  if (&signal != &header_.step_signal) deadline = std::min(deadline, now + kExchangePollInterval);
  AwaitSignal(signal, seen, now, deadline, world_size_);
}

bool FenceTracker::WaitUntil(uint64_t sequence, Time start, Time deadline) {
  for (;;) {
    const uint32_t fences_seen = header_.fence_signal.Read();
    shm::Signal& steps = stager_.signal();
    const uint32_t steps_seen = steps.Read();
    const bool copying = CopyingBack();
    try {
      if (Poll(sequence)) return true;
    } catch (const Error&) {
      // The failure waits for earlier copies, since its caller may then reuse their memory too.
      if (!CopyingBack()) throw;
    }
    const Time now = Clock::now();
    if (now >= deadline) return false;
    // The waiter works, step by step, on whatever was not delegated to the thread. Delegate() wakes
    // such a waiter, since the thread's last copy would not.
    const bool stages = StagedByCaller(sequence).has_value();
    if (stages && stager_.Advance()) continue;
    const bool imminent = header_.imminent.load(std::memory_order_relaxed) == sequence;
    const Time until = std::min(deadline, copying ? now + kStreamPollInterval : kNever);
    if (imminent && now < start + kSpinTime) {
      CpuRelax();
    } else if (stages) {
      AwaitStager(steps, steps_seen, now, until);
    } else {
      AwaitSignal(header_.fence_signal, fences_seen, now, until, world_size_);
    }
  }
}

Error FenceTracker::Cause() const {
  if (header_.failed.load(std::memory_order_acquire) != 0) return header_.failure.ToError();
  return *local_failure_;  // NOLINT(bugprone-unchecked-optional-access)
}

void FenceTracker::OpenGate() {
  if (!gate_.opened()) gate_.Open(header_.completed.load(std::memory_order_acquire), Cause());
}

void FenceTracker::RecordFailure() {
  std::call_once(failure_recorded_, [this] {
    // The gate comes first, so that no caller sees a failure that is to end the process.
    OpenGate();
    // Finished steps are still copied out, so a rank that leaves early cannot fail a slower one.
    while (stager_.oldest() <= header_.completed.load() && stager_.Advance()) {
    }
    stager_.Stop();
    last_success_ = CompletedOnHost();
    last_started_ = header_.started.load();
    failure_ = Cause();
  });
}

std::optional<Error> FenceTracker::Failure() {
  if (!failed()) return std::nullopt;
  RecordFailure();
  return failure_;
}

uint64_t FenceTracker::LastSuccess() const {
  return stream_failed_ ? std::min(last_success_, Finished()) : last_success_;
}

uint64_t FenceTracker::Revoke() {
  header_.revoked.store(1);
  return header_.started.load();
}

void FenceTracker::FailLocally(Error error) {
  Revoke();
  std::call_once(local_failure_set_, [&] { local_failure_ = std::move(error); });
  failed_locally_ = true;
  header_.idle_signal.Notify();
  header_.fence_signal.Notify();
  header_.step_signal.Notify();
}

void FenceTracker::FailStagingStream(Error error) {
  FailLocally(std::move(error));
  stream_failed_ = true;
}

void FenceTracker::Delegate(uint64_t sequence) {
  {
    const std::scoped_lock lock(mutex_);
    delegated_ = std::max(delegated_.load(), sequence);
  }
  // The thread is either idle or waiting for the daemon.
  header_.idle_signal.Notify();
  header_.step_signal.Notify();
}

UniqueFd FenceTracker::OpenDescriptor(uint64_t sequence) {
  UniqueFd event = UniqueFd::Checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd");
  // The caller may close its copy at any time, and the number may then mean another file.
  UniqueFd copy = UniqueFd::Checked(fcntl(event.get(), F_DUPFD_CLOEXEC, 0), "copy an eventfd");
  {
    const std::scoped_lock lock(mutex_);
    watchers_.push_back({sequence, std::move(event)});
  }
  Delegate(sequence);
  return copy;
}

void FenceTracker::SignalWatchers(uint64_t through) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(watchers_, [through](const Watcher& watcher) {
    if (watcher.sequence > through) return false;
    eventfd_write(watcher.event.get(), 1);
    return true;
  });
}

// Sleeps until the thread has work. A failure opens the gate here but is not recorded yet, because
// that would copy small results out, and the trainer may be about to leave without them.
void FenceTracker::AwaitDelegation(uint64_t finished, const std::stop_token& stop) {
  for (;;) {
    const uint32_t seen = header_.idle_signal.Read();
    if (failed()) OpenGate();
    DelegateIfUnattended();
    if (const std::scoped_lock lock(mutex_);
        stop.stop_requested() || delegated_ > finished || !watchers_.empty()) {
      return;
    }
    header_.idle_signal.Sleep(seen, kNever);
  }
}

void FenceTracker::RunThread(const std::stop_token& stop) {
  const LivenessFutex liveness(header_.liveness);
  while (!stop.stop_requested()) {
    shm::Signal& steps = stager_.signal();
    const uint32_t seen = steps.Read();
    const bool has_failed = failed();
    if (has_failed) RecordFailure();
    const bool advanced = stager_.Advance();
    const bool copying = CopyingBack();
    const uint64_t finished = has_failed && !copying ? UINT64_MAX : Finished();
    SignalWatchers(finished);
    if (advanced) continue;
    if (delegated_ <= finished) {
      AwaitDelegation(finished, stop);
    } else if (!stop.stop_requested()) {
      const Time now = Clock::now();
      AwaitStager(steps, seen, now, copying ? now + kStreamPollInterval : kNever);
    }
  }
}

}  // namespace gradbus::client
