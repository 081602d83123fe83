// Implements gradbus.h: checks pointers, forwards each call, and turns exceptions into statuses.
#include <cstring>
#include <new>
#include <span>
#include <system_error>
#include <type_traits>
#include <utility>

#include "base/version.h"
#include "client/client.h"
#include "client/exit_status.h"
#include "client/gpu/allocator_hooks.h"
#include "client/gpu/shareable_allocations.h"
#include "client/gpu/stream_gate.h"
#include "client/group_handle.h"
#include "client/include/gradbus.h"
#include "client/sized_struct.h"
#include "client/snapshot/snapshots.h"
#include "client/ticket.h"

namespace gradbus::client {
namespace {

constexpr bool Same(auto internal, int exported) { return static_cast<int>(internal) == exported; }
static_assert(Same(ErrorCode::kInvalidArgument, GRADBUS_INVALID_ARGUMENT) &&
              Same(ErrorCode::kGpuFailed, GRADBUS_GPU_FAILED));
static_assert(Same(DataType::kFloat32, GRADBUS_FLOAT32) &&
              Same(DataType::kFloat8E5M2, GRADBUS_FLOAT8_E5M2));
static_assert(Same(OpKind::kAllReduce, GRADBUS_ALL_REDUCE) &&
              Same(OpKind::kReceive, GRADBUS_RECV) && kAnySource == GRADBUS_ANY_SOURCE);
static_assert(Same(Reduction::kXor, GRADBUS_XOR));
static_assert(Same(kTouchedOutputs, GRADBUS_TOUCHED_OUTPUTS) &&
              Same(kTouchedAccumulators, GRADBUS_TOUCHED_ACCUMULATORS) &&
              Same(kTouchedEarlier, GRADBUS_TOUCHED_EARLIER));
static_assert(RankList::kCapacity == GRADBUS_MAX_LISTED_RANKS);

// A thread's last error. Its size is fixed, so that recording "out of memory" needs no memory.
struct LastError {
  std::array<char, sizeof(shm::WireError)> message{};
  RankList ranks;
  uint32_t touched = 0;
};
thread_local LastError last_error;

gradbus_status Record(ErrorCode code, const char* message, const RankList& ranks = {},
                      uint32_t touched = 0) {
  std::snprintf(last_error.message.data(), last_error.message.size(), "%s", message);
  last_error.ranks = ranks;
  last_error.touched = touched;
  return static_cast<gradbus_status>(code);
}

// Runs `body` and returns its status. `body` returns nothing, or false if it is still pending.
template <class Body>
gradbus_status ReturnStatus(Body body) {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return GRADBUS_OK;
    } else {
      return body() ? GRADBUS_OK : GRADBUS_PENDING;
    }
  } catch (const Error& error) {
    return Record(error.code(), error.what(), error.ranks(), error.touched());
  } catch (const std::bad_alloc&) {
    return Record(ErrorCode::kResourceExhausted, "out of memory; free some, or raise the limit");
  } catch (const std::system_error&) {
    return Record(ErrorCode::kResourceExhausted,
                  "cannot start a thread; raise the limit on processes (ulimit -u)");
  } catch (const std::exception& error) {
    return Record(ErrorCode::kInternal, error.what());
  }
}

template <class T>
T& Required(T* pointer, const char* name) {
  if (pointer == nullptr) Throw(ErrorCode::kInvalidArgument, "`{}` is NULL; pass one", name);
  return *pointer;
}

gradbus_client& Checked(gradbus_client* client) {
  if (Required(client, "client").forked()) {
    Throw(ErrorCode::kInvalidArgument,
          "this handle belongs to the process that forked this one; connect again in the child");
  }
  return *client;
}

gradbus_group& Checked(gradbus_group* group) {
  Checked(&Required(group, "group").client());
  return *group;
}

template <class Options>
Options OrDefaults(const Options* options, const Options& defaults, const char* name) {
  return options != nullptr ? ReadStruct<Options>(options, name) : defaults;
}

