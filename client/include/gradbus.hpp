// gradbus for C++20: owning handles over gradbus.h, with exceptions for errors.
//
// Groups and buffers keep their client alive. A fence must not outlive its group.
//
// SPDX-License-Identifier: Apache-2.0
#ifndef GRADBUS_HPP_
#define GRADBUS_HPP_

#if __cplusplus < 202002L
#error "gradbus.hpp needs C++20; compile with -std=c++20, or include gradbus.h"
#else

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "gradbus.h"

// The inline namespace keeps these names apart from the library's own at link time.
namespace gradbus::inline api {

class Exception : public std::runtime_error {
 public:
  // Builds the exception from this thread's last error.
  explicit Exception(gradbus_status status)
      : std::runtime_error(gradbus_last_error()),
        status_(status),
        rank_count_(gradbus_last_error_ranks(ranks_.data())),
        touched_(gradbus_last_error_touched()) {}

  gradbus_status status() const { return status_; }
  // Returns the ranks at fault.
  std::span<const int> ranks() const { return {ranks_.data(), rank_count_}; }
  // Returns what may have been partly written, as gradbus_touched flags.
  uint32_t touched() const { return touched_; }

 private:
  gradbus_status status_;
  std::array<int, GRADBUS_MAX_LISTED_RANKS> ranks_{};
  size_t rank_count_;
  uint32_t touched_;
};

// Throws for an error. Otherwise returns whether the call is done rather than pending.
inline bool Check(gradbus_status status) {
  if (status != GRADBUS_OK && status != GRADBUS_PENDING) throw Exception(status);
  return status == GRADBUS_OK;
}

// The gradbus_dtype of T. Specialize it for your own 8-bit and 16-bit floating-point types.
template <class T>
inline constexpr gradbus_dtype kTypeOf = [] {
  if constexpr (std::is_same_v<T, float>) {
    return GRADBUS_FLOAT32;
  } else if constexpr (std::is_same_v<T, double>) {
    return GRADBUS_FLOAT64;
  } else {
    static_assert(std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) <= 8,
                  "specialize gradbus::kTypeOf for this type");
    constexpr bool kSigned = std::is_signed_v<T>;
    if (sizeof(T) == 1) return kSigned ? GRADBUS_INT8 : GRADBUS_UINT8;
    if (sizeof(T) == 2) return kSigned ? GRADBUS_INT16 : GRADBUS_UINT16;
    if (sizeof(T) == 4) return kSigned ? GRADBUS_INT32 : GRADBUS_UINT32;
    return kSigned ? GRADBUS_INT64 : GRADBUS_UINT64;
  }
}();

// A Buffer, vector, array or span. It must outlive the operation, so temporaries do not qualify.
template <class R>
concept Tensor = std::ranges::contiguous_range<R> && std::ranges::sized_range<R> &&
                 std::ranges::borrowed_range<R>;

class Fence {
 public:
  Fence(gradbus_group* group, gradbus_fence fence) : group_(group), fence_(fence) {}

  bool Test() const { return Check(gradbus_test(group_, fence_)); }
  void Wait() const { Check(gradbus_wait(group_, fence_, GRADBUS_FOREVER)); }
  // Waits up to `timeout`, and returns false if the operation is still running.
  bool WaitFor(std::chrono::milliseconds timeout) const {
    return Check(gradbus_wait(group_, fence_, std::max<int64_t>(timeout.count(), 0)));
  }
  // Holds the stream's later work until an operation on GPU memory is done, and blocks no thread.
  // If the operation then fails, the process ends; see gradbus_enable_recovery.
  void WaitOn(void* stream) const { Check(gradbus_stream_wait(group_, fence_, stream)); }
  // Returns a descriptor that becomes readable when Wait() would not block. The caller closes it.
  int OpenFd() const {
    int fd = -1;
    Check(gradbus_fence_fd(group_, fence_, &fd));
    return fd;
  }
  // Waits for the operation, and returns the statistics of its result.
  gradbus_result Result() const {
    Wait();
    gradbus_result result = GRADBUS_RESULT_INIT;
    Check(gradbus_get_result(group_, fence_, &result));
    return result;
  }

