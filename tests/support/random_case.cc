#include "tests/support/random_case.h"

#include <algorithm>
#include <cmath>

namespace gradbus::test {
namespace {

// Small whole numbers or, for a product, powers of two; now and then an infinity or a NaN.
Bytes ExactlyReducible(Reduction reduction, DataType type, size_t count, Random& random) {
  constexpr std::array kFactors = {-2.0, -1.0, 0.5, 2.0};
  std::vector<double> values(count);
  for (double& value : values) {
    value =
        Adds(reduction) ? static_cast<double>(Draw(random, 16)) - 8 : kFactors.at(Draw(random, 3));
  }
  if (count != 0 && Draw(random, 9) == 0) {
    values[Draw(random, count - 1)] = Draw(random, 1) == 0 ? INFINITY : NAN;
  }
  return Encode(type, values);
}

Bytes Slice(const Bytes& whole, Range elements, DataType type) {
  return {whole.begin() + (elements.begin * SizeOf(type)),
          whole.begin() + (elements.end * SizeOf(type))};
}

void Append(Bytes& bytes, const Bytes& more) {
  bytes.insert(bytes.end(), more.begin(), more.end());
}

class CaseBuilder {
 public:
  CaseBuilder(const OpSpec& spec, const std::vector<int>& nodes, bool exact_sums, Random& random)
      : spec_(spec),
        nodes_(nodes),
        ranks_(static_cast<int>(nodes.size())),
        shard_size_(ranks_),
        random_(random),
        exact_(exact_sums && IsReducing(spec.kind) &&
               (Adds(spec.reduction) || spec.reduction == Reduction::kProduct) &&
               IsFloat(spec.input_type)) {}

  RandomCase Build(int root) && {
    DrawChunks(root);
    const Range whole = {0, case_.tensor.count};
    const int source = case_.tensor.source = Draw(random_, ranks_ - 1);
    case_.accumulators.resize(ranks_);
    case_.outputs.resize(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) {
      Range held = IsReducing(spec_.kind) ? whole : chunks_[rank];
      if (spec_.kind == OpKind::kScatter) held = rank == source ? whole : Range{};
      const Bytes values = Values(spec_.input_type, held.size());
      case_.inputs.push_back({held, values, values});
    }
    if (spec_.kind == OpKind::kScatter) {
      Deliver(Reference(spec_, Inputs(source, 1), source));
    } else if (!IsReducing(spec_.kind)) {
      Gather();
    } else if (!spec_.schedule.accumulates) {
      Deliver(Reference(spec_, Inputs(0, ranks_), 0, nodes_));
    } else {
      Accumulate();
    }
    return std::move(case_);
  }

 private:
  Bytes Values(DataType type, size_t count) {
    return exact_ ? ExactlyReducible(spec_.reduction, type, count, random_)
                  : RandomElements(type, count, random_);
  }

  std::vector<Bytes> Inputs(int first, int count) const {
    std::vector<Bytes> inputs;
    for (int rank = first; rank < first + count; ++rank)
      inputs.push_back(case_.inputs[rank].before);
    return inputs;
  }

  void DrawChunks(int root) {
    gradbus_tensor& tensor = case_.tensor;
    tensor.count = Draw(random_, std::array{0, 9, 300, 300, 3000, 12000}.at(Draw(random_, 5)));
    int first = root;
    uint64_t chunk = tensor.count;
    if (spec_.kind != OpKind::kAllReduce && spec_.kind != OpKind::kBroadcast) {
      if (spec_.kind == OpKind::kGradient ||
          (spec_.kind == OpKind::kAllGather && Draw(random_, 1) == 0)) {
        do {
          shard_size_ = 1 + Draw(random_, ranks_ - 1);
        } while (ranks_ % shard_size_ != 0);
        tensor.shard_size = shard_size_ == ranks_ && Draw(random_, 1) == 0 ? 0 : shard_size_;
      } else if (Draw(random_, 2) == 0) {
        first = tensor.first_rank = Draw(random_, ranks_ - 1);
      }
      chunk = (tensor.count + shard_size_ - first - 1) / (shard_size_ - first);
      if (Draw(random_, 2) == 0) tensor.chunk = chunk += Draw(random_, tensor.count);
    }
    uint64_t next = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank % shard_size_ == 0) next = 0;
      const uint64_t size = rank < first ? 0 : std::min(chunk, tensor.count - next);
      chunks_.push_back({next, next + size});
      next += size;
    }
  }

