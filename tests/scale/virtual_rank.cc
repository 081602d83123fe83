#include "tests/scale/virtual_rank.h"

#include <cmath>
#include <stdexcept>

namespace gradbus::scale {

void VirtualRank::Submit(const Workload& workload) {
  const uint64_t number = completed + operations_.size();
  Submitted& operation = operations_.emplace_back();
  Request& request = operation.request;
  request.spec.kind = workload.kind;
  if (workload.kind == OpKind::kGradient) request.spec.schedule = {2, 1, 1};
  TensorShape& shape = request.shapes.emplace_back(workload.count);
  if (workload.kind != OpKind::kAllReduce) {
    const uint64_t owners = workload.shard_size != 0 ? workload.shard_size : assignment.world_size;
    shape.chunk = (workload.count + owners - 1) / owners;
    shape.shard_size = workload.shard_size;
  }
  const Range input = InputRange(request.spec, shape, assignment.rank);
  const int weight = IsReducing(workload.kind) ? WeightOf(process_) : 0;
  for (uint64_t element = input.begin; element < input.end; ++element)
    operation.input.push_back(CommonOf(number, element) + static_cast<float>(weight));
  operation.output.resize(OutputRange(request.spec, shape, assignment.rank).size(), NAN);
  operation.accumulator.resize(AccumulatorRange(request.spec, shape, assignment.rank).size());
  const auto bytes = [](std::vector<float>& values) {
    return reinterpret_cast<std::byte*>(values.data());
  };
  request.memory = {
      {bytes(operation.input), bytes(operation.output), bytes(operation.accumulator)}};
  if (workload.in_order) request.staging = &slot_;
}

void VirtualRank::Admit(const RankAssignment& given, const Lineage& its_lineage) {
  assignment = given;
  lineage = its_lineage;
  last_event = now_();
}

void VirtualRank::Fail(const Error& error) {
  if (failure) return;
  failure = error;
  last_event = now_();
}

void VirtualRank::Complete(const OpResult& result) {
  const Submitted& operation = operations_.front();
  const Request& request = operation.request;
  const bool reduces = IsReducing(request.spec.kind);
  const auto total_weight = static_cast<float>(reduces ? total_weight_(*this) : 0);
  const auto terms = static_cast<float>(reduces ? assignment.world_size : 1);
  const auto expected = [&](uint64_t element) {
    return total_weight + (terms * CommonOf(completed, element));
  };
  const Range output = OutputRange(request.spec, request.shapes[0], assignment.rank);
  bool right = result.nonfinite_count == 0;
  for (uint64_t element = output.begin; element < output.end; ++element)
    right &= operation.output[element - output.begin] == expected(element);
  // These are whole numbers, so their sum is exact in any order.
  double squares = 0;
  for (uint64_t element = 0; element < request.shapes[0].count; ++element)
    squares += double{expected(element)} * expected(element);
  if (!right || squares != result.sum_of_squares) {
    throw std::logic_error(fmt::format("rank {} has a wrong result of its operation {} ({})",
                                       assignment.rank, completed + 1, request.spec.kind));
  }
  operations_.pop_front();
  --read_;
  ++completed;
  last_event = now_();
}

}  // namespace gradbus::scale
