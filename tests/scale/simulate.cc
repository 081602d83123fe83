// Prints what the simulation measures, as one line of JSON.
//
//   simulate scale NODES RANKS_PER_NODE
//   simulate traffic NODES ELEMENTS OPERATIONS
//   simulate faults FIRST_SEED COUNT [NODES]
#include <fmt/ranges.h>

#include <cstdio>
#include <ranges>
#include <span>
#include <string>

#include "tests/scale/fault_schedule.h"
#include "tests/scale/measures.h"

namespace gradbus::scale {
namespace {

void MeasureScale(int nodes, int ranks_per_node) {
  SimulatedJob job({nodes, ranks_per_node});
  const double join = Seconds(job.JoinAll());
  const int streams = MostStreams(job, nodes);
  const uint64_t frames = std::ranges::max(TrafficOf(job, nodes, {}), {}, &Traffic::frames).frames;
  const double small = Seconds(job.RunAll({}));
  // The last node is a leaf of the job's tree, node 1 is a relay, and node 0 is the server.
  std::vector<double> trips;
  std::vector<double> shrinks;
  for (const int node : {nodes - 1, 1, 0}) {
    trips.push_back(TripsToName(job, node));
    shrinks.push_back(Seconds(job.ShrinkAll()));
  }
  job.RunAll({});
  fmt::println(R"({{"join": {}, "streams": {}, "messages": {}, "small": {}, "trips": {}, )"
               R"("shrinks": {}}})",
               join, streams, frames, small, trips, shrinks);
}

void MeasureTraffic(int nodes, int elements, int operations) {
  // No ping or heartbeat is then among the messages.
  SimulatedJob job({.nodes = nodes, .peer_timeout = std::chrono::hours(1)});
  job.JoinAll();
  const std::vector<Traffic> sent =
      TrafficOf(job, nodes, {.count = static_cast<uint64_t>(elements)}, operations);
  fmt::println(R"({{"messages": {}, "bytes": {}}})", std::views::transform(sent, &Traffic::frames),
               std::views::transform(sent, &Traffic::frame_bytes));
}

int RunSchedules(int first, int count, int nodes) {
  int faulty = 0;
  int reformed = 0;
  int finished = 0;
  for (int seed = first; seed < first + count; ++seed) {
    const int size = nodes != 0 ? nodes : NodesOfSchedule(seed);
    try {
      const ScheduleOutcome outcome = RunFaultSchedule(seed, size);
      reformed += outcome.generations > 1 ? 1 : 0;
      finished += outcome.finished != 0 ? 1 : 0;
    } catch (const std::exception& error) {
      fmt::println(stderr, "seed {} with {} nodes: {}", seed, size, error.what());
      ++faulty;
    }
  }
  fmt::println(R"({{"schedules": {}, "faulty": {}, "reformed": {}, "finished": {}}})", count,
               faulty, reformed, finished);
  return faulty != 0 ? 1 : 0;
}

int Run(std::span<char*> words) {
  const std::string command = words.size() >= 3 ? words[0] : "";
  const auto number = [&](size_t index) {
    return index < words.size() ? std::stoi(words[index]) : 0;
  };
  if (command == "faults") return RunSchedules(number(1), number(2), number(3));
  if (command == "scale") {
    MeasureScale(number(1), number(2));
  } else if (command == "traffic") {
    MeasureTraffic(number(1), number(2), number(3));
  } else {
    throw std::invalid_argument("see the top of tests/scale/simulate.cc for the arguments");
  }
  return 0;
}

}  // namespace
}  // namespace gradbus::scale

int main(int argc, char** argv) try {
  return gradbus::scale::Run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "simulate: %s\n", error.what());
  return 1;
}
