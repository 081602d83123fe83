// `gradbus run`: starts one process for each rank, and supervises them.
#include <sched.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/rank_processes.h"
#include "client/client.h"
#include "client/ticket.h"
#include "gradbus.hpp"

namespace gradbus::cli {
namespace {

void Export(const char* name, const std::string& value, bool overwrite = true) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the client's thread reads no environment.
  setenv(name, value.c_str(), overwrite ? 1 : 0);
}

int CpusPerRank(int ranks) {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? std::max(1, CPU_COUNT(&cpus) / ranks) : 1;
}

// Tells the daemon that no group should wait any longer for this rank to join.
void ReportExit(const Client& client, const std::string& ticket, int rank, int ranks) try {
  const auto connection = client.get()->connection();
  shm::RankExited message;
  message.secret =
      decltype(message.secret)::Of(client::ReadTicket(ticket, connection->daemon().address).secret);
  message.rank = rank;
  message.world_size = ranks;
  connection->Notify(message);
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the ranks hear of a lost daemon too.
}

}  // namespace

int RunRanks(int ranks, std::vector<std::string> command, Milliseconds grace_period,
             const std::optional<std::string>& socket) {
  if (socket) Export("GRADBUS_SOCKET", *socket);
  // The client would otherwise use the private daemon of a job that this command runs inside.
  Export("GRADBUS_TICKET", client::CreateSecret());
  // This client also keeps a private daemon from exiting while the ranks start.
  const Client client;
  const std::string ticket = client.CreateTicket();
  Export("GRADBUS_TICKET", ticket);
  Export("GRADBUS_WORLD_SIZE", std::to_string(ranks));
  Export("GRADBUS_LOCAL_WORLD_SIZE", std::to_string(ranks));
  // Otherwise each rank's framework would take every core.
  Export("OMP_NUM_THREADS", std::to_string(CpusPerRank(ranks)), /*overwrite=*/false);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  RankProcesses processes(grace_period, [&](int rank) { ReportExit(client, ticket, rank, ranks); });
  for (int rank = 0; rank < ranks; ++rank) {
    Export("GRADBUS_RANK", std::to_string(rank));
    processes.Start(rank, arguments);
  }
  return processes.Supervise();
}

}  // namespace gradbus::cli
