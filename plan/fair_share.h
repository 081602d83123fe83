#pragma once

#include <cstdint>
#include <unordered_map>

#include "base/limits.h"
#include "base/types.h"

namespace gradbus::plan {

// The user and job that an operation's work is charged to.
struct Tenant {
  uint32_t user = 0;
  uint64_t job = 0;
  uint32_t weight = kDefaultWeight;
};

// What decides the order of work that waits for the same resource.
struct Priority {
  // Within a job, an all-gather overtakes a gradient reduction, because the trainer is waiting for
  // its parameters but not for its gradients.
  bool Overtakes(const Priority& other) const {
    return tenant.job == other.tenant.job && kind == OpKind::kAllGather &&
           other.kind == OpKind::kGradient;
  }

  Tenant tenant;
  OpKind kind = OpKind::kBarrier;
};

// Decides which tenant uses one resource next. Users share it equally, so that no user gains by
// starting more jobs or by raising their weights, and a user's jobs share that part by weight.
//
// It is start-time fair queuing: each flow, which is a user or a job, has a tag that grows with the
// work done for it, and the lowest tag goes next. It is not thread-safe.
class FairShare {
 public:
  // Returns whether `a` goes before `b`. Two tenants of the same job are equal.
  bool Precedes(const Tenant& a, const Tenant& b) const;
  // Records work that reads and writes `bytes` of memory.
  void Charge(const Tenant& tenant, double bytes);

 private:
  class Tags {
   public:
    double Of(uint64_t flow) const;
    void Charge(uint64_t flow, double amount);

   private:
    double clock_ = 0;  // The virtual time: the tag of the latest work to start.
    std::unordered_map<uint64_t, double> tags_;
  };

  Tags users_;
  std::unordered_map<uint32_t, Tags> jobs_;  // By user.
};

}  // namespace gradbus::plan
