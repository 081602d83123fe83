#include "cli/run_options.h"

#include <fmt/format.h>

#include <charconv>
#include <string_view>

#include "cli/exit_code.h"
#include "cli/recovery/python_command.h"
#include "client/launcher_env.h"

namespace gradbus::cli {
namespace {

constexpr uint16_t kDefaultMasterPort = 29'500;  // As in torchrun.

uint16_t InheritedMasterPort() {
  const std::string_view text = client::Variable("MASTER_PORT");
  if (text.empty()) return kDefaultMasterPort;
  uint16_t port = 0;
  if (std::from_chars(text.begin(), text.end(), port).ptr != text.end() || port == 0) {
    throw Failure(kBadInput, fmt::format("MASTER_PORT is {:?}; set it to a number from 1 to 65535, "
                                         "or pass --master-port",
                                         text));
  }
  return port;
}

bool IsRedirectAllowed() {
  const std::string_view text = client::Variable("GRADBUS_REDIRECT");
  if (!text.empty() && text != "0" && text != "1")
    throw Failure(kBadInput, fmt::format("GRADBUS_REDIRECT is {:?}; set it to 1 or 0", text));
  return text != "0";
}

}  // namespace

RunOptions CompleteRunOptions(RunOptions options) {
  if (options.command[0].starts_with('-')) {
    throw Failure(kBadInput, fmt::format("run has no option {:?}; gradbus run --help lists them, "
                                         "and they come before the command",
                                         options.command[0]));
  }
  if (options.node_rank >= options.nodes) {
    throw Failure(kBadInput,
                  fmt::format("--node-rank is {}, but must be less than --nnodes, which is {}",
                              options.node_rank, options.nodes));
  }
  if (options.max_restarts != 0 && options.min_ranks != 0) {
    throw Failure(kBadInput,
                  "--max-restarts replaces a lost rank, and --min-ranks goes on without it; pass "
                  "only one of them");
  }
  if (options.spares != 0 && options.max_restarts == 0)
    throw Failure(kBadInput, "--spares wait to replace lost ranks; pass --max-restarts too");
  if (options.spares != 0) options.command = WithSpareSupport(options.command);
  options.redirect = options.redirect && IsRedirectAllowed();
  // On one node, inherited values would only collide with the job that they come from.
  if (options.nodes == 1) return options;
  if (options.master_address.empty()) options.master_address = client::Variable("MASTER_ADDR");
  if (options.master_address.empty())
    throw Failure(kBadInput, "several nodes need the address of node 0; pass --master-addr");
  if (options.master_port == 0) options.master_port = InheritedMasterPort();
  return options;
}

}  // namespace gradbus::cli
