#include "daemon/diagnostics/merge_reports.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "base/printable.h"
#include "daemon/queue/status.h"

namespace gradbus {
namespace {

using Views = std::vector<const v1::Diagnosis*>;
using GroupKey = std::pair<std::string, uint32_t>;

GroupKey KeyOf(const v1::Diagnosis& found) {
  return {found.group().name(), found.group().generation()};
}

// These are the texts that the command line prints without quotes.
void MakePrintable(v1::Diagnosis& found) {
  const auto tame = [](std::string* text) { *text = Printable(*text); };
  tame(found.mutable_group()->mutable_error());
  if (found.has_stall()) tame(found.mutable_stall()->mutable_kind());
  for (v1::AwaitedMessage& message : *found.mutable_awaited_messages())
    tame(message.mutable_kind());
  for (v1::Straggler& straggler : *found.mutable_stragglers()) tame(straggler.mutable_node());
  for (auto* suspects : {found.mutable_suspects(), found.mutable_residents()}) {
    for (v1::Suspect& suspect : *suspects) {
      tame(suspect.mutable_node());
      tame(suspect.mutable_location());
      if (suspect.has_last_finished()) tame(suspect.mutable_last_finished()->mutable_kind());
      if (suspect.has_waiting_for()) tame(suspect.mutable_waiting_for()->mutable_kind());
    }
  }
}

// The earliest operation that any node is at waits for the ranks that their own nodes wait for, and
// for all those of a node where none has come.
void MergeStalls(const Views& views, v1::Diagnosis& merged) {
  const v1::Stall* stall = nullptr;
  for (const v1::Diagnosis* view : views) {
    const auto age = [](const v1::Stall& each) {
      return std::pair(each.operation(), -each.seconds());
    };
    if (view->has_stall() && (stall == nullptr || age(view->stall()) < age(*stall)))
      stall = &view->stall();
  }
  if (stall == nullptr) return;
  v1::Stall& result = *merged.mutable_stall() = *stall;
  std::set<int> awaited;
  // For a node that has not answered, the other nodes know whether its ranks have arrived.
  for (const v1::Diagnosis* view : views) {
    if (view->stall().operation() != stall->operation()) continue;
    awaited.insert(view->stall().awaited_ranks().begin(), view->stall().awaited_ranks().end());
  }
  for (const v1::Diagnosis* view : views) {
    const bool at_it = view->group().counts().operations() < stall->operation();
    for (const v1::Suspect& local_rank : view->residents()) {
      const bool late =
          at_it && (!view->has_stall() ||
                    std::ranges::count(view->stall().awaited_ranks(), local_rank.rank()) != 0);
      awaited.erase(local_rank.rank());
      if (!late) continue;
      awaited.insert(local_rank.rank());
      result.set_stage(view->has_stall() ? view->stall().stage() : v1::Stall::ARRIVING);
    }
  }
  result.mutable_awaited_ranks()->Assign(awaited.begin(), awaited.end());

  std::map<int, v1::Suspect> known;
  for (const v1::Diagnosis* view : views) {
    for (const v1::Suspect& suspect : view->suspects()) known[suspect.rank()] = suspect;
  }
  merged.clear_suspects();
  for (const int rank : awaited) {
    known[rank].set_rank(rank);
    *merged.add_suspects() = known[rank];
  }
}

// Each node knows the messages that its own ranks wait for. Their peers are suspects.
void MergeMessages(const Views& views, v1::Diagnosis& merged) {
  merged.clear_awaited_messages();
  std::set<int> suspects;
  for (const v1::Suspect& suspect : merged.suspects()) suspects.insert(suspect.rank());
  for (const v1::Diagnosis* view : views) {
    for (const v1::AwaitedMessage& message : view->awaited_messages()) {
      *merged.add_awaited_messages() = message;
      const auto peer = std::ranges::find(view->suspects(), message.peer(), &v1::Suspect::rank);
      if (peer != view->suspects().end() && suspects.insert(peer->rank()).second)
        *merged.add_suspects() = *peer;
    }
  }
}

void Identify(const Views& views, v1::Diagnosis& merged) {
  std::map<int, const v1::Suspect*> known;
  for (const v1::Diagnosis* view : views) {
    for (const v1::Suspect& local_rank : view->residents()) known[local_rank.rank()] = &local_rank;
  }
  for (v1::Suspect& suspect : *merged.mutable_suspects()) {
    if (const auto found = known.find(suspect.rank()); found != known.end())
      suspect = *found->second;
  }
}

// A node that sees a rank straggle may be the only one, since a large group samples its arrivals.
void MergeStragglers(const Views& views, v1::Diagnosis& merged) {
  std::set<int> known;
  for (const v1::Straggler& straggler : merged.stragglers()) known.insert(straggler.rank());
  for (const v1::Diagnosis* view : views) {
    for (const v1::Straggler& straggler : view->stragglers()) {
      if (std::ranges::count(view->residents(), straggler.rank(), &v1::Suspect::rank) != 0 &&
          known.insert(straggler.rank()).second) {
        *merged.add_stragglers() = straggler;
      }
    }
  }
}

// Keeps the entries that sort first.
template <class Entries, class Projection>
void Shorten(Entries& entries, Projection projection) {
  if (entries.size() <= kMaxReportedRanks) return;
  std::stable_sort(entries.pointer_begin(), entries.pointer_end(),
                   [&](const auto* a, const auto* b) { return projection(*a) < projection(*b); });
  entries.DeleteSubrange(kMaxReportedRanks, entries.size() - kMaxReportedRanks);
}

}  // namespace

void MergeReports(const JobReports& job_reports, const v1::DiagnoseRequest& request,
                  v1::DiagnoseResponse& report) {
  std::vector<v1::DiagnoseResponse> said(job_reports.reports.size());
  std::map<GroupKey, Views> views;
  for (size_t i = 0; i < said.size(); ++i) {
    if (!said[i].ParseFromString(job_reports.reports[i])) continue;
    for (v1::Diagnosis& found : *said[i].mutable_groups()) {
      MakePrintable(found);
      views[KeyOf(found)].push_back(&found);
    }
  }
  for (const auto& of_group : std::views::values(views)) {
    const v1::Diagnosis& first = *of_group.front();
    const auto key = KeyOf(first);
    if (!queue::Selects(request.job(), job_reports.job, first.job_name())) continue;
    const auto own = std::ranges::find_if(*report.mutable_groups(), [&](const v1::Diagnosis& each) {
      return each.job_id() == job_reports.job && KeyOf(each) == key;
    });
    v1::Diagnosis& merged =
        own != report.mutable_groups()->end() ? *own : *report.add_groups() = first;
    merged.set_job_id(job_reports.job);
    merged.clear_residents();
    if (merged.group().state() == v1::Group::READY) MergeStalls(of_group, merged);
    MergeMessages(of_group, merged);
    // A rank that the next generation waits for is known from the one before.
    const auto earlier = views.find({key.first, key.second - 1});
    if (merged.group().state() == v1::Group::FORMING && earlier != views.end())
      Identify(earlier->second, merged);
    Identify(of_group, merged);
    MergeStragglers(of_group, merged);
    Shorten(*merged.mutable_suspects(),
            [](const v1::Suspect& each) { return each.process() == v1::Suspect::RUNNING; });
    Shorten(*merged.mutable_awaited_messages(),
            [](const v1::AwaitedMessage& each) { return -each.seconds(); });
    Shorten(*merged.mutable_stragglers(), [](const v1::Straggler& each) { return -each.share(); });
  }
}

}  // namespace gradbus