size_t ListRanks(const RankList& list, int* ranks) {
  const size_t count = std::min(list.count, RankList::kCapacity);
  std::copy_n(list.lowest.begin(), count, ranks);
  return count;
}

gradbus_status SubmitOne(gradbus_group* group, gradbus_kind kind, const void* input, void* output,
                         uint64_t count, uint32_t type, uint32_t reduction, int root,
                         gradbus_fence* fence) {
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  tensor.input = input;
  tensor.output = output;
  tensor.count = count;
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = kind;
  op.reduction = reduction;
  op.input_type = type;
  op.root = root;
  op.tensors = &tensor;
  op.tensor_count = 1;
  return gradbus_submit(group, &op, fence);
}

gradbus_status SubmitMessage(gradbus_group* group, gradbus_kind kind, const gradbus_tensor& tensor,
                             uint32_t type, int peer, int tag, gradbus_fence* fence) {
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = kind;
  op.input_type = type;
  op.tensors = &tensor;
  op.tensor_count = 1;
  op.peer = peer;
  op.tag = tag;
  return gradbus_submit(group, &op, fence);
}

}  // namespace
}  // namespace gradbus::client

// NOLINTBEGIN(google-build-using-namespace): exported functions must be defined globally.
using namespace gradbus;
using namespace gradbus::client;
// NOLINTEND(google-build-using-namespace)

const char* gradbus_last_error() { return last_error.message.data(); }

size_t gradbus_last_error_ranks(int* ranks) {
  return ranks == nullptr ? 0 : ListRanks(last_error.ranks, ranks);
}

uint32_t gradbus_last_error_touched() { return last_error.touched; }

const char* gradbus_version() { return kVersion; }

gradbus_status gradbus_connect(const gradbus_client_options* options, gradbus_client** client) {
  return ReturnStatus([&] {
    Required(client, "client") = nullptr;
    *client = new gradbus_client(
        OrDefaults(options, GRADBUS_CLIENT_OPTIONS_INIT, "gradbus_client_options"));
  });
}

gradbus_status gradbus_client_check(gradbus_client* client) {
  return ReturnStatus([&] {
    if (auto loss = Checked(client).connection()->AwaitLoss(Milliseconds(0))) throw Error(*loss);
  });
}

gradbus_status gradbus_reconnect(gradbus_client* client) {
  return ReturnStatus([&] { Checked(client).Reconnect(); });
}

void gradbus_disconnect(gradbus_client* client) {
  if (client != nullptr && !client->forked()) delete client;
}

gradbus_status gradbus_alloc(gradbus_client* client, size_t bytes, void** memory) {
  return ReturnStatus([&] {
    Required(memory, "memory") = nullptr;
    *memory = Checked(client).allocator().Allocate(bytes);
  });
}

gradbus_status gradbus_alloc_pooled(gradbus_client* client, size_t bytes, void** memory) {
  return ReturnStatus([&] {
    Required(memory, "memory") = nullptr;
    *memory = Checked(client).allocator().AllocatePooled(bytes);
  });
}

gradbus_status gradbus_free(gradbus_client* client, void* memory) {
  return ReturnStatus([&] {
    if (memory != nullptr) Checked(client).allocator().Free(memory);
  });
}

gradbus_status gradbus_share(gradbus_client* client, const void* memory) {
  return ReturnStatus([&] {
    Checked(client);
    if (AllowSharing(SharedBy::kProgram, reinterpret_cast<uintptr_t>(memory))) return;
    Throw(ErrorCode::kInvalidArgument,
          "{} is not GPU memory; on the host, the daemon reaches what gradbus_alloc returns",
          memory);
  });
}

gradbus_status gradbus_unshare(gradbus_client* client, const void* memory) {
  return ReturnStatus([&] {
    Checked(client);
    const auto address = reinterpret_cast<uintptr_t>(memory);
    ForgetSharing(SharedBy::kProgram, address);
    Exports::UnshareEverywhere({address, address == 0 ? UINT64_MAX : address + 1},
                               /*synchronize=*/false);
  });
}

