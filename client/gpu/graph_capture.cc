#include "client/gpu/graph_capture.h"

#include <utility>

#include "client/gpu/stream_gate.h"
#include "client/gpu/stream_sync.h"
#include "client/group.h"

namespace gradbus::client {
namespace {

constexpr const char* kCapturing = "capture the operation";
constexpr const char* kOrdering = "order the operation among the CUDA graphs";

}  // namespace

GraphCapture::GraphCapture(const Group& original, std::shared_ptr<Group> replays,
                           DeviceContexts& devices, const gpu::Context& context)
    : devices_(devices), context_(context), cu_(*context.driver) {
  const gpu::ContextScope scope(context_);
  const gpu::RelaxedCaptureScope relaxed(cu_);
  side_stream_ = cu_.NewUrgentStream();
  eager_stream_ = cu_.NewUrgentStream();
  for (CUevent* event : {&eager_inputs_, &order_})
    cu_.Check(cu_.cuEventCreate(event, CU_EVENT_DISABLE_TIMING), kCapturing);
  header_ = RegisterWithCuda(context_, replays->channel()->stream_area());
  shared_->original = &original;
  shared_->group = std::move(replays);
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory would throw.
GraphCapture::~GraphCapture() {
  const gpu::ContextScope scope(context_);
  cu_.cuCtxSynchronize();
  std::unique_lock lock(shared_->mutex);
  const std::shared_ptr<Group> replays = std::move(shared_->group);
  lock.unlock();
  for (const auto& [number, captured] : captured_) cu_.cuEventDestroy(captured.event);
  cu_.cuEventDestroy(eager_inputs_);
  cu_.cuStreamDestroy(side_stream_);
  cu_.cuStreamDestroy(eager_stream_);
  cu_.cuMemHostUnregister(replays->channel()->stream_area().data());
}

// It runs on a thread of the driver's, and so must not call CUDA.
void GraphCapture::Replay(void* node) noexcept try {
  const auto& [shared, op] = *static_cast<const Node*>(node);
  const std::scoped_lock lock(shared->mutex);
  if (!shared->group) {
    Throw(ErrorCode::kRankLost,
          "a CUDA graph replays a collective of a group that this process has left or re-formed; "
          "capture it again");
  }
  shared->group->Replay(op, *shared->original);
} catch (const Error& error) {
  StreamGate::EndProcess(error, /*in_graph=*/true);
}

void GraphCapture::ShareMemory(LocalOp& op) {
  const auto held = devices_.exports().Hold();
  const auto share = [this](const auto& side, DataType type) {
    if (side.bytes == 0) return;
    const auto address = reinterpret_cast<uintptr_t>(side.data);
    const shm::BufferRef ref = devices_.exports()
                                   .Locate(context_, PointerOn(context_, address),
                                           {address, address + side.bytes}, SizeOf(type))
                                   .ref;
    if (ref.buffer == shm::kOverrunBuffer)
      Throw(ErrorCode::kOutOfRange, "a tensor overruns its allocation; pass a count that fits");
    if (ref.buffer == shm::kStagedBuffer) {
      Throw(
          ErrorCode::kUnsupported,
          "a CUDA graph cannot capture an operation on memory that would be staged; use "
          "PyTorch's default allocator, or pass the memory to client.share, or gradbus_share in C");
    }
  };
  for (const LocalTensor& tensor : op.tensors()) {
    share(tensor.input, op.spec().input_type);
    share(tensor.output, op.spec().output_type);
    share(tensor.accumulator, op.spec().reduce_type);
  }
  op.CheckOverlap();
}

bool GraphCapture::AttachToGraph(CUstream stream, std::unique_ptr<Node> node) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  cuuint64_t id = 0;
  CUgraph graph = nullptr;
  cu_.Check(cu_.cuStreamGetCaptureInfo(stream, &status, &id, &graph, nullptr, nullptr), kCapturing);
  const bool first = std::exchange(capture_id_, id) != id;
  if (first) {
    for (const auto& [number, captured] : std::exchange(captured_, {}))
      cu_.cuEventDestroy(captured.event);
  }
  CUuserObject object = nullptr;
  const auto destroy = [](void* owned) { delete static_cast<Node*>(owned); };
  cu_.Check(
      cu_.cuUserObjectCreate(&object, node.get(), destroy, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
      kCapturing);
  std::ignore = node.release();
  cu_.Check(cu_.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE), kCapturing);
  return first;
}

uint64_t GraphCapture::Capture(LocalOp& op, uint64_t position) {
  const gpu::ContextScope scope(context_);
  const gpu::RelaxedCaptureScope relaxed(cu_);
  ShareMemory(op);
  const std::scoped_lock lock(mutex_);
  auto owned = std::make_unique<Node>(
      shared_, CapturedOp{op.spec(), op.timeout_ms(), op.shapes(), op.tensors()});
  Node* node = owned.get();
  node->op.shapes[0].capture = position + last_number_ + 1;
  auto* stream = static_cast<CUstream>(op.stream());
  const bool first = AttachToGraph(stream, std::move(owned));

  CUevent event = nullptr;
  cu_.Check(cu_.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), kCapturing);
  captured_[++last_number_] = {event};
  cu_.Check(cu_.cuEventRecord(event, stream), kCapturing);
  cu_.Check(cu_.cuStreamWaitEvent(side_stream_, event, 0), kCapturing);
  if (first)
    cu_.Check(cu_.cuStreamWaitEvent(side_stream_, order_, CU_EVENT_WAIT_EXTERNAL), kCapturing);
  cu_.Check(cu_.cuLaunchHostFunc(side_stream_, Replay, node), kCapturing);
  cu_.Check(cu_.cuStreamWaitValue64(side_stream_, header_ + offsetof(shm::ChannelHeader, gate), 1,
                                    CU_STREAM_WAIT_VALUE_GEQ),
            kCapturing);
  cu_.Check(cu_.cuEventRecordWithFlags(order_, side_stream_, CU_EVENT_RECORD_EXTERNAL), kCapturing);
  cu_.Check(cu_.cuEventRecord(event, side_stream_), kCapturing);
  return last_number_;
}