 private:
  gradbus_group* group_;
  gradbus_fence fence_;
};

// An array in memory from gradbus_alloc, which the daemon reduces with no copy.
template <class T>
class Buffer {
 public:
  T* data() const { return memory_.get(); }
  size_t size() const { return memory_ ? size_ : 0; }
  T* begin() const { return data(); }
  T* end() const { return data() + size(); }
  T& operator[](size_t index) const { return data()[index]; }

 private:
  friend class Client;
  struct Free {
    void operator()(T* memory) const { gradbus_free(client.get(), memory); }
    std::shared_ptr<gradbus_client> client;
  };

  Buffer(std::unique_ptr<T, Free> memory, size_t size) : memory_(std::move(memory)), size_(size) {}

  std::unique_ptr<T, Free> memory_;
  size_t size_;
};

// The options of Group::Rejoin(). Zero takes the default of gradbus_rejoin_options.
struct RejoinOptions {
  bool shrink = false;
  std::chrono::milliseconds timeout{};
};

// Describes a part of a rank's state. `flags` are gradbus_buffer_flag values. It borrows the rest.
template <Tensor Data>
gradbus_buffer SnapshotBuffer(const char* name, Data&& data, uint32_t flags = 0) {
  static_assert(std::is_trivially_copyable_v<std::ranges::range_value_t<Data> >);
  gradbus_buffer buffer = GRADBUS_BUFFER_INIT;
  buffer.name = name;
  buffer.data = std::ranges::data(data);
  buffer.bytes = std::span(data).size_bytes();
  buffer.flags = flags;
  return buffer;
}

class Group {
 public:
  int rank() const { return gradbus_rank(get()); }
  int world_size() const { return gradbus_world_size(get()); }
  uint32_t generation() const { return gradbus_generation(get()); }
  gradbus_group* get() const { return group_.get(); }

  // Submits any operation, including lists, casts, scales and uneven chunks.
  Fence Submit(const gradbus_op& op) {
    gradbus_fence fence = 0;
    Check(gradbus_submit(group_.get(), &op, &fence));
    return {get(), fence};
  }

  // Reduces in place. For GPU memory, pass spans of it and the stream that fills them.
  template <Tensor Data>
  Fence AllReduce(Data&& data, gradbus_reduction reduction = GRADBUS_SUM, void* stream = nullptr) {
    return AllReduce(data, data, reduction, stream);
  }
  // In these three, the output's type may be another floating-point type than the input's.
  template <Tensor In, Tensor Out>
  Fence AllReduce(In&& input, Out&& output, gradbus_reduction reduction = GRADBUS_SUM,
                  void* stream = nullptr) {
    CheckSize("output", std::ranges::size(output), std::ranges::size(input));
    return SubmitOne(GRADBUS_ALL_REDUCE, input, output, std::ranges::size(input), reduction,
                     stream);
  }
  template <Tensor In, Tensor Out>
  Fence ReduceScatter(In&& input, Out&& chunk, gradbus_reduction reduction = GRADBUS_SUM,
                      void* stream = nullptr) {
    CheckSize("chunk", std::ranges::size(chunk), ChunkSize(std::ranges::size(input)));
    return SubmitOne(GRADBUS_REDUCE_SCATTER, input, chunk, std::ranges::size(input), reduction,
                     stream);
  }
  template <Tensor In, Tensor Out>
  Fence AllGather(In&& chunk, Out&& output, void* stream = nullptr) {
    CheckSize("chunk", std::ranges::size(chunk), ChunkSize(std::ranges::size(output)));
    return SubmitOne(GRADBUS_ALL_GATHER, chunk, output, std::ranges::size(output), GRADBUS_SUM,
                     stream);
  }
  template <Tensor Data>
  Fence Broadcast(Data&& data, int root, void* stream = nullptr) {
    return SubmitOne(GRADBUS_BROADCAST, data, data, std::ranges::size(data), GRADBUS_SUM, stream,
                     root);
  }
  Fence Barrier() {
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = GRADBUS_BARRIER;
    return Submit(op);
  }
  // These post the two sides of a message. A receive's peer may be GRADBUS_ANY_SOURCE.
  template <Tensor Data>
  Fence Send(Data&& data, int peer, int tag = 0, void* stream = nullptr) {
    return SubmitMessage<Data>(GRADBUS_SEND, std::ranges::data(data), nullptr,
                               std::ranges::size(data), peer, tag, stream);
  }
  template <Tensor Data>
  Fence Receive(Data&& data, int peer, int tag = 0, void* stream = nullptr) {
    return SubmitMessage<Data>(GRADBUS_RECV, nullptr, std::ranges::data(data),
                               std::ranges::size(data), peer, tag, stream);
  }