gradbus_status gradbus_watch_allocator(const char* library, const void* const* allocations,
                                       size_t count) {
  return ReturnStatus([&] {
    if (count != 0) Required(allocations, "allocations");
    WatchAllocator(&Required(library, "library"));
    for (const void* allocation : std::span(allocations, count)) {
      AllowSharing(SharedBy::kAllocatorHooks, reinterpret_cast<uintptr_t>(allocation));
    }
  });
}

gradbus_status gradbus_ticket_create(gradbus_client* client, char* ticket) {
  return ReturnStatus([&] {
    const std::string text = CreateTicket(*Checked(client).connection());
    std::memcpy(&Required(ticket, "ticket"), text.c_str(), text.size() + 1);
  });
}

gradbus_status gradbus_join_async(gradbus_client* client, const gradbus_group_options* options,
                                  gradbus_group** group, gradbus_fence* fence) {
  return ReturnStatus([&] {
    Required(group, "group") = nullptr;
    Required(fence, "fence") = shm::kJoinSequence;
    *group = Checked(client).Join(
        OrDefaults(options, GRADBUS_GROUP_OPTIONS_INIT, "gradbus_group_options"));
  });
}

gradbus_status gradbus_join(gradbus_client* client, const gradbus_group_options* options,
                            gradbus_group** group) {
  gradbus_fence fence = 0;
  gradbus_status status = gradbus_join_async(client, options, group, &fence);
  if (status != GRADBUS_OK) return status;
  status = gradbus_wait(*group, fence, GRADBUS_FOREVER);
  if (status != GRADBUS_OK) gradbus_leave(std::exchange(*group, nullptr));
  return status;
}

int gradbus_rank(const gradbus_group* group) {
  return group != nullptr ? group->assignment().rank : -1;
}

int gradbus_world_size(const gradbus_group* group) {
  return group != nullptr ? group->assignment().world_size : -1;
}

uint32_t gradbus_generation(const gradbus_group* group) {
  return group != nullptr ? group->assignment().generation : 0;
}

gradbus_status gradbus_is_replacement(gradbus_group* group, int* replacement) {
  return ReturnStatus(
      [&] { Required(replacement, "replacement") = Checked(group).replaces() ? 1 : 0; });
}

gradbus_status gradbus_set_location(gradbus_group* group, const char* location) {
  return ReturnStatus([&] { Checked(group).SetLocation(location != nullptr ? location : ""); });
}

gradbus_status gradbus_set_timeout(gradbus_group* group, uint64_t timeout_ms) {
  return ReturnStatus([&] { Checked(group).SetTimeout(timeout_ms); });
}

gradbus_status gradbus_rejoin(gradbus_group* group, const gradbus_rejoin_options* options,
                              uint64_t wait_ms) {
  return ReturnStatus([&] {
    return Checked(group).Rejoin(
        OrDefaults(options, GRADBUS_REJOIN_OPTIONS_INIT, "gradbus_rejoin_options"),
        BoundedTimeout(wait_ms));
  });
}

gradbus_status gradbus_group_check(gradbus_group* group, int* closing) {
  return ReturnStatus([&] {
    const std::optional<Error> failure = Checked(group).Failure();
    if (closing != nullptr) *closing = failure && group->closing();
    if (failure) throw Error(*failure);
  });
}

gradbus_status gradbus_abort(gradbus_group* group, const char* reason) {
  return gradbus_abort_with(group, GRADBUS_ABORTED, reason);
}

gradbus_status gradbus_abort_with(gradbus_group* group, gradbus_status status, const char* reason) {
  return ReturnStatus([&] {
    const auto code = static_cast<ErrorCode>(status);
    if (code != ErrorCode::kAborted && !IsLoss(code)) {
      Throw(ErrorCode::kInvalidArgument,
            "the status is {}; pass GRADBUS_ABORTED, or the status of a loss",
            static_cast<int>(status));
    }
    Checked(group).Abort(reason != nullptr ? reason : "", code);
  });
}

