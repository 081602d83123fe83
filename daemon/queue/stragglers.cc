#include "daemon/queue/stragglers.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

namespace gradbus::queue {
namespace {

constexpr Milliseconds kLate{1};
constexpr size_t kMinTimes = 8;
constexpr double kMinPersistence = 0.75;
constexpr double kMinShare = 0.1;

template <class T, class Projection = std::identity>
T LowerMedian(std::vector<T> values, Projection projection = {}) {
  const auto middle = values.begin() + ((values.size() - 1) / 2);
  std::ranges::nth_element(values, middle, {}, projection);
  return *middle;
}

}  // namespace

std::vector<Straggler> FindStragglers(std::span<const OpRecord> history) {
  if (!history.empty() && history.back().finished == kNever)
    history = history.first(history.size() - 1);
  std::map<int, std::vector<Clock::duration>> delays;
  size_t held_up = 0;
  for (const OpRecord& record : history) {
    const Time punctual = LowerMedian(record.arrivals, &Arrival::time).time;
    for (const auto [rank, time] : record.arrivals) {
      if (time - punctual >= kLate) delays[rank].push_back(time - punctual);
    }
    if (record.last_arrival() - punctual >= kLate) ++held_up;
  }

  std::vector<Straggler> stragglers;
  for (const auto& [rank, own] : delays) {
    const double share = Seconds(std::reduce(own.begin(), own.end())) /
                         Seconds(history.back().finished - history.front().opened);
    if (own.size() >= kMinTimes && own.size() >= kMinPersistence * held_up && share >= kMinShare) {
      stragglers.push_back({rank, static_cast<uint32_t>(own.size()),
                            static_cast<uint32_t>(history.size()), LowerMedian(own), share});
    }
  }
  return stragglers;
}

}  // namespace gradbus::queue
