#include "tests/support/reference.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <utility>

namespace gradbus::test {
namespace {

__extension__ using Wide = __int128;

struct Format {
  int exponent_bits;
  int fraction_bits;

  int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  uint64_t top_exponent() const { return (uint64_t{1} << exponent_bits) - 1; }
  uint64_t one() const { return uint64_t{1} << fraction_bits; }
  uint64_t sign() const { return one() << exponent_bits; }
  // The exponent of the last bit of `value`.
  int LastPlace(double value) const {
    return std::max(std::ilogb(value), 1 - bias()) - fraction_bits;
  }
};

Format FormatOf(DataType type) {
  if (type == DataType::kBFloat16) return {8, 7};
  if (type == DataType::kFloat16) return {5, 10};
  if (type == DataType::kFloat8E4M3) return {4, 3};
  if (type == DataType::kFloat8E5M2) return {5, 2};
  return type == DataType::kFloat32 ? Format{8, 23} : Format{11, 52};
}

uint64_t LoadBits(const Bytes& bytes, DataType type, size_t index) {
  uint64_t bits = 0;
  std::memcpy(&bits, &bytes.at(index * SizeOf(type)), SizeOf(type));
  return bits;
}

void Append(Bytes& bytes, DataType type, uint64_t bits) {
  for (size_t i = 0; i < SizeOf(type); ++i)
    bytes.push_back(static_cast<std::byte>(bits >> (8 * i)));
}

double Decode(DataType type, uint64_t bits) {
  const Format f = FormatOf(type);
  const uint64_t exponent = (bits >> f.fraction_bits) & f.top_exponent();
  const uint64_t fraction = bits & (f.one() - 1);
  double magnitude = fraction == 0 ? INFINITY : NAN;
  // This type has numbers in place of the infinity and of all but one NaN.
  if (exponent != f.top_exponent() || (type == DataType::kFloat8E4M3 && fraction != f.one() - 1)) {
    magnitude = std::ldexp(static_cast<double>(exponent == 0 ? fraction : f.one() + fraction),
                           std::max(static_cast<int>(exponent), 1) - f.bias() - f.fraction_bits);
  }
  return (bits & f.sign()) != 0 ? -magnitude : magnitude;
}

double Round(DataType type, double value) {
  constexpr double kLargestE4M3 = 448;
  if (type == DataType::kFloat8E4M3) value = std::clamp(value, -kLargestE4M3, kLargestE4M3);
  if (value == 0 || !std::isfinite(value)) return value;
  const Format f = FormatOf(type);
  const int place = f.LastPlace(value);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -place)), place);
  if (type == DataType::kFloat8E4M3) return rounded;
  return rounded != 0 && std::ilogb(rounded) > f.bias() ? std::copysign(INFINITY, value) : rounded;
}

uint64_t EncodeOne(DataType type, double unrounded) {
  const Format f = FormatOf(type);
  const double value = Round(type, unrounded);
  const uint64_t infinity = f.top_exponent() << f.fraction_bits;
  if (std::isnan(value)) return IsFloat8(type) ? 0x7F : infinity | (f.one() / 2);
  const uint64_t sign = std::signbit(value) ? f.sign() : 0;
  if (std::isinf(value)) return sign | infinity;
  if (value == 0) return sign;
  const int place = f.LastPlace(value);
  const auto significand = static_cast<uint64_t>(std::ldexp(std::fabs(value), -place));
  const int exponent_below = place + f.fraction_bits + f.bias() - 1;
  return sign | ((static_cast<uint64_t>(exponent_below) << f.fraction_bits) + significand);
}

Wide WrapInteger(DataType type, Wide value) {
  const bool is_signed = type == DataType::kInt8 || type == DataType::kInt16 ||
                         type == DataType::kInt32 || type == DataType::kInt64;
  const Wide modulus = Wide{1} << (8 * SizeOf(type));
  const Wide rest = ((value % modulus) + modulus) % modulus;
  return is_signed && rest >= modulus / 2 ? rest - modulus : rest;
}

