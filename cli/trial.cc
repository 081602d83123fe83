#include "cli/trial.h"

#include <fmt/format.h>

#include <future>
#include <vector>

#include "gradbus.hpp"

namespace gradbus::cli {
namespace {

constexpr std::chrono::seconds kTrialTimeout{10};
// Several steps, so that staging and the engine's threads take part.
constexpr size_t kElements = size_t{1} << 20;

void ReduceAs(const Client& client, const std::string& ticket, int rank, std::span<float> data) {
  Group group =
      client.Join(ticket, rank, 2, {.job_name = "gradbus doctor", .timeout = kTrialTimeout});
  for (size_t i = 0; i < data.size(); ++i) data[i] = static_cast<float>(i * (rank + 1));
  group.AllReduce(data).Wait();
  for (size_t i = 0; i < data.size(); ++i) {
    if (data[i] == static_cast<float>(3 * i)) continue;
    throw std::runtime_error(fmt::format(
        "rank {} got {} for element {}, not {}; test this machine's memory, and report it", rank,
        data[i], i, 3 * i));
  }
}

}  // namespace

struct Trial::Session {
  Client client;
};

Trial::Trial(const std::string& socket)
    : session_(std::make_unique<Session>(Client(socket, kTrialTimeout))) {}

Trial::~Trial() = default;

std::string Trial::Reduce() const {
  const Client& client = session_->client;
  const std::string ticket = client.CreateTicket();
  const Buffer<float> shared = client.Allocate<float>(kElements);
  std::vector<float> ordinary(kElements);
  auto other = std::async(std::launch::async, [&] { ReduceAs(client, ticket, 1, ordinary); });
  ReduceAs(client, ticket, 0, shared);
  other.get();
  return "two ranks have summed 4 MiB of host memory, shared and staged, to the right result";
}

}  // namespace gradbus::cli