CUstream GraphCapture::FollowReplays(CUstream stream) {
  const gpu::ContextScope scope(context_);
  cu_.Check(cu_.cuEventRecord(eager_inputs_, stream), kOrdering);
  for (CUevent event : {eager_inputs_, order_})
    cu_.Check(cu_.cuStreamWaitEvent(eager_stream_, event, 0), kOrdering);
  return eager_stream_;
}

void GraphCapture::PrecedeReplays(uint64_t sequence) {
  const gpu::ContextScope scope(context_);
  const CUdeviceptr word = header_ + offsetof(shm::ChannelHeader, replays_follow);
  cu_.Check(cu_.cuStreamWriteValue64(eager_stream_, word, sequence, CU_STREAM_WRITE_VALUE_DEFAULT),
            kOrdering);
  cu_.Check(cu_.cuEventRecord(order_, eager_stream_), kOrdering);
}

void GraphCapture::StreamWait(uint64_t number, void* stream) {
  const gpu::ContextScope scope(context_);
  const std::scoped_lock lock(mutex_);
  const auto found = captured_.find(number);
  if (found == captured_.end() || !IsCapturing(context_, side_stream_)) {
    Throw(ErrorCode::kInvalidArgument,
          "the operation is in a CUDA graph whose capture has ended; wait for the stream that "
          "replays the graph");
  }
  cu_.Check(cu_.cuStreamWaitEvent(static_cast<CUstream>(stream), found->second.event, 0),
            "make the stream wait");
  // The side stream keeps their order.
  for (auto earlier = captured_.begin(); earlier != std::next(found); ++earlier)
    earlier->second.joined = true;
}

bool GraphCapture::IsJoined(uint64_t number) const {
  const std::scoped_lock lock(mutex_);
  const auto found = captured_.find(number);
  return found == captured_.end() || found->second.joined;
}

uint64_t GraphCapture::last_number() const {
  const std::scoped_lock lock(mutex_);
  return last_number_;
}

}  // namespace gradbus::client
