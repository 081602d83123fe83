// Element types, operations and reductions. The values cross the ring and equal those of gradbus.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace gradbus {

enum class DataType : uint32_t {
  kFloat32 = 1,
  kBFloat16,
  kFloat16,
  kFloat64,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat8E4M3,
  kFloat8E5M2,
};

enum class OpKind : uint32_t {
  kAllReduce = 1,
  kReduceScatter,
  kAllGather,
  kBroadcast,
  kBarrier,
  kGradient,
  kScatter,
  kSend,
  kReceive,
};

enum class Reduction : uint32_t { kSum = 0, kAverage, kMin, kMax, kProduct, kAnd, kOr, kXor };

constexpr bool IsKnown(DataType type) {
  return type >= DataType::kFloat32 && type <= DataType::kFloat8E5M2;
}
constexpr bool IsKnown(OpKind kind) {
  return kind >= OpKind::kAllReduce && kind <= OpKind::kReceive;
}
constexpr bool IsKnown(Reduction reduction) { return reduction <= Reduction::kXor; }

constexpr bool IsFloat8(DataType type) { return type >= DataType::kFloat8E4M3; }
constexpr bool IsFloat(DataType type) { return type <= DataType::kFloat64 || IsFloat8(type); }

constexpr bool IsMessage(OpKind kind) { return kind == OpKind::kSend || kind == OpKind::kReceive; }

constexpr bool Adds(Reduction reduction) {
  return reduction == Reduction::kSum || reduction == Reduction::kAverage;
}

constexpr bool IsBitwise(Reduction reduction) { return reduction >= Reduction::kAnd; }

constexpr bool IsReducing(OpKind kind) {
  return kind == OpKind::kAllReduce || kind == OpKind::kReduceScatter || kind == OpKind::kGradient;
}

constexpr size_t SizeOf(DataType type) {
  switch (type) {
    case DataType::kInt8:
    case DataType::kUint8:
    case DataType::kFloat8E4M3:
    case DataType::kFloat8E5M2:
      return 1;
    case DataType::kBFloat16:
    case DataType::kFloat16:
    case DataType::kInt16:
    case DataType::kUint16:
      return 2;
    case DataType::kFloat32:
    case DataType::kInt32:
    case DataType::kUint32:
      return 4;
    default:
      return 8;
  }
}

// The names in messages; fmt finds these by argument-dependent lookup. The value must be known.
std::string_view format_as(DataType type);
std::string_view format_as(OpKind kind);
std::string_view format_as(Reduction reduction);

// Returns what a floating-point result is multiplied by. Kernels round it to the type of the sum.
constexpr double Factor(Reduction reduction, double scale, uint64_t ranks) {
  return reduction == Reduction::kAverage ? scale / static_cast<double>(ranks) : scale;
}

}  // namespace gradbus
