// The kernels in the module, and which one serves what.
#pragma once

#include <cstdint>

#include "daemon/engine/cuda/kernels/kernel_body.h"

// X(symbol, type). Choosing a kernel relies on the order, which follows DataType's.
#define GRADBUS_KERNELS_FROM(X, name, In)                                     \
  X(gradbus_sum_##name##_f32, FloatKernel<In, float, float, false>)           \
  X(gradbus_sum_##name##_bf16, FloatKernel<In, float, BFloat16, false>)       \
  X(gradbus_sum_##name##_f16, FloatKernel<In, float, Float16, false>)         \
  X(gradbus_accumulate_##name##_f32, FloatKernel<In, float, float, true>)     \
  X(gradbus_accumulate_##name##_bf16, FloatKernel<In, float, BFloat16, true>) \
  X(gradbus_accumulate_##name##_f16, FloatKernel<In, float, Float16, true>)
#define GRADBUS_KERNELS(X)                                               \
  GRADBUS_KERNELS_FROM(X, f32, float)                                    \
  GRADBUS_KERNELS_FROM(X, bf16, BFloat16)                                \
  GRADBUS_KERNELS_FROM(X, f16, Float16)                                  \
  X(gradbus_general_f32, FloatKernel<AnyFloat, float, AnyFloat, true>)   \
  X(gradbus_general_f64, FloatKernel<AnyFloat, double, AnyFloat, true>)  \
  X(gradbus_general_f8, FloatKernel<AnyFloat8, float, AnyFloat8, false>) \
  X(gradbus_i8, IntegerKernel<int8_t>)                                   \
  X(gradbus_u8, IntegerKernel<uint8_t>)                                  \
  X(gradbus_i16, IntegerKernel<int16_t>)                                 \
  X(gradbus_u16, IntegerKernel<uint16_t>)                                \
  X(gradbus_i32, IntegerKernel<int32_t>)                                 \
  X(gradbus_u32, IntegerKernel<uint32_t>)                                \
  X(gradbus_i64, IntegerKernel<int64_t>)                                 \
  X(gradbus_u64, IntegerKernel<uint64_t>)

namespace gradbus::engine::cuda {

struct KernelInfo {
  const char* symbol;
  uint32_t tile_elements;
};

#define GRADBUS_DESCRIBE_KERNEL(symbol, ...) KernelInfo{#symbol, kTileElements<__VA_ARGS__>},
inline constexpr std::array kKernels = {GRADBUS_KERNELS(GRADBUS_DESCRIBE_KERNEL)};
#undef GRADBUS_DESCRIBE_KERNEL

// An index into kKernels.
constexpr size_t ChooseKernel(const Arithmetic& math, const OperandCounts& operands) {
  constexpr size_t kFirstGeneral = 18;
  constexpr size_t kFirstInteger = 21;
  const auto after = [](DataType type, DataType first) {
    return static_cast<size_t>(type) - static_cast<size_t>(first);
  };
  if (!IsFloat(math.input_type)) return kFirstInteger + after(math.input_type, DataType::kInt8);
  if (IsFloat8(math.input_type) || IsFloat8(math.output_type)) return kFirstGeneral + 2;
  if (math.reduce_type == DataType::kFloat64) return kFirstGeneral + 1;
  if (math.input_type == DataType::kFloat64 || math.output_type == DataType::kFloat64 ||
      !Adds(math.reduction)) {
    return kFirstGeneral;
  }
  return (6 * after(math.input_type, DataType::kFloat32)) + (operands.accumulators != 0 ? 3 : 0) +
         after(math.output_type, DataType::kFloat32);
}

}  // namespace gradbus::engine::cuda
