// Formats the report of `gradbus status`.
#include <absl/strings/ascii.h>
#include <absl/time/time.h>
#include <fmt/format.h>

#include "cli/text.h"

namespace gradbus::cli {
namespace {

std::string Counts(const v1::Counts& counts) {
  return fmt::format("{}, {}", Counted(counts.operations(), "operation"), Bytes(counts.bytes()));
}

std::string GroupText(const v1::Group& group) {
  std::string text = fmt::format("  {}: {}, {} of {}, {}\n", GroupTitle(group),
                                 absl::AsciiStrToLower(v1::Group::State_Name(group.state())),
                                 group.ranks_size() + group.unlisted_ranks(),
                                 Counted(group.world_size(), "rank"), Counts(group.counts()));
  if (group.state() == v1::Group::FAILED) text += fmt::format("    {}\n", group.error());
  if (!group.gpu_path().empty()) text += fmt::format("    GPU path: {}\n", group.gpu_path());
  if (group.messages().operations() != 0 || group.open_messages() != 0) {
    text += fmt::format("    {}, {}; {} open\n", Counted(group.messages().operations(), "message"),
                        Bytes(group.messages().bytes()), group.open_messages());
  }
  if (group.has_first_nonfinite())
    text += fmt::format("    {}\n", NonFiniteText(group.first_nonfinite()));
  for (const v1::Rank& rank : group.ranks()) {
    if (rank.far()) {
      text += fmt::format("    rank {}: pid {}{}\n", rank.rank(), rank.pid(), OnNode(rank.node()));
      continue;
    }
    text += fmt::format("    rank {}: pid {}, uid {}, {}{} staged{}\n", rank.rank(), rank.pid(),
                        rank.uid(), rank.gpu().empty() ? "" : rank.gpu() + ", ",
                        Bytes(rank.staged_bytes()), rank.waiting() ? ", in an operation" : "");
  }
  return text;
}

}  // namespace

std::string StatusText(const v1::GetStatusResponse& status, const std::string& socket) {
  const v1::Daemon& daemon = status.daemon();
  std::string text = fmt::format(
      "gradbusd {} at {:?}: pid {}, up {}, {}, {}\n{}, {}; {} in all\n", daemon.version(), socket,
      daemon.pid(), absl::FormatDuration(absl::Seconds(daemon.uptime_seconds())),
      Counted(daemon.threads(), "thread"), daemon.simd(), Counted(status.jobs_size(), "job"),
      Counted(daemon.sessions(), "client"), Counts(status.counts()));
  if (daemon.draining()) text += "draining: no new job may start\n";
  if (!daemon.stuck_call().empty()) text += daemon.stuck_call() + "\n";
  if (!status.administrator()) text += "other users' jobs are not listed\n";
  for (const auto& [what, address] : {std::pair("other nodes", daemon.peer_address()),
                                      {"control", daemon.control_address()},
                                      {"metrics", daemon.metrics_address()}}) {
    if (!address.empty()) text += fmt::format("listening for {} at {}\n", what, address);
  }
  for (const v1::Gpu& gpu : daemon.gpus()) {
    text += fmt::format("{} ({}): {} mapped, {}\n", gpu.uuid(), gpu.name(),
                        Counted(gpu.mapped_buffers(), "buffer"), Bytes(gpu.mapped_bytes()));
    if (!gpu.fault().empty()) text += fmt::format("  {}\n", gpu.fault());
  }
  if (daemon.communicators() != 0) {
    text += Counted(daemon.communicators(), "NCCL communicator") + "\n";
  }
  for (const v1::Job& job : status.jobs()) {
    text +=
        fmt::format("\njob {} {:?}: {}{}\n", job.id(), job.name(), Counts(job.counts()),
                    job.weight() == kDefaultWeight ? "" : fmt::format(", weight {}", job.weight()));
    for (const v1::Group& group : job.groups()) text += GroupText(group);
  }
  return text;
}

}  // namespace gradbus::cli
