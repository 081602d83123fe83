#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <vector>

#include "client/group.h"

namespace gradbus::client::snapshot {

// The reason with which a rank that gives up aborts the group.
inline constexpr const char* kInterrupted = "it was interrupted while it waited for a snapshot";

// The few operations that snapshots need, on one generation of a group. It never moves on to the
// next, so nothing that was begun before a failure can reach the re-formed group.
class Peers {
 public:
  // `give_up` is asked now and then during a wait. If it returns true, the group is aborted.
  Peers(std::shared_ptr<Group> group, std::function<bool()> give_up);
  Peers(const Peers&) = delete;
  Peers& operator=(const Peers&) = delete;
  // Aborts the group if messages are still open, and waits until they touch no memory.
  ~Peers();

  int rank() const { return place_.rank; }
  int world_size() const { return place_.world_size; }

  // These return what each rank has passed. For the second, all ranks pass the same `longest`.
  template <class T>
  std::vector<T> AllGather(const T& own) {
    return AllGatherPadded(std::vector{own}, 1);
  }
  template <class T>
  std::vector<T> AllGatherPadded(std::vector<T> own, size_t longest) {
    static_assert(std::is_trivially_copyable_v<T>);
    own.resize(longest);
    std::vector<T> all(longest * world_size());
    if (longest != 0) AllGatherBytes(own.data(), std::as_writable_bytes(std::span(all)));
    return all;
  }
  template <class T>
  std::vector<std::vector<T>> AllGatherLists(const std::vector<T>& own) {
    const std::vector<size_t> counts = AllGather(own.size());
    const size_t longest = std::ranges::max(counts);
    const std::vector<T> all = AllGatherPadded(own, longest);
    std::vector<std::vector<T>> lists;
    lists.reserve(counts.size());
    for (size_t rank = 0; rank < counts.size(); ++rank)
      lists.emplace_back(all.data() + (rank * longest),
                         all.data() + (rank * longest) + counts[rank]);
    return lists;
  }
  void Barrier();

  // These post a message. Its memory must outlive this object or WaitForMessages().
  void Send(std::span<const std::byte> bytes, int peer);
  void Receive(std::span<std::byte> bytes, int peer);
  void WaitForMessages();

  // Fails the group for the other ranks, unless it has failed already.
  void Abort(std::string_view reason);

 private:
  void AllGatherBytes(const void* own, std::span<std::byte> all);
  uint64_t Submit(gradbus_kind kind, const void* input, void* output, size_t bytes, int peer = 0);
  void Wait(uint64_t fence);

  const std::shared_ptr<Group> group_;
  const RankAssignment place_;
  const std::function<bool()> give_up_;
  std::vector<uint64_t> messages_;  // The fences of those that are open.
};

}  // namespace gradbus::client::snapshot
