#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "daemon/cluster/letters.h"
#include "daemon/queue/tie.h"

namespace gradbus::cluster {

// This node's part in one group: the cluster's end of its tie. It lasts until the group has
// dissolved, or the host is lost. Only the event loop calls it.
class Part {
 public:
  // `send` takes letters for the host, and must not call back.
  Part(uint64_t group, plan::Layout layout, plan::Fabric& fabric, const plan::Path& path,
       const std::function<void(const peer::Letter&)>& send)
      : tie_(std::make_shared<queue::Tie>()) {
    tie_->layout = std::move(layout);
    if (tie_->layout.here < 0) return;
    tie_->report = [group, send](const queue::Ending& ending) { send(EndedLetter(group, ending)); };
    if (tie_->layout.nodes() == 1) return;
    try {
      tie_->crossing = fabric.Open(tie_->layout, path);
      peer::Letter letter;
      letter.mutable_cards()->set_group(group);
      letter.mutable_cards()->add_cards(tie_->crossing->Card());
      send(letter);
    } catch (const Error& error) {
      const RankSet ranks = tie_->layout.RanksOn(tie_->layout.here);
      End({{error.code(), fmt::format("{}: {}", tie_->layout.Describe(ranks), error.what()),
            RankList::Of(ranks)}});
    }
  }
  Part(const Part&) = delete;
  Part& operator=(const Part&) = delete;
  ~Part() { tie_->report = nullptr; }

  const std::shared_ptr<queue::Tie>& tie() const { return tie_; }
  const plan::Layout& layout() const { return tie_->layout; }

  void Connect(const peer::Cards& cards) {
    Expect(cards.cards_size() == layout().nodes() && !std::exchange(connected_, true));
    if (tie_->crossing) tie_->crossing->Connect({cards.cards().begin(), cards.cards().end()});
  }

  // Of several, the one that allows the fewest operations stands.
  void End(const queue::Ending& ending) {
    if (tie_->verdict && tie_->verdict->completed <= ending.completed) return;
    tie_->verdict = ending;
    if (tie_->wake) tie_->wake();
  }

  // For the loss of that node, which is `title` if it has none of the ranks. `cause` is a line's.
  queue::Ending LossOf(int node, std::string_view title, std::string_view cause) const {
    const RankSet ranks = layout().RanksOn(node);
    return {
        {ErrorCode::kRankLost,
         fmt::format("lost {}: the daemon there {}; mend that and rejoin",
                     ranks.any() ? layout().Describe(ranks) : fmt::format("node {}", title), cause),
         RankList::Of(ranks)}};
  }

  int host_node = -1;  // At a guest, unless the host has none of the ranks.

 private:
  const std::shared_ptr<queue::Tie> tie_;
  bool connected_ = false;
};

}  // namespace gradbus::cluster
