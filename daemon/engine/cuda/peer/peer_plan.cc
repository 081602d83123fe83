#include "daemon/engine/cuda/peer/peer_plan.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace gradbus::engine::cuda {
namespace {

// Returns the GPUs of `operands` other than `except`, each once.
std::vector<int> GpusOf(std::span<const Operand> operands, int except = -1) {
  std::vector<int> gpus;
  for (const Operand& operand : operands) {
    if (operand.gpu != except && std::ranges::count(gpus, operand.gpu) == 0)
      gpus.push_back(operand.gpu);
  }
  return gpus;
}

std::vector<int> CandidatesFor(const GpuPiece& piece, OpKind kind, PeerMethod method) {
  if (piece.counts.accumulators != 0) return {piece.operands[piece.counts.sources].gpu};
  if (IsReducing(kind)) return GpusOf(piece.destinations());
  const int source = piece.operands[0].gpu;
  std::vector<int> others = GpusOf(piece.destinations(), source);
  const bool relays =
      kind == OpKind::kBroadcast && method == PeerMethod::kCopy && others.size() > 1;
  return relays ? others : std::vector{source};
}

// Adds the copies from `origin` to each of `destinations` that is on no GPU of `served`.
void Distribute(Operand origin, std::span<const Operand> destinations, uint64_t bytes, int served,
                PeerProgram& program) {
  for (auto next = destinations.begin(); next != destinations.end(); ++next) {
    if (next->gpu == served || *next == origin) continue;
    const auto first = std::ranges::find(destinations, next->gpu, &Operand::gpu);
    if (first == next || next->gpu == origin.gpu) {
      program.from_owners.push_back({origin, *next, bytes});
    } else {
      program.within_gpus.push_back({*first, *next, bytes});
    }
  }
}

void LowerCopy(const GpuPiece& piece, uint64_t bytes, PeerProgram& program) {
  const Operand source = piece.operands[0];
  if (source.gpu == piece.owner)
    return Distribute(source, piece.destinations(), bytes, -1, program);
  const Operand relay = *std::ranges::find(piece.destinations(), piece.owner, &Operand::gpu);
  for (const Operand& to : piece.destinations()) {
    if (to == relay || (to.gpu == source.gpu && to != source))
      program.to_owners.push_back({source, to, bytes});
  }
  Distribute(relay, piece.destinations(), bytes, source.gpu, program);
}

// `buffer` is the first free address of the owner's copy buffer.
void LowerKernel(const GpuPiece& piece, const Arithmetic& arithmetic, uint64_t& buffer,
                 PeerProgram& program) {
  const auto allocate = [&](uint64_t bytes) {
    return Operand{piece.owner, std::exchange(buffer, buffer + RoundUpToGranule(bytes))};
  };
  GpuPiece& local = program.kernels[piece.owner].emplace_back(piece);
  for (Operand& source : std::span(local.operands).first(piece.counts.sources)) {
    if (source.gpu == piece.owner) continue;
    const uint64_t bytes = piece.count * SizeOf(arithmetic.input_type);
    source = program.to_owners.emplace_back(source, allocate(bytes), bytes).to;
  }
  if (piece.counts.destinations == 0) return;
  const size_t first = piece.counts.sources + piece.counts.accumulators;
  const uint64_t bytes = piece.count * SizeOf(arithmetic.output_type);
  local.operands.resize(first);
  for (const Operand& to : piece.destinations()) {
    if (to.gpu == piece.owner) local.operands.push_back(to);
  }
  if (local.operands.size() == first) local.operands.push_back(allocate(bytes));
  local.counts.destinations = local.operands.size() - first;
  Distribute(local.operands[first], piece.destinations(), bytes, piece.owner, program);
}

// Has each GPU begin with the next one up, so that no GPU receives from all others at once.
void Stagger(std::vector<PeerCopy>& copies) {
  std::ranges::stable_sort(copies, {}, [](const PeerCopy& copy) {
    return std::tuple(copy.from.gpu, copy.to.gpu <= copy.from.gpu, copy.to.gpu);
  });
}

}  // namespace

