#include "client/join_message.h"

#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "base/join_request.h"
#include "client/job_key.h"
#include "client/launch_identity.h"
#include "client/launcher_env.h"
#include "client/standard_error.h"
#include "client/ticket.h"

namespace gradbus::client {
namespace {

void SetRendezvous(const RendezvousAddress& rendezvous, shm::Join& join) {
  join.rendezvous = static_cast<uint32_t>(rendezvous.kind);
  join.node_span = static_cast<uint32_t>(rendezvous.node_span);
  join.rendezvous_address = decltype(join.rendezvous_address)::Of(format_as(rendezvous.address));
}

// Reads $GRADBUS_RENDEZVOUS, with which a node that is new to a job finds the job's standbys.
void SetStandbys(shm::Join& join) {
  const std::string_view variable = Variable("GRADBUS_RENDEZVOUS");
  constexpr std::string_view kSeparators = ", \t\r\n";
  size_t count = 0;
  for (size_t end = 0, begin = 0;
       (begin = variable.find_first_not_of(kSeparators, end)) != std::string_view::npos;) {
    end = variable.find_first_of(kSeparators, begin);
    const std::string_view text = variable.substr(begin, end - begin);
    std::optional<NetAddress> address = NetAddress::Parse(text);
    if (const size_t colon = text.rfind(':'); !address && colon != std::string_view::npos) {
      const auto port = NetAddress::Parse(fmt::format("0.0.0.0{}", text.substr(colon)));
      if (port) address = NetAddress::Resolve(std::string(text.substr(0, colon)));
      if (port && address) address->port = port->port;
    }
    if (!address || count == kMaxStandbys) {
      Throw(ErrorCode::kInvalidArgument,
            "GRADBUS_RENDEZVOUS is {:?}; set it to at most {} of HOST:PORT, separated by commas, "
            "whose hosts this node can resolve",
            variable, kMaxStandbys);
    }
    join.standbys.at(count++) = shm::Standbys::value_type::Of(format_as(*address));
  }
}

// Gives a job without a ticket its secret, and returns where its daemons meet. One that may well be
// on a single node stays there if there can be no key.
RendezvousAddress AddJobKey(const RendezvousAddress& rendezvous, shm::Join& join) try {
  if (rendezvous.kind != RendezvousAddress::Kind::kNone)
    join.secret = shm::Secret::Of(FindOrCreateJobKey());
  return rendezvous;
} catch (const Error& error) {
  if (rendezvous.node_span == RendezvousAddress::NodeSpan::kSeveralNodes) throw;
  PrintLine(fmt::format("this job stays on one node: {}", error.what()));
  return {};
}

// Fills in the rank and the job.
void Identify(const gradbus_group_options& options, const Connection& connection,
              const char* job_name, shm::Join& join) {
  const char* ticket = options.ticket != nullptr ? options.ticket : secure_getenv("GRADBUS_TICKET");
  const bool has_ticket = ticket != nullptr && (ticket == options.ticket || *ticket != 0);
  const Launch launch =
      options.world_size != 0 ? Launch{options.rank, options.world_size} : FindLaunch();
  join.rank = launch.rank;
  join.world_size = launch.world_size;
  CheckRank(join.rank, join.world_size);
  if (OutlivedTorchrun(join.rank, join.world_size))
    throw Error(ErrorCode::kAborted, kOutlivedTorchrun);
  const LaunchedJob job = has_ticket ? LaunchedJob() : FindLaunchedJob(job_name, join.world_size);
  if (has_ticket) {
    const Ticket read =
        ReadTicket(ticket, connection.daemon().address, FindNodeSpan(join.world_size));
    join.secret = decltype(join.secret)::Of(read.secret);
    if (ticket == options.ticket) join.fingerprint = FingerprintOfScript();
    SetRendezvous(read.rendezvous, join);
  } else if (!job.name.empty()) {
    join.launch = decltype(join.launch)::Of(job.name);
    join.fingerprint = job.fingerprint;
    SetRendezvous(AddJobKey(job.rendezvous, join), join);
  } else if (join.world_size == 1) {
    join.secret = decltype(join.secret)::Of(CreateSecret());
  } else {
    Throw(ErrorCode::kInvalidArgument,
          "there is no ticket, and no launcher says which job this is; set MASTER_ADDR and "
          "MASTER_PORT, "
          "pass a ticket, or start the ranks with gradbus run");
  }
}

// Returns the weight from the options or $GRADBUS_WEIGHT, or 0 for the default.
uint32_t WeightOf(const gradbus_group_options& options) {
  if (options.weight != 0) {
    CheckWeight(options.weight);
    return options.weight;
  }
  const char* variable = secure_getenv("GRADBUS_WEIGHT");
  const auto is_blank = [](const char* text) { return text[std::strspn(text, " \t\r\n")] == '\0'; };
  if (variable == nullptr || is_blank(variable)) return 0;
  char* rest = nullptr;
  const int64_t weight = std::strtoll(variable, &rest, 10);
  if (!is_blank(rest) || weight < 1 || weight > int64_t{kMaxWeight}) {
    Throw(ErrorCode::kInvalidArgument,
          "GRADBUS_WEIGHT is {:?}; set it to a whole number from 1 to {}",
          std::string_view(variable), kMaxWeight);
  }
  return weight;
}

// Reads the variable that `gradbus run` sets when it recovers from failures.
shm::ProcessId OwnProcessId() {
  shm::ProcessId id;
  const int fields =
      // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): gradbus run writes it.
      std::sscanf(std::string(Variable("GRADBUS_PROCESS_ID")).c_str(),
                  "%" SCNx64 ".%" SCNu32 ".%" SCNu32, &id.launcher, &id.local_rank, &id.restarts);
  return fields == 3 ? id : shm::ProcessId();
}

}  // namespace

shm::Join JoinMessage(const gradbus_group_options& options, const Connection& connection) {
  const char* name = options.name != nullptr ? options.name : "world";
  const char* job = options.job_name != nullptr ? options.job_name : program_invocation_short_name;
  CheckNameLength(name, "group");
  CheckNameLength(job, "job");
  shm::Join join;
  join.timeout_ms = options.timeout_ms;
  join.weight = WeightOf(options);
  join.process = OwnProcessId();
  Identify(options, connection, job, join);
  SetStandbys(join);
  join.job_name = decltype(join.job_name)::Of(job);
  join.group_name = decltype(join.group_name)::Of(name);
  return join;
}

}  // namespace gradbus::client
