#include "daemon/plan/fair_share.h"

#include <algorithm>

namespace gradbus::plan {
namespace {

// How far a party may fall behind and still catch up. It covers the moments between two slices, in
// which a busy job has no work waiting, and bounds the burst of one that was idle.
constexpr double kCreditBytes = 32 << 20;

// Nobody says when a party has gone. Forgetting them all costs the others one turn at most.
constexpr size_t kMaxParties = 1024;

}  // namespace

double FairShare::Tags::Of(uint64_t party) const {
  const auto found = tags_.find(party);
  const double floor = clock_ - kCreditBytes;
  return found == tags_.end() ? floor : std::max(found->second, floor);
}

void FairShare::Tags::Charge(uint64_t party, double amount) {
  const double tag = Of(party);
  clock_ = std::max(clock_, tag);
  if (tags_.size() > kMaxParties) tags_.clear();
  tags_[party] = tag + amount;
}

bool FairShare::Precedes(const Tenant& a, const Tenant& b) const {
  if (a.job == b.job) return false;
  if (a.user != b.user) return users_.Of(a.user) < users_.Of(b.user);
  const auto jobs = jobs_.find(a.user);
  return jobs != jobs_.end() && jobs->second.Of(a.job) < jobs->second.Of(b.job);
}

void FairShare::Charge(const Tenant& tenant, double bytes) {
  users_.Charge(tenant.user, bytes);
  if (jobs_.size() > kMaxParties) jobs_.clear();
  jobs_[tenant.user].Charge(tenant.job, bytes * kDefaultWeight / tenant.weight);
}

}  // namespace gradbus::plan
