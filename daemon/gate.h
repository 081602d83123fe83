#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>

#include "base/rank_endpoint.h"

namespace gradbus {

// Stands before the roster, and while the daemon drains, lets in only the jobs that have a rank
// here already. Only the event loop calls it.
class Gate final : public Roster {
 public:
  // Borrows `roster`.
  explicit Gate(Roster& roster) : roster_(roster) {}

  bool draining() const { return draining_; }
  void set_draining(bool draining) { draining_ = draining; }
  bool empty() const { return jobs_.empty(); }
  std::optional<uint32_t> OwnerOf(const std::string& secret) const {
    const auto job = jobs_.find(secret);
    return job == jobs_.end() ? std::nullopt : std::optional(job->second.owner);
  }

  void Add(const JoinRequest& join, RankEndpoint& port, RankEndpoint* earlier, Time now) override {
    if (draining_ && !jobs_.contains(join.secret)) {
      Throw(ErrorCode::kDaemonUnavailable,
            "gradbusd is draining, and takes no new job; use another node, or wait until it has "
            "restarted or an administrator has run gradbus drain --undo");
    }
    roster_.Add(join, port, earlier, now);
    Jobs::value_type& job = *jobs_.try_emplace(join.secret, Job{join.uid}).first;
    ++job.second.ranks;
    seats_[&port] = &job;
  }

  void Remove(RankEndpoint& port, const Departure& departure, Time now) override {
    roster_.Remove(port, departure, now);
    auto& [secret, job] = *seats_.extract(&port).mapped();
    if (--job.ranks == 0) jobs_.erase(jobs_.find(secret));
  }

  void Abort(RankEndpoint& port, std::string_view reason, Time now) override {
    roster_.Abort(port, reason, now);
  }

  void Wake(RankEndpoint& port, Time now) override { roster_.Wake(port, now); }

 private:
  struct Job {
    uint32_t owner = 0;
    size_t ranks = 0;
  };
  using Jobs = std::unordered_map<std::string, Job>;

  Roster& roster_;
  bool draining_ = false;
  Jobs jobs_;
  std::unordered_map<const RankEndpoint*, Jobs::value_type*> seats_;
};

}  // namespace gradbus
