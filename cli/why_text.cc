// Formats the report of `gradbus why`.
#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "cli/text.h"

namespace gradbus::cli {
namespace {

// A group counts as stalled once it has waited this long, which a healthy one does not.
constexpr double kStallSeconds = 1;
constexpr size_t kScreenLines = 22;
constexpr size_t kMaxSuspectLines = 6;
constexpr size_t kMaxLocationLines = 4;
constexpr size_t kMaxMessageLines = 6;
constexpr int kMaxStragglerLines = 3;

using Lines = std::vector<std::string>;

// What is wrong with a group, in the order in which groups are shown.
enum class Condition : uint8_t { kStalled, kFailed, kDegraded, kEnded };

bool IsStalled(const v1::Diagnosis& found) {
  const v1::Group::State state = found.group().state();
  return (state == v1::Group::FORMING || state == v1::Group::READY) &&
         found.stall().seconds() >= kStallSeconds;
}

// Returns how long the group's longest wait for a collective or a message has lasted.
double LongestWait(const v1::Diagnosis& found) {
  double seconds = IsStalled(found) ? found.stall().seconds() : 0;
  for (const v1::AwaitedMessage& message : found.awaited_messages())
    seconds = std::max(seconds, message.seconds());
  return seconds;
}

std::optional<Condition> ConditionOf(const v1::Diagnosis& found) {
  if (found.ended()) return Condition::kEnded;
  if (found.group().state() == v1::Group::FAILED) return Condition::kFailed;
  if (LongestWait(found) >= kStallSeconds) return Condition::kStalled;
  if (found.stragglers_size() != 0 || found.group().has_first_nonfinite())
    return Condition::kDegraded;
  return std::nullopt;
}

std::string StallText(const v1::Stall& stall) {
  const std::string time = Duration(stall.seconds());
  const std::string awaited =
      stall.awaited_ranks().empty() ? "the other nodes" : Ranks(stall.awaited_ranks());
  if (stall.stage() == v1::Stall::JOINING)
    return fmt::format("has waited {} for {} to join", time, awaited);
  const std::string operation = fmt::format("operation {} ({})", stall.operation(), stall.kind());
  if (stall.stage() == v1::Stall::RUNNING)
    return fmt::format("{} began {} ago, and is on the engine", operation, time);
  return fmt::format("{} has waited {} for {}{}", operation, time, awaited,
                     stall.stage() == v1::Stall::HANDING_OVER ? " to hand over data" : "");
}

void AddMessages(const v1::Diagnosis& found, Lines& lines) {
  size_t shown = 0;
  for (const v1::AwaitedMessage& message : found.awaited_messages()) {
    if (message.seconds() < kStallSeconds || shown++ >= kMaxMessageLines) continue;
    lines.push_back(fmt::format(
        "  rank {} has waited {} for its {} {} {} with tag {}", message.rank(),
        Duration(message.seconds()), message.kind(), message.kind() == "send" ? "to" : "from",
        message.peer() < 0 ? "any rank" : fmt::format("rank {}", message.peer()), message.tag()));
  }
}

const char* ProcessText(v1::Suspect::Process process) {
  switch (process) {
    case v1::Suspect::RUNNING:
      return "running";
    case v1::Suspect::STOPPED:
      return "stopped by a signal or a debugger";
    case v1::Suspect::BLOCKED:
      return "blocked in the kernel";
    case v1::Suspect::GONE:
      return "gone";
    case v1::Suspect::NEVER_JOINED:
      return "never joined";
    case v1::Suspect::LEFT:
      return "running, but has left the group";
    case v1::Suspect::OUT_OF_REACH:
      return "its node does not answer";
    default:
      return "connected, but the daemon cannot see its process";
  }
}

std::string ActivityText(const v1::Activity& activity, const std::string& own_group) {
  const std::string group =
      activity.group() == own_group ? "" : fmt::format(" of group {:?}", activity.group());
  if (activity.operation() == 0) return fmt::format("the forming of group {:?}", activity.group());
  return fmt::format("operation {} ({}){}", activity.operation(), activity.kind(), group);
}

std::string SuspectText(const v1::Suspect& suspect, const std::string& group) {
  std::string text = ProcessText(suspect.process());
  if (suspect.has_waiting_for())
    text += fmt::format("; waits for {}", ActivityText(suspect.waiting_for(), group));
  if (suspect.has_last_finished()) {
    text += fmt::format("; last finished {} {} ago", ActivityText(suspect.last_finished(), group),
                        Duration(suspect.last_finished().seconds_ago()));
  } else if (suspect.process() != v1::Suspect::NEVER_JOINED &&
             suspect.process() != v1::Suspect::OUT_OF_REACH) {
    text += "; has finished no operation";
  }
  return text;
}

// Adds a line for each set of ranks that are in the same state. The smallest sets come first.
void AddSuspects(const v1::Diagnosis& found, Lines& lines) {
  struct SharedLine {
    std::string text;
    int pid = 0;
    std::vector<int> ranks;
  };
  std::vector<SharedLine> kinds;
  for (const v1::Suspect& suspect : found.suspects()) {
    const std::string text =
        fmt::format("{}: {}", OnNode(suspect.node()), SuspectText(suspect, found.group().name()));
    auto kind = std::ranges::find(kinds, text, &SharedLine::text);
    if (kind == kinds.end()) kind = kinds.insert(kind, {text, suspect.pid(), {}});
    kind->ranks.push_back(suspect.rank());
  }
  std::ranges::sort(kinds, {}, [](const SharedLine& kind) {
    return std::pair(kind.ranks.size(), kind.ranks[0]);
  });
  kinds.resize(std::min(kinds.size(), kMaxSuspectLines));
  for (const SharedLine& kind : kinds) {
    const bool one = kind.ranks.size() == 1 && kind.pid != 0;
    lines.push_back(fmt::format("    {}{}{}", Ranks(kind.ranks),
                                one ? fmt::format(" (pid {})", kind.pid) : "", kind.text));
  }
}

// Adds a line for each place at which suspects are. The places with the fewest come first.
void AddLocations(const v1::Diagnosis& found, Lines& lines) {
  std::map<std::string, std::vector<int>> ranks_at;
  for (const v1::Suspect& suspect : found.suspects()) {
    if (!suspect.location().empty()) ranks_at[suspect.location()].push_back(suspect.rank());
  }
  std::vector<std::pair<std::string, std::vector<int>>> places(ranks_at.begin(), ranks_at.end());
  std::ranges::sort(places, {}, [](const auto& place) {
    return std::pair(place.second.size(), place.second[0]);
  });
  places.resize(std::min(places.size(), kMaxLocationLines));
  for (const auto& [location, ranks] : places)
    lines.push_back(
        fmt::format("    {} {} at {}", Ranks(ranks), ranks.size() == 1 ? "is" : "are", location));
}

Lines GroupLines(const v1::Diagnosis& found) {
  const v1::Group& group = found.group();
  Lines lines = {fmt::format("job {} {:?}, {}{}", found.job_id(), found.job_name(),
                             GroupTitle(group), found.ended() ? " (ended)" : "")};
  if (group.state() == v1::Group::FAILED) {
    lines.push_back(
        fmt::format("  failed {} ago: {}", Duration(found.failed_seconds_ago()), group.error()));
    AddSuspects(found, lines);
    AddLocations(found, lines);
  } else if (LongestWait(found) >= kStallSeconds) {
    if (IsStalled(found)) lines.push_back("  " + StallText(found.stall()));
    AddMessages(found, lines);
    AddSuspects(found, lines);
    AddLocations(found, lines);
  }
  for (int i = 0; i < std::min(found.stragglers_size(), kMaxStragglerLines); ++i) {
    const v1::Straggler& late = found.stragglers(i);
    lines.push_back(
        fmt::format("  straggler: rank {} (pid {}){} came about {} late to {} of the last {} "
                    "operations: {:.0f}% of the time",
                    late.rank(), late.pid(), OnNode(late.node()), Duration(late.late_seconds()),
                    late.late_operations(), late.operations(), 100 * late.share()));
  }
  if (group.has_first_nonfinite()) lines.push_back("  " + NonFiniteText(group.first_nonfinite()));
  return lines;
}

}  // namespace

bool HasStall(const v1::DiagnoseResponse& diagnosis) {
  return std::ranges::any_of(diagnosis.groups(), [](const v1::Diagnosis& found) {
    return ConditionOf(found) == Condition::kStalled;
  });
}

std::string WhyText(const v1::DiagnoseResponse& diagnosis) {
  std::vector<std::tuple<Condition, double, int>> order;
  int present = 0;
  for (int i = 0; i < diagnosis.groups_size(); ++i) {
    const v1::Diagnosis& found = diagnosis.groups(i);
    if (!found.ended()) ++present;
    // Sorts the longest stall and the latest failure first.
    const double age =
        LongestWait(found) >= kStallSeconds ? -LongestWait(found) : found.failed_seconds_ago();
    if (const auto condition = ConditionOf(found)) order.emplace_back(*condition, age, i);
  }
  std::ranges::sort(order);

  Lines screen;
  if (order.empty() || std::get<Condition>(order[0]) == Condition::kEnded) {
    screen.push_back(present == 0
                         ? "No group is running."
                         : fmt::format("Nothing is stalled in {}.", Counted(present, "group")));
  }
  for (size_t shown = 0; shown < order.size(); ++shown) {
    const Lines lines = GroupLines(diagnosis.groups(std::get<int>(order[shown])));
    if (shown != 0 && screen.size() + lines.size() > kScreenLines) {
      screen.push_back(fmt::format("and {} more; name a job, or use --json",
                                   Counted(order.size() - shown, "group")));
      break;
    }
    screen.insert(screen.end(), lines.begin(), lines.end());
  }
  std::string text;
  for (const std::string& line : screen) text += line + "\n";
  return text;
}

}  // namespace gradbus::cli
