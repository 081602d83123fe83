#include "base/types.h"

#include <array>

namespace gradbus {

std::string_view format_as(DataType type) {
  static constexpr std::array kNames = {
      "float32", "bfloat16", "float16", "float64", "int8",   "uint8",         "int16",
      "uint16",  "int32",    "uint32",  "int64",   "uint64", "float8_e4m3fn", "float8_e5m2"};
  return kNames.at(static_cast<size_t>(type) - 1);
}

std::string_view format_as(OpKind kind) {
  static constexpr std::array kNames = {"all-reduce", "reduce-scatter", "all-gather",
                                        "broadcast",  "barrier",        "gradient reduction",
                                        "scatter",    "send",           "receive"};
  return kNames.at(static_cast<size_t>(kind) - 1);
}

std::string_view format_as(Reduction reduction) {
  static constexpr std::array kNames = {"sum",     "average", "min", "max",
                                        "product", "and",     "or",  "xor"};
  return kNames.at(static_cast<size_t>(reduction));
}

}  // namespace gradbus
