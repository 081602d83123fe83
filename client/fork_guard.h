#pragma once

#include "base/unique_fd.h"

namespace gradbus::client {

// Closes a socket in forked children, so that a data loader cannot keep a dead trainer's session
// open or speak in its name.
class ForkGuard {
 public:
  // Borrows `socket`, which must outlive it. Without one it only notices the fork.
  explicit ForkGuard(UniqueFd* socket = nullptr);
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

  // Whether this is a child's copy. A child has none of the client's threads, and its locks may
  // be held, so it must leave the client alone.
  bool forked() const { return forked_; }

 private:
  static void AfterForkInChild();

  UniqueFd* const socket_;
  bool forked_ = false;
};

}  // namespace gradbus::client