double IntegerElement(const OpSpec& spec, std::span<const Bytes> sources, size_t i, Bytes& out) {
  const DataType type = spec.input_type;
  Wide total = WrapInteger(type, LoadBits(sources[0], type, i));
  for (const Bytes& source : sources.subspan(1)) {
    const Wide value = WrapInteger(type, LoadBits(source, type, i));
    if (spec.reduction == Reduction::kMin) {
      total = std::min(total, value);
    } else if (spec.reduction == Reduction::kMax) {
      total = std::max(total, value);
    } else if (spec.reduction == Reduction::kProduct) {
      const uint64_t low_bits = static_cast<uint64_t>(total) * static_cast<uint64_t>(value);
      total = WrapInteger(type, low_bits);
    } else if (spec.reduction == Reduction::kAnd) {
      total &= value;
    } else if (spec.reduction == Reduction::kOr) {
      total |= value;
    } else if (spec.reduction == Reduction::kXor) {
      total ^= value;
    } else {
      total += value;
    }
  }
  if (spec.reduction == Reduction::kAverage) total /= static_cast<Wide>(sources.size());
  Append(out, type, static_cast<uint64_t>(total));
  return static_cast<double>(WrapInteger(type, total));
}

double Largest(DataType type) {
  const Format f = FormatOf(type);
  return Decode(type, (f.top_exponent() << f.fraction_bits) - 1);
}

constexpr double kDivisor = 16384;

// A sum, and the same sum of terms that were divided by 16,384. A double has more than twice a
// float's digits, so rounding its sum or product to float gives what float arithmetic would.
struct FloatSum {
  explicit FloatSum(const OpSpec& spec)
      : type(spec.reduce_type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32) {}

  void Add(double value) { Add(value, Round(type, value / kDivisor)); }
  void Add(double value, double divided_value) {
    plain = Round(type, plain + value);
    divided = Round(type, divided + divided_value);
  }
  double Times(double factor) const {
    if (std::isfinite(plain)) return Round(type, plain * Round(type, factor));
    return Round(type, kDivisor * Round(type, divided * Round(type, factor)));
  }

  DataType type;
  double plain = -0.0;
  double divided = -0.0;
};

// A list that is made for every element, and so must not allocate in the usual cases.
template <class T>
using List = absl::InlinedVector<T, 8>;

// Returns element `i` of each source, rounded to the reduce type. They are grouped by node, in the
// order of the nodes' first sources.
List<List<double>> ValuesByNode(const OpSpec& spec, std::span<const Bytes> sources, size_t i,
                                std::span<const int> nodes) {
  List<int> order;
  List<List<double>> values;
  for (size_t s = 0; s < sources.size(); ++s) {
    const int node = nodes.empty() ? 0 : nodes[s];
    const size_t place = std::ranges::find(order, node) - order.begin();
    if (place == order.size()) {
      order.push_back(node);
      values.emplace_back();
    }
    values[place].push_back(
        Round(spec.reduce_type, Decode(spec.input_type, LoadBits(sources[s], spec.input_type, i))));
  }
  return values;
}

DataType WithRange(DataType type) {
  return type == DataType::kFloat16 || IsFloat8(type) ? DataType::kFloat32 : type;
}

// Adds a node's or a subtree's sum, as it would arrive in the type `wire`.
void AddPartial(FloatSum& total, const FloatSum& own, DataType wire, bool marks_large) {
  const double partial = Round(wire, own.Times(1));
  if ((marks_large && std::fabs(partial) >= 0x1p113) || !std::isfinite(partial)) {
    total.Add(INFINITY, own.Times(1 / kDivisor));
  } else {
    total.Add(partial);
  }
}

// Adds up to `capacity` nodes, in as few groups of at most a quarter of that as can hold them.
FloatSum SumOfNodes(const OpSpec& spec, std::span<const List<double>> nodes, size_t capacity,
                    bool alone) {
  FloatSum total(spec);
  if (capacity == 1) {
    for (const double value : nodes[0]) total.Add(value);
    return total;
  }
  const size_t each = capacity / 4;
  for (size_t groups = (nodes.size() + each - 1) / each; groups != 0; --groups) {
    const size_t size = (nodes.size() + groups - 1) / groups;
    const DataType wire = each == 1 ? WithRange(spec.reduce_type) : total.type;
    AddPartial(total, SumOfNodes(spec, nodes.first(size), each, alone), wire,
               wire == DataType::kBFloat16 && !alone);
    nodes = nodes.subspan(size);
  }
  return total;
}

