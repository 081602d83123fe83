#include "plan/fair_share.h"

#include <algorithm>

namespace gradbus::plan {
namespace {

// How far a flow may fall behind and still catch up. It covers the moments between two slices, in
// which a busy job has no work waiting, and bounds the burst of one that was idle.
constexpr double kCreditBytes = 32 << 20;

// Flows are never removed one by one, so all are forgotten when there are too many. That costs the
// live ones one turn at most.
constexpr size_t kMaxFlows = 1024;

}  // namespace

double FairShare::Tags::Of(uint64_t flow) const {
  const auto found = tags_.find(flow);
  const double floor = clock_ - kCreditBytes;
  return found == tags_.end() ? floor : std::max(found->second, floor);
}

void FairShare::Tags::Charge(uint64_t flow, double amount) {
  const double tag = Of(flow);
  clock_ = std::max(clock_, tag);
  if (tags_.size() > kMaxFlows) tags_.clear();
  tags_[flow] = tag + amount;
}

bool FairShare::Precedes(const Tenant& a, const Tenant& b) const {
  if (a.job == b.job) return false;
  if (a.user != b.user) return users_.Of(a.user) < users_.Of(b.user);
  const auto jobs = jobs_.find(a.user);
  return jobs != jobs_.end() && jobs->second.Of(a.job) < jobs->second.Of(b.job);
}

void FairShare::Charge(const Tenant& tenant, double bytes) {
  users_.Charge(tenant.user, bytes);
  if (jobs_.size() > kMaxFlows) jobs_.clear();
  jobs_[tenant.user].Charge(tenant.job, bytes * kDefaultWeight / tenant.weight);
}

}  // namespace gradbus::plan