void gradbus_leave(gradbus_group* group) {
  if (group != nullptr && !group->client().forked()) group->client().Leave(group);
}

gradbus_status gradbus_finish(gradbus_group* group, uint64_t timeout_ms) {
  const gradbus_status status =
      ReturnStatus([&] { return Checked(group).WaitForAll(BoundedTimeout(timeout_ms)); });
  if (group != nullptr && !group->client().forked()) group->client().Remove(group);
  return status;
}

gradbus_status gradbus_finish_at_exit(gradbus_group* group) {
  return ReturnStatus([&] { WaitAtExit(Checked(group)); });
}

gradbus_status gradbus_fail_at_exit(const char* message) {
  return ReturnStatus([&] { FailAtExit(&Required(message, "message")); });
}

gradbus_range gradbus_chunk(uint64_t count, int shard_size, int rank) {
  if (shard_size < 1 || rank < 0) return {};
  const Range chunk =
      TensorShape{count, DefaultChunk(count, shard_size)}.ChunkOf(rank % shard_size);
  return {chunk.begin, chunk.end};
}

gradbus_status gradbus_submit(gradbus_group* group, const gradbus_op* op, gradbus_fence* fence) {
  return ReturnStatus([&] {
    Required(fence, "fence") = 0;
    *fence = Checked(group).Submit(op);
  });
}

gradbus_status gradbus_all_reduce(gradbus_group* group, const void* input, void* output,
                                  uint64_t count, gradbus_dtype type, gradbus_reduction reduction,
                                  gradbus_fence* fence) {
  return SubmitOne(group, GRADBUS_ALL_REDUCE, input, output, count, type, reduction, 0, fence);
}

gradbus_status gradbus_reduce_scatter(gradbus_group* group, const void* input, void* output,
                                      uint64_t count, gradbus_dtype type,
                                      gradbus_reduction reduction, gradbus_fence* fence) {
  return SubmitOne(group, GRADBUS_REDUCE_SCATTER, input, output, count, type, reduction, 0, fence);
}

gradbus_status gradbus_all_gather(gradbus_group* group, const void* input, void* output,
                                  uint64_t count, gradbus_dtype type, gradbus_fence* fence) {
  return SubmitOne(group, GRADBUS_ALL_GATHER, input, output, count, type, GRADBUS_SUM, 0, fence);
}

gradbus_status gradbus_broadcast(gradbus_group* group, void* buffer, uint64_t count,
                                 gradbus_dtype type, int root, gradbus_fence* fence) {
  return SubmitOne(group, GRADBUS_BROADCAST, buffer, buffer, count, type, GRADBUS_SUM, root, fence);
}

gradbus_status gradbus_barrier(gradbus_group* group, gradbus_fence* fence) {
  gradbus_op op = GRADBUS_OP_INIT;
  op.kind = GRADBUS_BARRIER;
  return gradbus_submit(group, &op, fence);
}

gradbus_status gradbus_send(gradbus_group* group, const void* input, uint64_t count,
                            gradbus_dtype type, int peer, int tag, gradbus_fence* fence) {
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  tensor.input = input;
  tensor.count = count;
  return SubmitMessage(group, GRADBUS_SEND, tensor, type, peer, tag, fence);
}

gradbus_status gradbus_recv(gradbus_group* group, void* output, uint64_t count, gradbus_dtype type,
                            int peer, int tag, gradbus_fence* fence) {
  gradbus_tensor tensor = GRADBUS_TENSOR_INIT;
  tensor.output = output;
  tensor.count = count;
  return SubmitMessage(group, GRADBUS_RECV, tensor, type, peer, tag, fence);
}

gradbus_status gradbus_test_matched(gradbus_group* group, gradbus_fence fence) {
  return ReturnStatus([&] { return Checked(group).IsMatched(fence); });
}

