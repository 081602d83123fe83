#pragma once

#include <cstdint>
#include <unordered_map>

#include "base/limits.h"
#include "base/types.h"

namespace gradbus::plan {

// On whose behalf work is done.
struct Tenant {
  uint32_t user = 0;
  uint64_t job = 0;
  uint32_t weight = kDefaultWeight;
};

// Work that waits for its turn.
struct Claim {
  // A trainer waits for its parameters, but not for its gradients. So within a job, a gather goes
  // first.
  bool Overtakes(const Claim& other) const {
    return tenant.job == other.tenant.job && kind == OpKind::kAllGather &&
           other.kind == OpKind::kGradient;
  }

  Tenant tenant;
  OpKind kind = OpKind::kBarrier;
};

// Says whose turn it is on one resource. Users share it equally, so that no user gains by starting
// more jobs or by raising their weights, and a user's jobs share that part by weight.
//
// It is start-time fair queuing: each party has a tag that grows with the work done for it, and the
// lowest tag goes next. The caller locks it.
class FairShare {
 public:
  // False both ways for the same job.
  bool Precedes(const Tenant& a, const Tenant& b) const;
  // `bytes` is the memory traffic that the turn causes.
  void Charge(const Tenant& tenant, double bytes);

 private:
  class Tags {
   public:
    double Of(uint64_t party) const;
    void Charge(uint64_t party, double amount);

   private:
    double clock_ = 0;  // The tag of the latest turn.
    std::unordered_map<uint64_t, double> tags_;
  };

  Tags users_;
  std::unordered_map<uint32_t, Tags> jobs_;  // By user.
};

}  // namespace gradbus::plan
