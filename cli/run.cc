// `gradbus run`: starts one process for each rank, and supervises them.
#include <sched.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/job_setup.h"
#include "cli/rank_processes.h"
#include "client/client.h"
#include "client/ticket.h"
#include "gradbus.hpp"

namespace gradbus::cli {
namespace {

int CpusPerRank(int ranks) {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? std::max(1, CPU_COUNT(&cpus) / ranks) : 1;
}

// Tells the daemon that no group should wait any longer for this rank to join.
void ReportExit(const JobSetup& job, int rank) try {
  const auto connection = job.client.get()->connection();
  shm::RankExited message;
  message.secret = decltype(message.secret)::Of(
      client::ReadTicket(job.ticket, connection->daemon().address).secret);
  message.rank = rank;
  message.world_size = job.world_size;
  connection->Notify(message);
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the ranks hear of a lost daemon too.
}

// Exports gradbus's own variables and torchrun's, apart from those that differ between ranks.
void ExportJob(const JobSetup& job, const RunOptions& options) {
  Export("GRADBUS_TICKET", job.ticket);
  Export("GRADBUS_REDIRECT", options.redirect ? 1 : 0);
  for (const char* name : {"GRADBUS_WORLD_SIZE", "WORLD_SIZE", "ROLE_WORLD_SIZE"})
    Export(name, job.world_size);
  for (const char* name : {"GRADBUS_LOCAL_WORLD_SIZE", "LOCAL_WORLD_SIZE"})
    Export(name, options.ranks);
  Export("GROUP_RANK", options.node_rank);
  Export("GROUP_WORLD_SIZE", options.nodes);
  Export("ROLE_NAME", "default");
  Export("MASTER_ADDR", job.master_address);
  Export("MASTER_PORT", job.master_port);
  // Lightning and others see from this one that they need not start ranks themselves.
  Export("TORCHELASTIC_RUN_ID", job.run_id);
  Export("TORCHELASTIC_RESTART_COUNT", 0);
  Export("TORCHELASTIC_MAX_RESTARTS", 0);
  // There is no agent, so rank 0 serves PyTorch's store, and errors go to standard error.
  Export("TORCHELASTIC_USE_AGENT_STORE", "False");
  Export("TORCHELASTIC_ERROR_FILE", "");
  ExportIfUnset("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1);
  // Otherwise each rank's framework would take every core.
  ExportIfUnset("OMP_NUM_THREADS", CpusPerRank(options.ranks));
}

void WarnIfRedirectIsBlocked() {
  const char* autoload = secure_getenv("TORCH_DEVICE_BACKEND_AUTOLOAD");
  if (autoload == nullptr || std::string_view(autoload) == "1") return;
  fmt::println(stderr,
               "gradbus: TORCH_DEVICE_BACKEND_AUTOLOAD keeps PyTorch from loading gradbus, so "
               "scripts stay on their own backend; unset it, or pass --no-redirect");
}

}  // namespace

int RunRanks(RunOptions options) {
  if (options.redirect) WarnIfRedirectIsBlocked();
  const JobSetup job = SetUpJob(options);
  ExportJob(job, options);

  std::vector<char*> arguments(options.command.size() + 1);
  std::ranges::transform(options.command, arguments.begin(),
                         [](std::string& word) { return word.data(); });
  RankProcesses processes(options.grace_period, [&](int rank) { ReportExit(job, rank); });
  for (int local_rank = 0; local_rank < options.ranks; ++local_rank) {
    const int rank = job.first_rank + local_rank;
    for (const char* name : {"GRADBUS_RANK", "RANK", "ROLE_RANK"}) Export(name, rank);
    Export("LOCAL_RANK", local_rank);
    processes.Start(rank, arguments);
  }
  return processes.Supervise();
}

}  // namespace gradbus::cli
