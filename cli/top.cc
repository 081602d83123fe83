// `gradbus top`: shows each group's rates, from the difference between two statuses.
#include <absl/strings/ascii.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <thread>
#include <tuple>

#include "base/printable.h"
#include "cli/control_client.h"
#include "cli/text.h"

namespace gradbus::cli {
namespace {

// One screen, computed from two statuses that were taken `seconds` apart.
class Screen {
 public:
  Screen(const v1::GetStatusResponse& before, const v1::GetStatusResponse& after, double seconds)
      : before_(before), after_(after), seconds_(seconds) {
    for (const v1::Job& job : before.jobs()) {
      for (const v1::Group& group : job.groups()) earlier_[KeyOf(job, group)] = &group;
    }
  }

  // Formats the screen, with the busiest groups first.
  std::string Text(size_t max_lines) const {
    std::vector<std::pair<double, std::string>> rows;
    for (const v1::Job& job : after_.jobs()) {
      for (const v1::Group& group : job.groups()) rows.push_back(Row(job, group));
    }
    std::ranges::stable_sort(rows, std::greater(), &std::pair<double, std::string>::first);
    std::string text = fmt::format(
        "gradbusd {}{}: {}, {}; {:.0f} operations and {} a second\n\n", after_.daemon().version(),
        after_.daemon().draining() ? " (draining)" : "", Counted(after_.jobs_size(), "job"),
        Counted(after_.daemon().sessions(), "client"),
        Rate(before_.counts().operations(), after_.counts().operations()),
        Bytes(std::llround(Rate(before_.counts().bytes(), after_.counts().bytes()))));
    text += fmt::format(kColumns, "JOB", "NAME", "GROUP", "STATE", "RANKS", "OPS/S", "BYTES/S",
                        "QUEUED", "WAITING", "LATEST");
    const size_t shown = std::min(rows.size(), max_lines - std::min(max_lines, kOtherLines));
    for (size_t row = 0; row < shown; ++row) text += rows[row].second;
    if (shown < rows.size()) text += fmt::format("and {} more\n", rows.size() - shown);
    return text;
  }

 private:
  using Key = std::tuple<uint64_t, std::string, uint32_t>;

  static constexpr std::string_view kColumns =
      "{:>4} {:<16.16} {:<10.10} {:<7} {:>5} {:>7} {:>10} {:>6} {:>7}  {}\n";
  static constexpr size_t kOtherLines = 5;

  static Key KeyOf(const v1::Job& job, const v1::Group& group) {
    return {job.id(), group.name(), group.generation()};
  }

  double Rate(uint64_t before, uint64_t after) const {
    return static_cast<double>(after - std::min(before, after)) / seconds_;
  }

  // Names the rank that the others have waited for longest, and for what share of the time.
  std::string Latest(const v1::Group& before, const v1::Group& after) const {
    std::pair<double, int> latest;
    for (const v1::Rank& rank : after.ranks()) {
      const auto old = std::ranges::find(before.ranks(), rank.rank(), &v1::Rank::rank);
      const double earlier = old == before.ranks().end() ? 0 : old->late_seconds();
      latest = std::max(latest, {(rank.late_seconds() - earlier) / seconds_, rank.rank()});
    }
    if (latest.first < 0.01) return "-";
    return fmt::format("rank {} ({:.0f}%)", latest.second, 100 * std::min(latest.first, 1.0));
  }

  std::pair<double, std::string> Row(const v1::Job& job, const v1::Group& group) const {
    const auto found = earlier_.find(KeyOf(job, group));
    const v1::Group& before =
        found == earlier_.end() ? v1::Group::default_instance() : *found->second;
    uint64_t queued = 0;
    for (const v1::Rank& rank : group.ranks()) queued = std::max(queued, rank.queued_operations());
    const double bytes = Rate(before.counts().bytes(), group.counts().bytes());
    return {
        bytes,
        fmt::format(
            kColumns, job.id(), Printable(job.name()), Printable(group.name()),
            absl::AsciiStrToLower(v1::Group::State_Name(group.state())),
            fmt::format("{}/{}", group.ranks_size() + group.unlisted_ranks(), group.world_size()),
            std::llround(Rate(before.counts().operations(), group.counts().operations())),
            Bytes(std::llround(bytes)), queued, Duration(group.waiting_seconds()),
            Latest(before, group))};
  }

  const v1::GetStatusResponse& before_;
  const v1::GetStatusResponse& after_;
  const double seconds_;
  std::map<Key, const v1::Group*> earlier_;
};

std::string Frame(const Screen& screen) {
  winsize window{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) != 0) return screen.Text(SIZE_MAX) + "\n";
  // The escape codes move the cursor home and clear the terminal.
  return "\x1b[H\x1b[J" + screen.Text(window.ws_row != 0 ? window.ws_row : SIZE_MAX);
}

}  // namespace

ExitCode Top(const CommonOptions& common, Milliseconds interval, uint64_t count) {
  ControlClient daemon(common);
  v1::GetStatusResponse before = daemon.GetStatus();
  Time then = Clock::now();
  for (uint64_t shown = 0; count == 0 || shown < count; ++shown) {
    std::this_thread::sleep_until(then + interval);
    v1::GetStatusResponse after = daemon.GetStatus();
    const Time now = Clock::now();
    fmt::print("{}", common.json ? JsonText(after, Json::kOneLine)
                                 : Frame({before, after, Seconds(now - then)}));
    std::fflush(stdout);
    before = std::move(after);
    then = now;
  }
  return kDone;
}

}  // namespace gradbus::cli
