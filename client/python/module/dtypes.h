// The element types of gradbus_dtype, with their names and their descriptions in DLPack.
#pragma once

#include <dlpack/dlpack.h>
#include <gradbus.h>

#include <array>
#include <cstdint>

namespace gradbus::python {

struct DType {
  const char* name;  // As NumPy and the frameworks spell it.
  uint8_t kind;      // A DLDataTypeCode.
  uint8_t size;
};

// In the order of gradbus_dtype, which begins at 1.
inline constexpr auto kDTypes = std::to_array<DType>({
    {"float32", kDLFloat, 4},
    {"bfloat16", kDLBfloat, 2},
    {"float16", kDLFloat, 2},
    {"float64", kDLFloat, 8},
    {"int8", kDLInt, 1},
    {"uint8", kDLUInt, 1},
    {"int16", kDLInt, 2},
    {"uint16", kDLUInt, 2},
    {"int32", kDLInt, 4},
    {"uint32", kDLUInt, 4},
    {"int64", kDLInt, 8},
    {"uint64", kDLUInt, 8},
    {"float8_e4m3fn", kDLFloat8_e4m3fn, 1},
    {"float8_e5m2", kDLFloat8_e5m2, 1},
});
static_assert(kDTypes.size() == GRADBUS_FLOAT8_E5M2);

inline const char* DTypeName(uint32_t code) {
  return code - 1 < kDTypes.size() ? kDTypes[code - 1].name : "unknown";
}

// Returns the gradbus_dtype, or 0 if there is none.
inline uint32_t DTypeCode(DLDataType type) {
  for (uint32_t i = 0; i < kDTypes.size() && type.lanes == 1; ++i) {
    if (kDTypes[i].kind == type.code && 8 * kDTypes[i].size == type.bits) return i + 1;
  }
  return 0;
}

}  // namespace gradbus::python
