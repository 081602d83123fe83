// Settles what the ranks of `gradbus run` must be told: their job's ticket, ranks and address.
#pragma once

#include <optional>
#include <string>

#include "base/unique_fd.h"
#include "cli/environment.h"
#include "cli/run_options.h"
#include "gradbus.hpp"

namespace gradbus::cli {

struct JobSetup {
  // Keeps the ticket registered, and a private daemon from exiting while the ranks start.
  Client client;
  std::string ticket;
  std::string run_id;
  std::string master_address;
  uint16_t master_port = 0;
  // Keeps other programs from being given a port that was chosen for the job.
  UniqueFd port_reservation;
  int first_rank = 0;  // Of this node.
  int world_size = 0;
  // The group of the nodes' launchers, which stays open if the job recovers from failures.
  std::optional<Group> launchers;
};

// Connects to the daemon. On several nodes, it also waits for the other nodes' `gradbus run`.
JobSetup SetUpJob(const RunOptions& options);

// Tells the daemon that no group should wait any longer for this rank to join.
void ReportExit(const JobSetup& job, int rank);

// Returns the variables that differ between the ranks of a node.
Variables RankVariables(const JobSetup& job, int rank);

}  // namespace gradbus::cli
