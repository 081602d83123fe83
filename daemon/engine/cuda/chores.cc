#include "daemon/engine/cuda/chores.h"

#include <pthread.h>

#include <utility>

namespace gradbus::engine::cuda {

Chores::Chores(std::function<void()> wake)
    : wake_(std::move(wake)), thread_(&Chores::RunThread, this) {}

Chores::~Chores() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_one();
  thread_.join();
}

void Chores::Post(Chore chore) {
  {
    const std::scoped_lock lock(mutex_);
    chores_.push_back(std::move(chore));
  }
  posted_.notify_one();
}

bool Chores::RunFollowUps() {
  if (!has_follow_ups_.load(std::memory_order_relaxed)) return false;
  std::unique_lock lock(mutex_);
  has_follow_ups_ = false;
  std::vector<FollowUp> due = std::exchange(follow_ups_, {});
  lock.unlock();
  for (FollowUp& follow_up : due) follow_up();
  return true;
}

void Chores::RunThread() {
  pthread_setname_np(pthread_self(), "gradbusd-cuda");
  for (;;) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return stopping_ || !chores_.empty(); });
    if (chores_.empty()) return;
    Chore chore = std::move(chores_.front());
    chores_.pop_front();
    lock.unlock();
    FollowUp follow_up = chore();
    if (!follow_up) continue;
    lock.lock();
    follow_ups_.push_back(std::move(follow_up));
    has_follow_ups_ = true;
    wake_();
  }
}

}  // namespace gradbus::engine::cuda
