// Settles what the ranks of `gradbus run` must be told: their job's ticket, ranks and address.
#pragma once

#include <string>

#include "base/unique_fd.h"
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
};

// Connects to the daemon. On several nodes, it also waits for the other nodes' `gradbus run`.
JobSetup SetUpJob(const RunOptions& options);

}  // namespace gradbus::cli
