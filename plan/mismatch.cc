#include "plan/mismatch.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace gradbus::plan {
namespace {

uint32_t CaptureOf(const Request& request) {
  return request.shapes.empty() ? 0 : request.shapes[0].capture;
}

std::optional<std::string> FindMismatch(int rank_a, const Request& a, int rank_b,
                                        const Request& b) {
  const auto memory = [](const Request& r) {
    return r.gpu == kHost ? "host memory" : "GPU memory";
  };
  const bool same_memory = (a.gpu == kHost) == (b.gpu == kHost);
  if (a.spec == b.spec && a.shapes == b.shapes && same_memory) return std::nullopt;
  // The lower rank comes first, so that the message does not depend on who arrived first.
  if (rank_b < rank_a) return FindMismatch(rank_b, b, rank_a, a);

  const auto differ = [&](std::string_view what, auto value_a, auto value_b) {
    return fmt::format("ranks disagree on the {}: rank {} passed {} but rank {} passed {}", what,
                       rank_a, value_a, rank_b, value_b);
  };
  if (CaptureOf(a) != CaptureOf(b))
    return fmt::format("ranks {} and {} replay different CUDA graphs", rank_a, rank_b);
  const OpSpec& x = a.spec;
  const OpSpec& y = b.spec;
  if (x.kind != y.kind) {
    return fmt::format("ranks disagree on the operation: rank {} called {} but rank {} called {}",
                       rank_a, x.kind, rank_b, y.kind);
  }
  if (x.input_type != y.input_type) return differ("input type", x.input_type, y.input_type);
  if (x.reduce_type != y.reduce_type) return differ("reduce type", x.reduce_type, y.reduce_type);
  if (x.output_type != y.output_type) return differ("output type", x.output_type, y.output_type);
  if (x.reduction != y.reduction) return differ("reduction", x.reduction, y.reduction);
  if (x.scale != y.scale) return differ("scale", x.scale, y.scale);
  if (x.schedule.level != y.schedule.level)
    return differ("level", x.schedule.level, y.schedule.level);
  if (x.schedule.accumulates != y.schedule.accumulates) {
    return differ("accumulation", x.schedule.accumulates != 0, y.schedule.accumulates != 0);
  }
  if (x.schedule != y.schedule) return differ("sync", x.schedule.syncs != 0, y.schedule.syncs != 0);
  if (a.shapes.size() != b.shapes.size()) {
    return differ("number of tensors", a.shapes.size(), b.shapes.size());
  }
  if (a.shapes == b.shapes) {
    return differ("kind of memory", memory(a), memory(b)) +
           (x.kind == OpKind::kScatter ? " (none counts as the host's, so on GPUs let a rank "
                                         "without elements copy one to itself)"
                                       : "");
  }

  const auto [p, q] = std::ranges::mismatch(a.shapes, b.shapes);
  const std::string which =
      a.shapes.size() == 1 ? "" : fmt::format(" of tensor {}", p - a.shapes.begin());
  if (p->count != q->count) return differ("element count" + which, p->count, q->count);
  if (p->shard_size != q->shard_size)
    return differ("shard size" + which, p->shard_size, q->shard_size);
  if (p->source != q->source) return differ("source" + which, p->source, q->source);
  if (p->chunk != q->chunk) return differ("chunk size" + which, p->chunk, q->chunk);
  return differ((x.kind == OpKind::kBroadcast ? "root" : "first rank") + which, p->first_rank,
                q->first_rank);
}

}  // namespace

void CheckMatch(int rank_a, const Request& a, int rank_b, const Request& b) {
  if (const auto mismatch = FindMismatch(rank_a, a, rank_b, b)) {
    throw Error(ErrorCode::kMismatch,
                *mismatch + "; submit the same operations in the same order on every rank",
                RankList::Of(OnlyRank(rank_a) | OnlyRank(rank_b)));
  }
}

}  // namespace gradbus::plan