GpuPiece GpuPiece::TakeFront(uint64_t elements, const Arithmetic& arithmetic) {
  GpuPiece front = *this;
  front.count = std::min(count, elements);
  count -= front.count;
  for (size_t index = 0; index < operands.size(); ++index) {
    DataType type = arithmetic.output_type;
    if (index < counts.sources + counts.accumulators) type = arithmetic.accumulator_type;
    if (index < counts.sources) type = arithmetic.input_type;
    operands[index].address += front.count * SizeOf(type);
  }
  return front;
}

std::vector<LoadBalancer::Part> LoadBalancer::Divide(uint64_t count,
                                                     std::span<const int> candidates) {
  const uint64_t length = RoundUpToGranule(
      std::max(min_elements_, (count + candidates.size() - 1) / candidates.size()));
  std::vector<Part> parts;
  for (uint64_t begin = 0; begin < count; begin += length) {
    const int idlest = std::ranges::min(candidates, {}, [this](int each) { return loads_[each]; });
    loads_[idlest] += parts.emplace_back(std::min(length, count - begin), idlest).count;
  }
  return parts;
}

std::vector<GpuPiece> AssignOwners(std::vector<GpuPiece> pieces, OpKind kind, PeerMethod method,
                                   const Arithmetic& arithmetic, uint64_t min_elements) {
  std::vector<GpuPiece> owned;
  LoadBalancer balancer(min_elements);
  for (GpuPiece& piece : pieces) {
    for (const auto [count, gpu] : balancer.Divide(piece.count, CandidatesFor(piece, kind, method)))
      owned.emplace_back(piece.TakeFront(count, arithmetic)).owner = gpu;
  }
  return owned;
}

RoundPlanner::RoundPlanner(std::vector<GpuPiece> pieces, PeerMethod method,
                           const Arithmetic& arithmetic, uint64_t capacity)
    : method_(method), arithmetic_(arithmetic), capacity_(capacity) {
  for (GpuPiece& piece : pieces) backlog_[piece.owner].push_back(std::move(piece));
}

std::vector<size_t> RoundPlanner::BufferedArrays(const GpuPiece& piece) const {
  if (method_ != PeerMethod::kKernel) return {};
  const auto is_remote = [&](const Operand& operand) { return operand.gpu != piece.owner; };
  std::vector<size_t> sizes(std::ranges::count_if(piece.sources(), is_remote),
                            SizeOf(arithmetic_.input_type));
  if (piece.counts.destinations != 0 && std::ranges::all_of(piece.destinations(), is_remote))
    sizes.push_back(SizeOf(arithmetic_.output_type));
  return sizes;
}

PeerRound RoundPlanner::TakeRound() {
  PeerRound round;
  for (auto& [owner, pieces] : backlog_) {
    uint64_t used = 0;
    while (!pieces.empty()) {
      const std::vector<size_t> sizes = BufferedArrays(pieces.front());
      const uint64_t element_bytes = std::reduce(sizes.begin(), sizes.end(), uint64_t{0});
      const uint64_t room = element_bytes == 0
                                ? UINT64_MAX
                                : (capacity_ - used) / element_bytes / kGranule * kGranule;
      if (room == 0) break;
      const uint64_t count =
          round.pieces.emplace_back(pieces.front().TakeFront(room, arithmetic_)).count;
      for (const size_t size : sizes) used += RoundUpToGranule(count * size);
      if (pieces.front().count == 0) pieces.pop_front();
    }
    if (used != 0) round.buffer_bytes[owner] = used;
  }
  std::erase_if(backlog_, [](const auto& entry) { return entry.second.empty(); });
  return round;
}

PeerProgram RoundPlanner::Lower(const PeerRound& round, std::map<int, uint64_t> buffers) const {
  PeerProgram program;
  for (const GpuPiece& piece : round.pieces) {
    if (method_ == PeerMethod::kCopy) {
      LowerCopy(piece, piece.count * SizeOf(arithmetic_.input_type), program);
    } else if (method_ == PeerMethod::kKernel) {
      LowerKernel(piece, arithmetic_, buffers[piece.owner], program);
    } else {
      program.kernels[piece.owner].push_back(piece);
    }
  }
  for (auto* copies : {&program.to_owners, &program.from_owners, &program.within_gpus})
    Stagger(*copies);
  return program;
}

}  // namespace gradbus::engine::cuda