  void Gather() {
    for (int first = 0; first < ranks_; first += shard_size_) {
      Bytes whole;
      for (int rank = first; rank < first + shard_size_; ++rank) {
        const Expected part = Reference(spec_, Inputs(rank, 1), rank);
        Append(whole, part.result);
        case_.stats += first == 0 ? part.stats : OpStats{0, 0, part.stats.nonfinite_ranks};
      }
      std::fill_n(&case_.outputs[first], shard_size_, RankPart{{0, case_.tensor.count}, {}, whole});
    }
  }

  void Deliver(const Expected& expected) {
    case_.stats += expected.stats;
    for (int rank = 0; rank < ranks_; ++rank) {
      const Range held =
          spec_.kind == OpKind::kAllReduce ? Range{0, case_.tensor.count} : chunks_[rank];
      case_.outputs[rank] = {held, {}, Slice(expected.result, held, spec_.output_type)};
    }
  }

  // At level 1 each rank has a whole accumulator. Otherwise each shard group has one between them.
  void Accumulate() {
    const DataType type = spec_.reduce_type;
    const int run = spec_.schedule.level == 1 ? 1 : shard_size_;
    std::vector<Bytes> totals;
    for (int first = 0; first < ranks_; first += run) {
      const Bytes before = Values(type, case_.tensor.count);
      const std::vector<Bytes> inputs = Inputs(first, run);
      case_.stats.nonfinite_ranks |= Reference(spec_, inputs, first).stats.nonfinite_ranks;
      totals.push_back(Accumulated(spec_, before, inputs, std::span(nodes_).subspan(first, run)));
      for (int rank = first; rank < first + run; ++rank) {
        const Range held = run == 1 ? Range{0, case_.tensor.count} : chunks_[rank];
        case_.accumulators[rank] = {held, Slice(before, held, type),
                                    Slice(totals.back(), held, type)};
      }
    }
    if (!spec_.schedule.syncs) return;
    OpSpec last = {OpKind::kAllReduce, Reduction::kSum, type, type, spec_.output_type};
    last.scale = spec_.reduction == Reduction::kAverage ? spec_.scale / ranks_ : spec_.scale;
    // Each chunk's accumulators are on other ranks, and so maybe on other nodes.
    Expected expected;
    for (int owner = 0; owner < run; ++owner) {
      const Range chunk = run == 1 ? Range{0, case_.tensor.count} : chunks_[owner];
      std::vector<Bytes> held;
      held.reserve(totals.size());
      for (const Bytes& total : totals) held.push_back(Slice(total, chunk, type));
      std::vector<int> nodes;
      for (int rank = owner; rank < ranks_; rank += run) nodes.push_back(nodes_[rank]);
      const Expected part = Reference(last, held, 0, nodes);
      Append(expected.result, part.result);
      expected.stats += part.stats;
    }
    expected.stats.nonfinite_ranks.reset();
    Deliver(expected);
  }

  const OpSpec& spec_;
  const std::vector<int>& nodes_;
  const int ranks_;
  int shard_size_;
  Random& random_;
  const bool exact_;
  std::vector<Range> chunks_;  // By rank.
  RandomCase case_;
};

}  // namespace

RandomCase DrawRandomCase(const OpSpec& spec, int root, const std::vector<int>& nodes,
                          bool exact_sums, Random& random) {
  return CaseBuilder(spec, nodes, exact_sums, random).Build(root);
}

}  // namespace gradbus::test