FloatSum SumOf(const OpSpec& spec, const List<List<double>>& by_node) {
  size_t capacity = 1;
  while (capacity < by_node.size()) capacity *= 4;
  const bool alone = std::ranges::all_of(by_node, [](const auto& own) { return own.size() == 1; });
  return SumOfNodes(spec, by_node, capacity, alone);
}

// Returns the scaled result of one element, before it is rounded to the output type.
double FloatResult(const OpSpec& spec, std::span<const Bytes> sources, size_t i,
                   std::span<const int> nodes) {
  const auto terms = static_cast<double>(sources.size());
  if (Adds(spec.reduction)) {
    const FloatSum sum = SumOf(spec, ValuesByNode(spec, sources, i, nodes));
    const double factor = spec.reduction == Reduction::kAverage ? spec.scale / terms : spec.scale;
    const double result = sum.Times(factor);
    if (!std::isfinite(sum.divided) || std::fabs(factor) * terms > 1) return result;
    return std::clamp(result, -Largest(sum.type), Largest(sum.type));
  }
  if (spec.reduction == Reduction::kProduct) nodes = {};
  const DataType type = FloatSum(spec).type;
  List<double> values;
  for (const List<double>& own : ValuesByNode(spec, sources, i, nodes))
    values.insert(values.end(), own.begin(), own.end());
  double total = values.at(0);
  for (const double value : std::span(values).subspan(1)) {
    if (std::isnan(value)) {
      total = value;
    } else if (spec.reduction == Reduction::kMin) {
      total = std::min(total, value);
    } else if (spec.reduction == Reduction::kMax) {
      total = std::max(total, value);
    } else {
      total = Round(type, total * value);
    }
  }
  return Round(type, total * Round(type, spec.scale));
}

double FloatElement(const OpSpec& spec, std::span<const Bytes> sources, size_t i, int first_rank,
                    std::span<const int> nodes, Expected& expected) {
  for (size_t rank = 0; rank < sources.size(); ++rank) {
    if (!std::isfinite(Decode(spec.input_type, LoadBits(sources[rank], spec.input_type, i))))
      expected.stats.nonfinite_ranks.set(first_rank + rank);
  }
  double total = FloatResult(spec, sources, i, nodes);
  const DataType wire = WithRange(spec.reduce_type);
  const bool travels = std::ranges::adjacent_find(nodes, std::not_equal_to()) != nodes.end();
  if (travels && SizeOf(wire) < SizeOf(spec.output_type) && std::isfinite(total))
    total = Round(wire, std::clamp(total, -Largest(wire), Largest(wire)));
  const bool copy = !IsReducing(spec.kind) && spec.input_type == spec.output_type;
  Append(expected.result, spec.output_type,
         copy ? LoadBits(sources[0], spec.input_type, i) : EncodeOne(spec.output_type, total));
  return Round(spec.output_type, total);
}

uint64_t WildFloat(DataType type, Random& random) {
  const Format f = FormatOf(type);
  const uint64_t sign = Draw(random, 1) * f.sign();
  const uint64_t infinity = f.top_exponent() << f.fraction_bits;
  switch (Draw(random, 6)) {
    case 0:
      return sign;
    case 1:
      return sign | infinity;
    case 2:
      return sign | (infinity + 1 + Draw(random, f.one() - 2));
    case 3:
      return sign | Draw(random, f.one());
    case 4: {
      // At or next to a tie of a narrower type, its overflow threshold included.
      const DataType narrow = kFloatTypes.at(Draw(random, 2));
      const uint64_t top = FormatOf(narrow).top_exponent() << FormatOf(narrow).fraction_bits;
      const double below =
          Decode(narrow, Draw(random, 3) == 0 ? top - 1 : 1 + Draw(random, top - 2));
      const double tie = below + std::ldexp(0.5, FormatOf(narrow).LastPlace(below));
      return sign | ((EncodeOne(type, tie) + Draw(random, 2) - 1) & (f.sign() - 1));
    }
    default:
      return random();
  }
}

}  // namespace

