#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

namespace gradbus::client {

// A robust futex that tells the daemon of this process's death: the kernel sets FUTEX_OWNER_DIED in
// `word` if the constructing thread dies while this object lives.
//
// A dying process keeps its sockets until its memory is freed, which takes a tenth of a second for
// each GiB. Robust futexes are released before that. The thread must lock no robust mutex
// meanwhile.
class LivenessFutex {
 public:
  explicit LivenessFutex(std::atomic<uint32_t>& word) {
    head_.futex_offset = reinterpret_cast<intptr_t>(&word) - reinterpret_cast<intptr_t>(&entry_);
    word.store(syscall(SYS_gettid), std::memory_order_relaxed);
    syscall(SYS_get_robust_list, 0, &usual_, &usual_size_);
    syscall(SYS_set_robust_list, &head_, sizeof(head_));
  }
  LivenessFutex(const LivenessFutex&) = delete;
  LivenessFutex& operator=(const LivenessFutex&) = delete;
  ~LivenessFutex() { syscall(SYS_set_robust_list, usual_, sizeof(head_)); }

 private:
  robust_list entry_ = {&head_.list};
  robust_list_head head_ = {{&entry_}, 0, nullptr};
  robust_list_head* usual_ = nullptr;
  size_t usual_size_ = 0;
};

}  // namespace gradbus::client
