#include "cli/status_text.h"

#include <absl/strings/ascii.h>
#include <absl/time/time.h>
#include <fmt/format.h>

#include <array>
#include <bit>
#include <cmath>

namespace gradbus::cli {
namespace {

std::string Bytes(uint64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  const int power = (std::bit_width(bytes) - 1) / 10;
  return fmt::format("{:.1f} {}", std::ldexp(bytes, -10 * power), kUnits.at(power - 1));
}

std::string Counted(uint64_t count, const char* noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string Counts(const v1::Counts& counts) {
  return fmt::format("{}, {}", Counted(counts.operations(), "operation"), Bytes(counts.bytes()));
}

std::string GroupText(const v1::Group& group) {
  std::string text =
      fmt::format("  group {:?}: {}, {} of {}, {}\n", group.name(),
                  absl::AsciiStrToLower(v1::Group::State_Name(group.state())), group.ranks_size(),
                  Counted(group.world_size(), "rank"), Counts(group.counts()));
  if (group.state() == v1::Group::FAILED) text += fmt::format("    {}\n", group.error());
  for (const v1::Rank& rank : group.ranks()) {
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
  for (const v1::Gpu& gpu : daemon.gpus()) {
    text += fmt::format("{} ({}): {} mapped, {}\n", gpu.uuid(), gpu.name(),
                        Counted(gpu.mapped_buffers(), "buffer"), Bytes(gpu.mapped_bytes()));
    if (!gpu.fault().empty()) text += fmt::format("  {}\n", gpu.fault());
  }
  if (daemon.communicators() != 0) {
    text += Counted(daemon.communicators(), "NCCL communicator") + "\n";
  }
  for (const v1::Job& job : status.jobs()) {
    text += fmt::format("\njob {} {:?}: {}\n", job.id(), job.name(), Counts(job.counts()));
    for (const v1::Group& group : job.groups()) text += GroupText(group);
  }
  return text;
}

}  // namespace gradbus::cli
