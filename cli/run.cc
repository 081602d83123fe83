// `gradbus run`: starts one process for each rank, and supervises them.
#include <sched.h>

#include <algorithm>
#include <cstdlib>

#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/job_setup.h"
#include "cli/rank_processes.h"
#include "cli/recovery/supervisor.h"
#include "client/snapshot/keeper.h"

namespace gradbus::cli {
namespace {

int CpusPerRank(int ranks) {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? std::max(1, CPU_COUNT(&cpus) / ranks) : 1;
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
  Export("TORCHELASTIC_MAX_RESTARTS", options.max_restarts);
  // There is no agent, so rank 0 serves PyTorch's store, and errors go to standard error.
  Export("TORCHELASTIC_USE_AGENT_STORE", "False");
  Export("TORCHELASTIC_ERROR_FILE", "");
  ExportIfUnset("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1);
  // These would come from a job that this command runs inside.
  for (const auto& [name, value] : RankVariables(job, 0)) Unset(name.c_str());
  for (const char* name :
       {"GRADBUS_RECOVERY", "GRADBUS_PROCESS_ID", "GRADBUS_RESTART_COUNT", "GRADBUS_REPLACEMENT"}) {
    Unset(name);
  }
  if (options.max_restarts != 0) Export("GRADBUS_RECOVERY", "replace");
  if (options.min_ranks != 0) Export("GRADBUS_RECOVERY", "shrink");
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

int RunRanks(const RunOptions& options) {
  if (options.redirect) WarnIfRedirectIsBlocked();
  JobSetup job = SetUpJob(options);
  ExportJob(job, options);

  if (options.recovers()) {
    const client::snapshot::Keeper keeper(*job.client.get(), job.ticket);
    Export(client::snapshot::Keeper::kVariable, keeper.announcement());
    return SuperviseWithRecovery(job, options);
  }

  RankProcesses processes(options.grace_period, [&](const ProcessExit& exit) {
    if (exit.status != 0 && !processes.ending()) {
      Say(Describe(exit) + (processes.empty() ? "" : "; stopping the others"));
      processes.End(ExitCodeOf(exit.status));
    }
    if (!processes.empty()) ReportExit(job, exit.rank);
  });
  for (int rank = job.first_rank; rank < job.first_rank + options.ranks; ++rank)
    processes.Add(rank, processes.Spawn(options.command, RankVariables(job, rank)));
  while (!processes.done()) processes.Wait(kNever);
  return processes.exit_code();
}

}  // namespace gradbus::cli
