#include "cli/job_setup.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <future>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "base/limits.h"
#include "cli/exit_code.h"
#include "client/client.h"
#include "client/launcher_env.h"
#include "client/ticket.h"

namespace gradbus::cli {
namespace {

constexpr size_t kRunIdSize = 64;
// How long a node waits for the others before it says so.
constexpr std::chrono::seconds kQuietWait{3};

// Binds a free port without listening. PyTorch's store can still listen there, since it too sets
// SO_REUSEADDR, but the kernel gives the port to nobody who asks for a free one.
void ReserveMasterPort(JobSetup& job) {
  job.port_reservation =
      UniqueFd::Checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket");
  const int fd = job.port_reservation.get();
  const int on = 1;
  sockaddr_in address{};
  address.sin_family = AF_INET;
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(fd, generic, size) != 0 || getsockname(fd, generic, &size) != 0) {
    ThrowSystemError(errno, "find a free port for MASTER_PORT");
  }
  job.master_port = ntohs(address.sin_port);
}

JobSetup SetUpOneNode(const RunOptions& options) {
  // The client would otherwise use the private daemon of a job that this command runs inside.
  Export("GRADBUS_TICKET", client::CreateSecret());
  JobSetup job;
  job.ticket = job.client.CreateTicket();
  job.run_id = client::CreateSecret();
  job.master_address = options.master_address.empty() ? "127.0.0.1" : options.master_address;
  job.master_port = options.master_port;
  if (job.master_port == 0) ReserveMasterPort(job);
  job.world_size = options.ranks;
  return job;
}

// Joins the group of the nodes' launchers, which meet at the master address as torchrun's ranks do.
Group JoinLaunchers(const Client& client, const RunOptions& options) try {
  std::future<Group> joined = std::async(std::launch::async, [&client] {
    return client.Join({.name = "launchers", .job_name = "gradbus run"});
  });
  if (joined.wait_for(kQuietWait) == std::future_status::timeout) {
    fmt::println(stderr,
                 "gradbus: waiting until {} nodes have run with --master-addr {:?} and "
                 "--master-port {}, and the same job key",
                 options.nodes, options.master_address, options.master_port);
  }
  return joined.get();
} catch (const Exception& error) {
  const bool bad = error.status() == GRADBUS_INVALID_ARGUMENT || error.status() == GRADBUS_MISMATCH;
  throw Failure(
      bad ? kBadInput : kNoAnswer,
      fmt::format(
          "the nodes did not meet: {}. Here a rank is a node. Each needs its own --node-rank, "
          "and all the same --nnodes, --master-addr, --master-port and job key",
          error.what()));
}

JobSetup SetUpSeveralNodes(const RunOptions& options) {
  Unset("GRADBUS_TICKET");
  Export("GRADBUS_RANK", options.node_rank);
  Export("GRADBUS_WORLD_SIZE", options.nodes);
  Export("GRADBUS_LOCAL_WORLD_SIZE", 1);
  // The identifier also spares the launchers' command lines from being compared.
  const std::string inherited_id(client::Variable("GRADBUS_JOB_ID"));
  Export("GRADBUS_JOB_ID", fmt::format("gradbus run {:?} {:?}", options.run_id, inherited_id));
  Export("MASTER_ADDR", options.master_address);
  Export("MASTER_PORT", options.master_port);

  JobSetup job;
  job.master_address = options.master_address;
  job.master_port = options.master_port;
  Group launchers = JoinLaunchers(job.client, options);
  std::array<uint8_t, GRADBUS_TICKET_SIZE> ticket{};
  std::array<uint8_t, kRunIdSize> run_id{};
  if (options.node_rank == 0) {
    std::ranges::copy(job.client.CreateTicket(), ticket.begin());
    std::ranges::copy(client::CreateSecret(), run_id.begin());
  }
  const std::array own = {options.ranks};
  std::vector<int> ranks(options.nodes);
  const std::array own_limits = {options.max_restarts, options.min_ranks};
  std::vector<int> limits(options.nodes * own_limits.size());
  launchers.Broadcast(ticket, 0);
  launchers.Broadcast(run_id, 0);
  launchers.AllGather(own, ranks);
  launchers.AllGather(own_limits, limits).Wait();
  if (options.recovers()) {
    job.launchers.emplace(std::move(launchers));
  } else {
    launchers.Finish();
  }
  if (!std::equal(limits.begin() + own_limits.size(), limits.end(), limits.begin())) {
    throw Failure(kBadInput,
                  "the nodes differ in --max-restarts or --min-ranks; pass the same on every node");
  }

  job.ticket.assign(ticket.begin(), std::ranges::find(ticket, 0));
  job.run_id.assign(run_id.begin(), std::ranges::find(run_id, 0));
  job.first_rank = std::reduce(ranks.begin(), ranks.begin() + options.node_rank);
  job.world_size = std::reduce(ranks.begin(), ranks.end());
  if (job.world_size > kMaxWorldSize) {
    throw Failure(kBadInput, fmt::format("the nodes have {} ranks in all; lower -n so that there "
                                         "are at most {}",
                                         job.world_size, kMaxWorldSize));
  }
  if (inherited_id.empty()) {
    Unset("GRADBUS_JOB_ID");
  } else {
    Export("GRADBUS_JOB_ID", inherited_id);
  }
  return job;
}

}  // namespace

JobSetup SetUpJob(const RunOptions& options) {
  if (options.socket) Export("GRADBUS_SOCKET", *options.socket);
  JobSetup job = options.nodes == 1 ? SetUpOneNode(options) : SetUpSeveralNodes(options);
  if (options.min_ranks > job.world_size) {
    throw Failure(kBadInput, fmt::format("--min-ranks is {}, but the job has only {}; lower it",
                                         options.min_ranks, job.world_size));
  }
  if (!options.run_id.empty()) job.run_id = options.run_id;
  return job;
}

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

Variables RankVariables(const JobSetup& job, int rank) {
  const std::string number = std::to_string(rank);
  return {{"GRADBUS_RANK", number},
          {"RANK", number},
          {"ROLE_RANK", number},
          {"LOCAL_RANK", std::to_string(rank - job.first_rank)}};
}

}  // namespace gradbus::cli
