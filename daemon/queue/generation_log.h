#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <string>
#include <utility>

#include "base/join_request.h"

namespace gradbus::queue {

// Remembers the latest generation of each group, also after its ranks have gone, so that a stale
// rank stays refused. It forgets the groups that it has not heard of for longest.
class GenerationLog {
 public:
  struct Latest {
    uint32_t generation = 0;
    Lineage lineage;
  };

  // Returns zeros for a group that it does not know.
  Latest Find(const std::string& secret, const std::string& group) const {
    const auto found = index_.find({secret, group});
    return found == index_.end() ? Latest() : found->second->second;
  }

  // Records the generation, and returns true, if it is later than the one on record.
  bool Update(const std::string& secret, const std::string& group, const Latest& latest) {
    if (latest.lineage.epoch <= Find(secret, group).lineage.epoch) return false;
    const Key key = {secret, group};
    if (const auto earlier = index_.extract(key)) records_.erase(earlier.mapped());
    index_[key] = records_.emplace(records_.end(), key, latest);
    if (records_.size() > kCapacity) {
      index_.erase(records_.front().first);
      records_.pop_front();
    }
    return true;
  }

 private:
  using Key = std::pair<std::string, std::string>;
  using Records = std::list<std::pair<Key, Latest>>;

  static constexpr size_t kCapacity = 2048;

  Records records_;  // The oldest is first.
  std::map<Key, Records::iterator> index_;
};

}  // namespace gradbus::queue