std::vector<OpSpec> EveryReduction() {
  std::vector<OpSpec> specs;
  for (const Reduction reduction :
       {Reduction::kSum, Reduction::kAverage, Reduction::kMin, Reduction::kMax, Reduction::kProduct,
        Reduction::kAnd, Reduction::kOr, Reduction::kXor}) {
    for (const DataType input : kFloatTypes) {
      if (IsBitwise(reduction)) break;
      for (const DataType reduce : kFloatTypes) {
        for (const DataType output : kFloatTypes) {
          specs.push_back({OpKind::kAllReduce, reduction, input, reduce, output});
        }
      }
    }
    for (const DataType type : {DataType::kFloat8E4M3, DataType::kFloat8E5M2}) {
      if (!IsBitwise(reduction)) specs.push_back({OpKind::kAllReduce, reduction, type, type, type});
    }
    for (const DataType type : kIntegerTypes) {
      specs.push_back({OpKind::kAllReduce, reduction, type, type, type});
    }
  }
  return specs;
}

Bytes RandomElements(DataType type, size_t count, Random& random) {
  const uint64_t wild_one_in = std::array<uint64_t, 4>{0, 0, 300, 3}.at(Draw(random, 3));
  Bytes bytes;
  for (size_t i = 0; i < count; ++i) {
    if (!IsFloat(type)) {
      Append(bytes, type, random());
    } else if (wild_one_in != 0 && Draw(random, wild_one_in - 1) == 0) {
      Append(bytes, type, WildFloat(type, random));
    } else {
      const auto digits = static_cast<double>(static_cast<int64_t>(random()));
      Append(bytes, type,
             EncodeOne(type, std::ldexp(digits, -58 - static_cast<int>(Draw(random, 20)))));
    }
  }
  return bytes;
}

Bytes Encode(DataType type, std::span<const double> values) {
  Bytes bytes;
  for (const double value : values) Append(bytes, type, EncodeOne(type, value));
  return bytes;
}

Expected Reference(const OpSpec& spec, std::span<const Bytes> sources, int first_rank,
                   std::span<const int> nodes) {
  Expected expected;
  for (size_t i = 0; i < sources[0].size() / SizeOf(spec.input_type); ++i) {
    const double stored = IsFloat(spec.input_type)
                              ? FloatElement(spec, sources, i, first_rank, nodes, expected)
                              : IntegerElement(spec, sources, i, expected.result);
    expected.stats.sum_of_squares += stored * stored;
    if (!std::isfinite(stored)) ++expected.stats.nonfinite_count;
  }
  return expected;
}

Bytes Accumulated(const OpSpec& spec, const Bytes& held, std::span<const Bytes> sources,
                  std::span<const int> nodes) {
  const DataType type = spec.reduce_type;
  Bytes after;
  for (size_t i = 0; i < held.size() / SizeOf(type); ++i) {
    const List<List<double>> by_node = ValuesByNode(spec, sources, i, nodes);
    FloatSum sum = SumOf(spec, by_node);
    // The nodes' total travels to the accumulator as a partial sum does.
    if (by_node.size() > 1) AddPartial(sum, std::exchange(sum, FloatSum(spec)), sum.type, false);
    sum.Add(Decode(type, LoadBits(held, type, i)));
    Append(after, type, EncodeOne(type, sum.Times(1)));
  }
  return after;
}

bool SameSumOfSquares(double actual, double expected, size_t count) {
  if (std::isnan(expected)) return std::isnan(actual);
  if (std::isinf(expected)) return actual == expected;
  return std::fabs(actual - expected) <=
         expected * static_cast<double>(count) * std::numeric_limits<double>::epsilon();
}

}  // namespace gradbus::test
