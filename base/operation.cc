#include "base/operation.h"

#include <cmath>

#include "base/error.h"
#include "base/limits.h"

namespace gradbus {
namespace {

constexpr ErrorCode kInvalid = ErrorCode::kInvalidArgument;

template <class Enum>
void CheckKnown(Enum value, const char* field, const char* allowed) {
  if (!IsKnown(value)) {
    Throw(kInvalid, "the {} is {}, which is no {}", field, static_cast<uint32_t>(value), allowed);
  }
}

void CheckCast(const OpSpec& spec, DataType to) {
  if (to != spec.input_type && (IsFloat8(spec.input_type) || IsFloat8(to))) {
    Throw(kInvalid, "{} cannot cast {} to {}; float8 types cast to no other, so cast it first",
          spec.kind, spec.input_type, to);
  }
  if (to != spec.input_type && !(IsFloat(spec.input_type) && IsFloat(to))) {
    Throw(kInvalid, "{} cannot cast {} to {}; only floating-point types cast to each other",
          spec.kind, spec.input_type, to);
  }
}

void CheckSchedule(const OpSpec& spec) {
  const Schedule& schedule = spec.schedule;
  if (spec.kind != OpKind::kGradient) {
    if (schedule == Schedule()) return;
    Throw(kInvalid, "{} has no level and no flags; leave them at 0", spec.kind);
  }
  if (schedule.level < 1 || schedule.level > 3) {
    Throw(kInvalid, "the level is {}; it must be 1, 2 or 3", schedule.level);
  }
  if (!IsFloat(spec.input_type) || !Adds(spec.reduction)) {
    Throw(kInvalid, "gradients are floating-point and are summed or averaged, but got {} of {}",
          spec.reduction, spec.input_type);
  }
  if (schedule.accumulates && IsFloat8(spec.input_type)) {
    Throw(kInvalid, "{} is too coarse to accumulate in; cast the gradient first", spec.input_type);
  }
  if (!schedule.accumulates && !schedule.syncs) {
    Throw(kInvalid, "a gradient that is neither accumulated nor synced would be lost; do either");
  }
}

void CheckShardSize(OpKind kind, const TensorShape& shape, size_t index, int world_size) {
  if (shape.shard_size == 0 && kind != OpKind::kGradient) return;
  if (kind != OpKind::kGradient && kind != OpKind::kAllGather) {
    Throw(kInvalid, "tensor {}: {} has no shard size; leave it at 0", index, kind);
  }
  if (shape.shard_size == 0 || world_size % shape.shard_size != 0) {
    Throw(kInvalid,
          "tensor {}: the shard size is {}, which does not divide the {} ranks; choose one "
          "that does",
          index, static_cast<int32_t>(shape.shard_size), world_size);
  }
  if (shape.first_rank != 0) {
    Throw(kInvalid, "tensor {}: shards begin at rank 0; leave first_rank at 0", index);
  }
}

void CheckChunks(OpKind kind, const TensorShape& shape, size_t index, int world_size) {
  if (kind == OpKind::kAllReduce) {
    if (shape.chunk != 0 || shape.first_rank != 0) {
      Throw(kInvalid, "tensor {}: an all-reduce has no chunks; leave chunk and first_rank at 0",
            index);
    }
    return;
  }
  if (std::cmp_greater_equal(shape.first_rank, world_size)) {
    Throw(kInvalid, "tensor {}: the {} is {}, but the group has ranks 0 to {}", index,
          kind == OpKind::kBroadcast ? "root" : "first rank",
          static_cast<int32_t>(shape.first_rank), world_size - 1);
  }
  if (std::cmp_greater_equal(shape.source, world_size)) {
    Throw(kInvalid, "tensor {}: the source is {}, but the group has ranks 0 to {}", index,
          static_cast<int32_t>(shape.source), world_size - 1);
  }
  uint64_t owners = kind == OpKind::kBroadcast ? 1 : world_size - shape.first_rank;
  if (shape.shard_size != 0) owners = shape.shard_size;
  if (shape.chunk > kMaxElementsPerOp || shape.chunk * owners < shape.count) {
    Throw(kInvalid, "tensor {}: {} chunks of {} elements cannot hold its {}; use chunks of {}",
          index, owners, shape.chunk, shape.count, (shape.count + owners - 1) / owners);
  }
}

}  // namespace

void CheckSpec(const OpSpec& spec) {
  CheckKnown(spec.kind, "kind of operation", "gradbus_kind");
  CheckKnown(spec.reduction, "reduction", "gradbus_reduction");
  CheckKnown(spec.input_type, "input type", "gradbus_dtype");
  CheckKnown(spec.reduce_type, "reduce type", "gradbus_dtype");
  CheckKnown(spec.output_type, "output type", "gradbus_dtype");
  CheckSchedule(spec);
  CheckCast(spec, spec.reduce_type);
  CheckCast(spec, spec.output_type);
  if (IsBitwise(spec.reduction) && IsFloat(spec.input_type)) {
    Throw(kInvalid, "the reduction \"{}\" is bitwise, but got {}; use an integer type",
          spec.reduction, spec.input_type);
  }
  if (!std::isfinite(spec.scale)) {
    Throw(kInvalid, "the scale is {}; it must be a finite number", spec.scale);
  }
  if (spec.scale != 1 && !IsFloat(spec.input_type)) {
    Throw(kInvalid, "{} cannot be scaled by {}; only floating-point types take a scale",
          spec.input_type, spec.scale);
  }
  if (!IsReducing(spec.kind) && (spec.scale != 1 || spec.reduction != Reduction::kSum ||
                                 spec.reduce_type != spec.input_type)) {
    Throw(kInvalid, "{} reduces nothing; leave its reduction, reduce type and scale unset",
          spec.kind);
  }
}

void CheckEnvelope(const Envelope& envelope, int world_size) {
  if (!IsMessage(envelope.kind)) Throw(kInvalid, "a message must be a send or a receive");
  CheckKnown(envelope.type, "type", "gradbus_dtype");
  const bool any = envelope.kind == OpKind::kReceive && envelope.peer == kAnySource;
  if (!any && (envelope.peer < 0 || envelope.peer >= world_size)) {
    Throw(kInvalid, "the peer is {}, but the group has ranks 0 to {}", envelope.peer,
          world_size - 1);
  }
  if (envelope.count > kMaxElementsPerOp) {
    Throw(kInvalid, "the message has {} elements, but one operation holds at most {}",
          envelope.count, kMaxElementsPerOp);
  }
}

void CheckTensorCount(OpKind kind, uint64_t tensor_count) {
  if (IsMessage(kind) && tensor_count != 1) {
    Throw(kInvalid, "a {} takes one tensor, but got {}", kind, tensor_count);
  }
  if (kind == OpKind::kBarrier && tensor_count != 0) {
    Throw(kInvalid, "a barrier takes no tensors, but got {}", tensor_count);
  }
  if (tensor_count > kMaxTensorsPerOp) {
    Throw(ErrorCode::kResourceExhausted,
          "{} tensors are more than the {} that one operation may name; split the list",
          tensor_count, kMaxTensorsPerOp);
  }
}

uint64_t CheckShapes(OpKind kind, std::span<const TensorShape> shapes, int world_size) {
  uint64_t total = 0;
  for (size_t i = 0; i < shapes.size(); ++i) {
    if (shapes[i].count > kMaxElementsPerOp - total) {
      Throw(kInvalid, "tensor {} has {} elements, but one operation holds at most {}", i,
            shapes[i].count, kMaxElementsPerOp);
    }
    total += shapes[i].count;
    CheckShardSize(kind, shapes[i], i, world_size);
    CheckChunks(kind, shapes[i], i, world_size);
  }
  return total;
}

}  // namespace gradbus