gradbus_range gradbus_generation_fences(gradbus_fence fence) {
  return gradbus_group::GenerationFences(fence);
}

gradbus_status gradbus_test(gradbus_group* group, gradbus_fence fence) {
  return gradbus_wait(group, fence, 0);
}

gradbus_status gradbus_wait(gradbus_group* group, gradbus_fence fence, uint64_t timeout_ms) {
  return ReturnStatus([&] { return Checked(group).Wait(fence, BoundedTimeout(timeout_ms)); });
}

gradbus_status gradbus_stream_wait(gradbus_group* group, gradbus_fence fence, void* stream) {
  return ReturnStatus([&] { Checked(group).StreamWait(fence, stream, StreamAction::kWait); });
}

gradbus_status gradbus_stream_wait_lazily(gradbus_group* group, gradbus_fence fence, void* stream) {
  return ReturnStatus([&] { Checked(group).StreamWait(fence, stream, StreamAction::kWaitLazily); });
}

gradbus_status gradbus_stream_flush(gradbus_group* group, gradbus_fence fence, void* stream) {
  return ReturnStatus([&] { Checked(group).StreamWait(fence, stream, StreamAction::kFlush); });
}

void gradbus_enable_recovery() { StreamGate::EnableRecovery(); }

gradbus_status gradbus_fence_fd(gradbus_group* group, gradbus_fence fence, int* fd) {
  return ReturnStatus([&] {
    Required(fd, "fd") = -1;
    *fd = Checked(group).OpenDescriptor(fence).Release();
  });
}

gradbus_status gradbus_get_result(gradbus_group* group, gradbus_fence fence,
                                  gradbus_result* result) {
  return ReturnStatus([&] {
    StatedSize<gradbus_result>(result, "gradbus_result");
    const std::optional<shm::Result> found = Checked(group).ResultOf(fence);
    if (!found) return false;
    result->sum_of_squares = found->sum_of_squares;
    result->nonfinite_count = found->nonfinite_count;
    result->nonfinite_rank_count = found->nonfinite_ranks.count;
    ListRanks(found->nonfinite_ranks, result->nonfinite_ranks);
    result->source = group->SourceOf(fence);
    return true;
  });
}

gradbus_status gradbus_snapshot_agree(gradbus_group* group, int64_t* step) {
  return ReturnStatus([&] {
    Required(step, "step") = GRADBUS_NO_STEP;
    *step = Checked(group).snapshots().Agree().value_or(GRADBUS_NO_STEP);
  });
}

gradbus_status gradbus_snapshot_commit(gradbus_group* group, int64_t step,
                                       const gradbus_buffer* buffers, size_t count) {
  return ReturnStatus([&] { Checked(group).snapshots().Commit(step, buffers, count); });
}

gradbus_status gradbus_snapshot_wait(gradbus_group* group) {
  return ReturnStatus([&] { Checked(group).snapshots().Wait(); });
}

gradbus_status gradbus_snapshot_wait_for_copies(gradbus_group* group) {
  return ReturnStatus([&] { Checked(group).snapshots().WaitForCopies(); });
}

gradbus_status gradbus_snapshot_size(gradbus_group* group, const char* name, uint64_t* bytes) {
  return ReturnStatus([&] {
    Required(bytes, "bytes") = 0;
    *bytes = Checked(group).snapshots().SizeOf(&Required(name, "name"));
  });
}

gradbus_status gradbus_snapshot_restore(gradbus_group* group, const gradbus_buffer* buffers,
                                        size_t count) {
  return ReturnStatus([&] { Checked(group).snapshots().Restore(buffers, count); });
}

gradbus_status gradbus_snapshot_discard(gradbus_group* group) {
  return ReturnStatus([&] { Checked(group).snapshots().Discard(); });
}

gradbus_status gradbus_snapshot_set_interrupt_check(gradbus_group* group, int (*check)()) {
  return ReturnStatus([&] { Checked(group).snapshots().SetInterruptCheck(check); });
}
