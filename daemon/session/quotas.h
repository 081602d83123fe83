// What each user's clients may hold of the daemon, so that none can crowd the others out.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>

namespace gradbus::session {

enum class Resource : uint8_t {
  kClients,
  kGroups,
  kBuffers,
  kMappedBytes,
  kGpuBytes,
  kDescriptors,
  kQueuedTensors,
};

struct ResourceName {
  Resource resource;
  const char* flag;  // The flag of gradbusd that sets the quota.
  const char* noun;
  const char* advice;
};

inline constexpr std::array<ResourceName, 7> kResources = {{
    {Resource::kClients, "--max-clients", "clients", "share one client in each process"},
    {Resource::kGroups, "--max-groups", "ranks in groups", "leave some groups"},
    {Resource::kBuffers, "--max-buffers", "allocations", "carve tensors out of larger ones"},
    {Resource::kMappedBytes, "--max-mapped-bytes", "bytes of shared memory", "free some"},
    {Resource::kGpuBytes, "--max-gpu-bytes", "bytes of shared GPU memory", "unshare some"},
    {Resource::kDescriptors, "--max-descriptors", "file descriptors in the daemon", "stop a job"},
    {Resource::kQueuedTensors, "--max-queued-tensors", "tensors at the heads of its queues",
     "name fewer in one operation"},
}};

// A number for each resource.
class Amounts {
 public:
  uint64_t& operator[](Resource resource) { return values_.at(static_cast<size_t>(resource)); }
  uint64_t operator[](Resource resource) const { return values_.at(static_cast<size_t>(resource)); }
  bool operator==(const Amounts&) const = default;

 private:
  std::array<uint64_t, kResources.size()> values_{};
};

struct Quotas {
  // Returns the quotas that follow from this machine and from this process's current limits.
  static Quotas OfMachine();

  Amounts per_user;
  Amounts in_all;
};

// Counts what each user holds. Only the event loop calls it.
class QuotaTracker {
 public:
  // An amount that a user holds until this is destroyed. The tracker must outlive it.
  class Charge {
   public:
    // Throws kResourceExhausted, naming the quota, if the user may not have so much more.
    Charge(QuotaTracker& tracker, uint32_t user, Resource resource, uint64_t amount);
    Charge(const Charge&) = delete;
    Charge& operator=(const Charge&) = delete;
    ~Charge() { Reset(); }

    uint64_t amount() const { return amount_; }
    // Throws likewise.
    void Add(uint64_t more);
    void Reset();

   private:
    QuotaTracker& tracker_;
    const uint32_t user_;
    const Resource resource_;
    uint64_t amount_ = 0;
  };

  explicit QuotaTracker(const Quotas& quotas) : quotas_(quotas) {}

  bool empty() const { return users_.empty(); }
  const Amounts& total() const { return total_; }
  // A user who holds more than a new quota keeps it, and gets no more.
  void set_quotas(const Quotas& quotas) { quotas_ = quotas; }

 private:
  Quotas quotas_;
  Amounts total_;
  std::map<uint32_t, Amounts> users_;  // Only the users who hold anything.
};

}  // namespace gradbus::session