  // These return where this rank's chunk of `count` elements begins, and how many elements it has.
  size_t ChunkBegin(size_t count, int shard_size = 0) const {
    return gradbus_chunk(count, shard_size > 0 ? shard_size : world_size(), rank()).begin;
  }
  size_t ChunkSize(size_t count, int shard_size = 0) const {
    const auto chunk = gradbus_chunk(count, shard_size > 0 ? shard_size : world_size(), rank());
    return chunk.end - chunk.begin;
  }

  void SetTimeout(std::chrono::milliseconds timeout) {
    Check(gradbus_set_timeout(group_.get(), timeout.count()));
  }
  void Abort(const std::string& reason) { Check(gradbus_abort(group_.get(), reason.c_str())); }

  // Re-forms the group after a failure. Shrinking changes rank() and world_size().
  void Rejoin(const RejoinOptions& options = {}) {
    gradbus_rejoin_options raw = GRADBUS_REJOIN_OPTIONS_INIT;
    if (options.shrink) raw.flags = GRADBUS_SHRINK;
    raw.timeout_ms = options.timeout.count();
    Check(gradbus_rejoin(group_.get(), &raw, GRADBUS_FOREVER));
  }

  // These make the gradbus_snapshot_ calls.
  std::optional<int64_t> AgreeOnSnapshot() {
    int64_t step = GRADBUS_NO_STEP;
    Check(gradbus_snapshot_agree(group_.get(), &step));
    return step != GRADBUS_NO_STEP ? std::optional(step) : std::nullopt;
  }
  void CommitSnapshot(int64_t step, std::span<const gradbus_buffer> buffers) {
    Check(gradbus_snapshot_commit(group_.get(), step, buffers.data(), buffers.size()));
  }
  void WaitForSnapshot() { Check(gradbus_snapshot_wait(group_.get())); }
  void WaitForSnapshotCopies() { Check(gradbus_snapshot_wait_for_copies(group_.get())); }
  uint64_t SnapshotSize(const std::string& name) const {
    uint64_t bytes = 0;
    Check(gradbus_snapshot_size(get(), name.c_str(), &bytes));
    return bytes;
  }
  void RestoreSnapshot(std::span<const gradbus_buffer> buffers) const {
    Check(gradbus_snapshot_restore(get(), buffers.data(), buffers.size()));
  }
  void DiscardSnapshots() { Check(gradbus_snapshot_discard(group_.get())); }

  // Waits for the operations and leaves the group. Throws if one has failed, unless a call has
  // reported that before. The destructor leaves at once, and can only change the exit code.
  void Finish() { Check(gradbus_finish(group_.release(), GRADBUS_FOREVER)); }

 private:
  friend class Client;
  struct Leave {
    void operator()(gradbus_group* group) const { gradbus_leave(group); }
    std::shared_ptr<gradbus_client> client;
  };

  explicit Group(std::unique_ptr<gradbus_group, Leave> group) : group_(std::move(group)) {}

  void CheckSize(const char* what, size_t size, size_t expected) const {
    if (size == expected) return;
    throw std::invalid_argument("rank " + std::to_string(rank()) + ": the " + what + " has " +
                                std::to_string(size) + " elements, but must have " +
                                std::to_string(expected));
  }

