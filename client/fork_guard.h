#pragma once

#include "base/unique_fd.h"

namespace gradbus::client {

// Closes a socket in forked children, so that a data loader cannot keep a dead trainer's session
// open or send messages on it.
class ForkGuard {
 public:
  // Borrows `socket`, which must outlive it. Without one it only notices the fork.
  explicit ForkGuard(UniqueFd* socket = nullptr);
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

  // Returns whether this is a forked child's copy. A child has none of the client's threads, and
  // its locks may be held, so it must not use the client.
  bool forked() const { return forked_; }

 private:
  static void AfterForkInChild();

  UniqueFd* const socket_;
  bool forked_ = false;
};

}  // namespace gradbus::client
