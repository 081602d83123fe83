#include "daemon/engine/net/step_program.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernel/kernel.h"
#include "kernel/numerics.h"
#include "plan/transfers.h"

namespace gradbus::engine::net {
namespace {

constexpr size_t kCacheLine = 64;

// Returns whether the partial sums that a kernel has just made need a trailer. Large ones in
// bfloat16 do, since their rounding could decide whether the result is finite. It makes them
// infinite, so that the reducer looks them up.
bool MarkLargePartials(const KernelArgs& args, const OpStats& seen) {
  constexpr double kLarge = plan::kLargePartial;
  if (args.spec.output_type != DataType::kBFloat16) return seen.nonfinite_count != 0;
  if (seen.sum_of_squares < kLarge * kLarge) return false;
  constexpr auto kInfinity = Narrow<BFloat16>(INFINITY);
  for (std::byte* partials : args.destinations) {
    for (size_t at = 0; at < args.count * sizeof(BFloat16); at += sizeof(BFloat16)) {
      BFloat16 partial{};
      std::memcpy(&partial, partials + at, sizeof(partial));
      if (std::fabs(Widen(partial)) >= kLarge)
        std::memcpy(partials + at, &kInfinity, sizeof(kInfinity));
    }
  }
  return true;
}

}  // namespace

void StepProgram::Clear() {
  rounds_.clear();
  // Addresses point into the rounds, which therefore must not move.
  rounds_.reserve(kMaxRounds);
  scratch_ = {};
}

StepProgram::Round& StepProgram::RoundAt(int round) {
  if (round >= rounds()) rounds_.resize(round + 1);
  return rounds_[round];
}

StepProgram::Address StepProgram::Reserve(Region& region, size_t bytes, size_t growth) {
  region.growth = std::max(region.growth, growth);
  return {nullptr, 0, &region, std::exchange(region.size, region.size + bytes)};
}

void StepProgram::Finish() {
  size_t end = 0;
  const auto place = [&end](Region& region) {
    region.start = end;
    end += (region.capacity() + kCacheLine - 1) / kCacheLine * kCacheLine;
  };
  place(scratch_);
  for (Round& round : rounds_) {
    for (auto& [node, region] : round.outgoing) place(region);
    for (auto& [node, region] : round.incoming) place(region);
  }
  if (arena_.size() < end) arena_.resize(end);
}

double StepProgram::TrafficOf(int round) const {
  double bytes = 0;
  for (const KernelCall& call : rounds_[round].kernels) {
    bytes += static_cast<double>(call.count) *
             ((call.sources.size() * SizeOf(call.spec.input_type)) +
              (call.destinations.size() * SizeOf(call.spec.output_type)));
  }
  return bytes;
}

std::span<std::byte*> StepProgram::Resolve(const Addresses& addresses,
                                           std::vector<std::byte*>& storage, bool trailer) {
  storage.resize(addresses.size());
  std::ranges::transform(addresses, storage.begin(), [&](const Address& address) {
    if (address.memory != nullptr) return address.memory;
    const Region& region = *address.region;
    return arena_.data() + region.start +
           (trailer ? region.size + (address.offset * region.growth) : address.offset);
  });
  return storage;
}

void StepProgram::Run(int round, OpStats& stats) {
  for (const KernelCall& call : RoundAt(round).kernels) {
    KernelArgs args = {.spec = call.spec,
                       .sources = Resolve(call.sources, sources_),
                       .destinations = Resolve(call.destinations, destinations_),
                       .count = call.count,
                       .accumulates = call.accumulates,
                       .makes_partials = call.makes_partials,
                       .terms = call.terms,
                       .saturates = call.saturates,
                       .bypass_cache = call.bypass_cache,
                       .cached_destinations = static_cast<size_t>(
                           std::ranges::count(call.destinations, nullptr, &Address::memory)),
                       .portable_stats = call.portable_stats};
    if (call.reads_trailers)
      args.scaled_sources = Resolve(call.sources, scaled_sources_, /*trailer=*/true);
    OpStats seen;
    RunKernel(args, seen);
    if (call.writes_trailers && MarkLargePartials(args, seen)) {
      args.spec.output_type = SumType(args.spec);
      args.spec.scale = ScaleDown(1.0);
      args.destinations = Resolve(call.destinations, destinations_, /*trailer=*/true);
      RunKernel(args, seen);
      for (const Address& address : call.destinations) address.region->overflowed = true;
    }
    if (call.measured) stats += {seen.sum_of_squares, seen.nonfinite_count, {}};
    if (!call.reads_inputs) continue;
    for (size_t source = 0; source < call.sources.size(); ++source) {
      if (seen.nonfinite_ranks[source]) stats.nonfinite_ranks.set(call.sources[source].local_index);
    }
  }
}

}  // namespace gradbus::engine::net