  template <class In, class Out>
  Fence SubmitOne(gradbus_kind kind, In& input, Out& output, size_t count,
                  gradbus_reduction reduction, void* stream, int root = 0) {
    gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
    tensor.input = std::ranges::data(input);
    tensor.output = std::ranges::data(output);
    tensor.count = count;
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = kind;
    op.reduction = reduction;
    op.input_type = kTypeOf<std::ranges::range_value_t<In> >;
    op.output_type = kTypeOf<std::ranges::range_value_t<Out> >;
    op.root = root;
    op.tensors = &tensor;
    op.tensor_count = 1;
    op.stream = stream;
    return Submit(op);
  }

  template <class Data>
  Fence SubmitMessage(gradbus_kind kind, const void* input, void* output, size_t count, int peer,
                      int tag, void* stream) {
    gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
    tensor.input = input;
    tensor.output = output;
    tensor.count = count;
    gradbus_op op = GRADBUS_OP_INIT;
    op.kind = kind;
    op.input_type = kTypeOf<std::ranges::range_value_t<Data> >;
    op.tensors = &tensor;
    op.tensor_count = 1;
    op.stream = stream;
    op.peer = peer;
    op.tag = tag;
    return Submit(op);
  }

  std::unique_ptr<gradbus_group, Leave> group_;
};

// The options of Client::Join(). Empty and zero fields take the defaults of gradbus_group_options.
struct GroupOptions {
  // NOLINTBEGIN(readability-redundant-member-init): lets callers leave fields out unwarned.
  std::string name{};
  std::string job_name{};
  // NOLINTEND(readability-redundant-member-init)
  std::chrono::milliseconds timeout{};
  uint32_t weight = 0;
};

// A session with the daemon. Copies of a Client share one session.
class Client {
 public:
  // Empty and zero arguments take the defaults of gradbus_client_options.
  explicit Client(const std::string& socket = "", std::chrono::milliseconds timeout = {}) {
    gradbus_client_options options = GRADBUS_CLIENT_OPTIONS_INIT;
    options.socket = OrNull(socket);
    options.timeout_ms = timeout.count();
    gradbus_client* client = nullptr;
    Check(gradbus_connect(&options, &client));
    client_.reset(client, gradbus_disconnect);
  }

  gradbus_client* get() const { return client_.get(); }

  std::string CreateTicket() const {
    std::array<char, GRADBUS_TICKET_SIZE> ticket{};
    Check(gradbus_ticket_create(get(), ticket.data()));
    return ticket.data();
  }

  template <class T>
  Buffer<T> Allocate(size_t count) const {
    static_assert(std::is_trivially_copyable_v<T>);
    void* memory = nullptr;
    Check(
        gradbus_alloc(get(), count > SIZE_MAX / sizeof(T) ? SIZE_MAX : count * sizeof(T), &memory));
    return {{static_cast<T*>(memory), {client_}}, count};
  }

  // Spares an allocation from cudaMalloc the staging copies. Call Unshare() before freeing it.
  void Share(const void* memory) const { Check(gradbus_share(get(), memory)); }
  // Has the daemon unmap a GPU allocation. Null means all of them.
  void Unshare(const void* memory) const { Check(gradbus_unshare(get(), memory)); }

  Group Join(const std::string& ticket, int rank, int world_size,
             const GroupOptions& options = {}) const {
    gradbus_group_options raw = GRADBUS_GROUP_OPTIONS_INIT;
    raw.ticket = OrNull(ticket);
    raw.rank = rank;
    raw.world_size = world_size;
    raw.name = OrNull(options.name);
    raw.job_name = OrNull(options.job_name);
    raw.timeout_ms = options.timeout.count();
    raw.weight = options.weight;
    gradbus_group* group = nullptr;
    Check(gradbus_join(get(), &raw, &group));
    return Group({group, {client_}});
  }
  // Joins with the rank and the job that the launcher has set.
  Group Join(const GroupOptions& options = {}) const { return Join("", 0, 0, options); }

 private:
  static const char* OrNull(const std::string& text) {
    return text.empty() ? nullptr : text.c_str();
  }

  std::shared_ptr<gradbus_client> client_;
};

}  // namespace gradbus::inline api

#endif  // C++20
#endif  // GRADBUS_HPP_
