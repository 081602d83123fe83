#include "client/local_op.h"

#include <algorithm>

#include "base/error.h"
#include "base/limits.h"
#include "client/sized_struct.h"

namespace gradbus::client {
namespace {

uintptr_t Address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

template <class Byte>
Range Addresses(Side<Byte> side) {
  return {Address(side.data), Address(side.data) + side.bytes};
}

template <class Byte>
void Measure(Side<Byte>& side, uint64_t bytes, const char* role, size_t index) {
  if (bytes != 0 && side.data == nullptr) {
    Throw(ErrorCode::kInvalidArgument, "tensor {}: the {} is NULL, but must hold {} bytes", index,
          role, bytes);
  }
  side = {bytes == 0 ? nullptr : side.data, bytes};
}

Schedule ScheduleOf(const gradbus_op& op) {
  if ((op.flags & ~uint32_t{GRADBUS_ACCUMULATE | GRADBUS_NO_SYNC}) != 0) {
    Throw(ErrorCode::kInvalidArgument,
          "the flags are {}; they may hold GRADBUS_ACCUMULATE and GRADBUS_NO_SYNC", op.flags);
  }
  if (op.level > 3)
    Throw(ErrorCode::kInvalidArgument, "the level is {}; it must be 1, 2 or 3", op.level);
  if (op.kind != GRADBUS_REDUCE_GRADIENT && op.level == 0 && op.flags == 0) return {};
  return {.level = static_cast<uint8_t>(std::max(op.level, 1U)),
          .accumulates = (op.flags & GRADBUS_ACCUMULATE) != 0,
          .syncs = (op.flags & GRADBUS_NO_SYNC) == 0};
}

OpSpec SpecOf(const gradbus_op& op) {
  const bool typeless = op.tensor_count == 0 && op.input_type == GRADBUS_SAME_TYPE;
  const uint32_t input_type = typeless ? uint32_t{GRADBUS_FLOAT32} : op.input_type;
  const auto or_input = [&](uint32_t type) {
    return static_cast<DataType>(type == GRADBUS_SAME_TYPE ? input_type : type);
  };
  return {.kind = static_cast<OpKind>(op.kind),
          .reduction = static_cast<Reduction>(op.reduction),
          .input_type = static_cast<DataType>(input_type),
          .reduce_type = or_input(op.reduce_type),
          .output_type = or_input(op.output_type),
          .schedule = ScheduleOf(op),
          .scale = op.scale};
}

}  // namespace

void ThrowMixedMemory() {
  Throw(ErrorCode::kInvalidArgument,
        "the operation mixes host memory and GPU memory; use one operation for each");
}

LocalOp::LocalOp(int rank, int world_size) : rank_(rank), world_size_(world_size) {
  shapes_.reserve(kMaxTensorsPerOp);
  tensors_.reserve(kMaxTensorsPerOp);
  extents_.reserve(size_t{3} * kMaxTensorsPerOp);
}

void LocalOp::Read(const gradbus_op* from) {
  const auto op = ReadStruct<gradbus_op>(from, "gradbus_op");
  spec_ = SpecOf(op);
  CheckSpec(spec_);
  CheckTensorCount(spec_.kind, op.tensor_count);
  if (op.root != 0 && spec_.kind != OpKind::kBroadcast) {
    Throw(ErrorCode::kInvalidArgument, "{} has no root; leave it at 0", spec_.kind);
  }
  timeout_ms_ = op.timeout_ms;
  stream_ = op.stream;

  shapes_.clear();
  tensors_.clear();
  if (IsMessage(spec_.kind)) return ReadMessage(op);
  if (op.peer != 0 || op.tag != 0) {
    Throw(ErrorCode::kInvalidArgument, "{} has no peer and no tag; leave them at 0", spec_.kind);
  }
  // The caller's header decides how far apart the array's entries are.
  const auto* entry = reinterpret_cast<const std::byte*>(op.tensors);
  for (size_t i = 0; i < op.tensor_count; ++i) {
    const auto tensor = ReadStruct<gradbus_tensor>(entry, "gradbus_tensor");
    entry += tensor.size;
    if (tensor.accumulator != nullptr && !spec_.schedule.accumulates) {
      Throw(ErrorCode::kInvalidArgument,
            "tensor {} has an accumulator; set GRADBUS_ACCUMULATE, or leave it NULL", i);
    }
    shapes_.push_back(ShapeOf(tensor, op.root));
    tensors_.push_back({.input = {static_cast<const std::byte*>(tensor.input)},
                        .output = {static_cast<std::byte*>(tensor.output)},
                        .accumulator = {static_cast<std::byte*>(tensor.accumulator)}});
  }
  total_elements_ = CheckShapes(spec_.kind, shapes_, world_size_);
  for (size_t i = 0; i < tensors_.size(); ++i) MeasureTensor(i);
}

void LocalOp::ReadMessage(const gradbus_op& op) {
  const auto tensor = ReadStruct<gradbus_tensor>(op.tensors, "gradbus_tensor");
  if (spec_.output_type != spec_.input_type || tensor.chunk != 0 || tensor.first_rank != 0 ||
      tensor.accumulator != nullptr || tensor.shard_size != 0) {
    Throw(ErrorCode::kInvalidArgument,
          "a {} has no cast, no chunks and no accumulator; leave those fields at 0", spec_.kind);
  }
  envelope_ = {spec_.kind, spec_.input_type, op.peer, op.tag, tensor.count};
  CheckEnvelope(envelope_, world_size_);
  LocalTensor& local = tensors_.emplace_back();
  if (spec_.kind == OpKind::kSend) {
    local.input.data = static_cast<const std::byte*>(tensor.input);
    Measure(local.input, envelope_.bytes(), "input", 0);
  } else {
    local.output.data = static_cast<std::byte*>(tensor.output);
    Measure(local.output, envelope_.bytes(), "output", 0);
  }
}

const void* LocalOp::AnyMemory() const {
  for (const LocalTensor& tensor : tensors_) {
    if (tensor.input.data != nullptr) return tensor.input.data;
    if (tensor.output.data != nullptr) return tensor.output.data;
  }
  return nullptr;
}

TensorShape LocalOp::ShapeOf(const gradbus_tensor& tensor, int root) const {
  if (spec_.kind == OpKind::kBroadcast) {
    if (tensor.chunk != 0 || tensor.first_rank != 0) {
      Throw(ErrorCode::kInvalidArgument,
            "a broadcast has no chunks; leave chunk and first_rank at 0, and set root");
    }
    return {tensor.count, tensor.count, static_cast<uint32_t>(root),
            static_cast<uint32_t>(tensor.shard_size)};
  }
  TensorShape shape = {tensor.count, tensor.chunk, static_cast<uint32_t>(tensor.first_rank),
                       static_cast<uint32_t>(tensor.shard_size)};
  if (spec_.kind == OpKind::kScatter) shape.source = tensor.source;
  // Normalizes the defaults, so that ranks which spell one shape differently still match.
  if (spec_.kind == OpKind::kGradient && tensor.shard_size == 0) shape.shard_size = world_size_;
  if (spec_.kind == OpKind::kAllGather && tensor.shard_size == world_size_) shape.shard_size = 0;
  if (spec_.kind != OpKind::kAllReduce && shape.chunk == 0) {
    // CheckShapes() refuses a first rank that this clamps.
    const uint64_t owners = shape.shard_size != 0
                                ? shape.shard_size
                                : world_size_ - std::clamp(tensor.first_rank, 0, world_size_ - 1);
    shape.chunk = DefaultChunk(shape.count, owners);
  }
  return shape;
}

void LocalOp::MeasureTensor(size_t index) {
  LocalTensor& tensor = tensors_[index];
  const Range inputs = InputRange(spec_, shapes_[index], rank_);
  const Range outputs = OutputRange(spec_, shapes_[index], rank_);
  const size_t size = SizeOf(spec_.input_type);
  Measure(tensor.input, inputs.size() * size, "input", index);
  Measure(tensor.output, outputs.size() * SizeOf(spec_.output_type), "output", index);
  Measure(tensor.accumulator,
          AccumulatorRange(spec_, shapes_[index], rank_).size() * SizeOf(spec_.reduce_type),
          "accumulator", index);
  tensor.in_place = !inputs.empty() && !outputs.empty() && size == SizeOf(spec_.output_type) &&
                    Address(tensor.input.data) - (inputs.begin * size) ==
                        Address(tensor.output.data) - (outputs.begin * size);
}

void LocalOp::CheckOverlap() {
  extents_.clear();
  for (uint32_t i = 0; i < tensors_.size(); ++i) {
    const Range input = Addresses(tensors_[i].input);
    const Range output = Addresses(tensors_[i].output);
    if (tensors_[i].accumulator.bytes != 0) {
      extents_.push_back({Addresses(tensors_[i].accumulator), i, true, "accumulator"});
    }
    if (tensors_[i].in_place) {
      extents_.push_back({input.size() > output.size() ? input : output, i, true, "output"});
      continue;
    }
    if (!input.empty()) extents_.push_back({input, i, false, "input"});
    if (!output.empty()) extents_.push_back({output, i, true, "output"});
  }
  std::ranges::sort(extents_, {}, [](const Extent& extent) { return extent.addresses.begin; });

  // These are the extent that ends last so far, and the written extent that does.
  Extent furthest;
  Extent furthest_written;
  for (const Extent& extent : extents_) {
    const Extent& other = extent.written ? furthest : furthest_written;
    if (const Range shared = extent.addresses.Intersect(other.addresses); !shared.empty()) {
      Throw(ErrorCode::kInvalidArgument,
            "the {} of tensor {} and the {} of tensor {} overlap by {} bytes; use separate memory, "
            "or work exactly in place",
            other.role, other.tensor, extent.role, extent.tensor, shared.size());
    }
    if (extent.addresses.end > furthest.addresses.end) furthest = extent;
    if (extent.written) furthest_written = extent;
  }
}

}  // namespace gradbus::client
