#include "daemon/diagnostics/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <array>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "base/printable.h"
#include "base/version.h"

namespace gradbus {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

// Users choose these labels, so only the oldest groups get series of their own.
constexpr int kMaxGroups = 64;
constexpr size_t kMaxRanks = 512;

constexpr auto kCauses = std::to_array<std::pair<ErrorCode, const char*>>({
    {ErrorCode::kInvalidArgument, "invalid_argument"},
    {ErrorCode::kOutOfRange, "out_of_range"},
    {ErrorCode::kMismatch, "mismatch"},
    {ErrorCode::kRankLost, "rank_lost"},
    {ErrorCode::kDeadlineExceeded, "deadline_exceeded"},
    {ErrorCode::kDaemonUnavailable, "daemon_unavailable"},
    {ErrorCode::kDaemonLost, "daemon_lost"},
    {ErrorCode::kAborted, "aborted"},
    {ErrorCode::kResourceExhausted, "resource_exhausted"},
    {ErrorCode::kUnsupported, "unsupported"},
    {ErrorCode::kInternal, "internal"},
    {ErrorCode::kGpuFailed, "gpu_failed"},
});

class Scrape {
 public:
  explicit Scrape(const DaemonStatus& status) : status_(status) {
    AddDaemon();
    AddTotals(status.queue.statistics);
    AddGroups();
  }

  std::vector<MetricFamily> families;

 private:
  ClientMetric& Series(const std::string& name, const char* help, MetricType type, Labels labels) {
    auto family = std::ranges::find(families, "gradbus_" + name, &MetricFamily::name);
    if (family == families.end())
      family = families.insert(family, {"gradbus_" + name, help, type, {}});
    ClientMetric& series = family->metric.emplace_back();
    series.label = std::move(labels);
    return series;
  }

  // Names that end in _total are counters.
  template <class Number>
  void Add(const std::string& name, const char* help, Number value, Labels labels = {}) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    ClientMetric& series = Series(name, help, type, std::move(labels));
    series.counter.value = series.gauge.value = static_cast<double>(value);
  }

  void Add(const std::string& name, const char* help, const queue::Histogram& seen, Labels labels) {
    auto& histogram = Series(name, help, MetricType::Histogram, std::move(labels)).histogram;
    histogram.sample_sum = seen.seconds;
    for (size_t i = 0; i < seen.counts.size(); ++i) {
      histogram.sample_count += seen.counts.at(i);
      const double bound = i < queue::Histogram::kBounds.size()
                               ? static_cast<double>(queue::Histogram::kBounds.at(i)) / 1e6
                               : std::numeric_limits<double>::infinity();
      histogram.bucket.push_back({histogram.sample_count, bound});
    }
  }

  void AddDaemon() {
    Add("build_info", "Always 1.", 1, {{"version", kVersion}, {"simd", status_.simd}});
    Add("uptime_seconds", "Since the daemon started.", Seconds(status_.uptime));
    Add("draining", "1 while the daemon refuses new jobs.", status_.draining);
    Add("config_reload_failed", "1 if the last reload was refused.", status_.reload_failed);
    Add("clients", "Connected clients.", status_.sessions);
    Add("jobs", "Jobs with a group here.", status_.queue.jobs.size());
    Add("mapped_bytes", "Shared memory that the daemon has mapped.", status_.mapped_bytes);
    for (const engine::GpuStatus& gpu : status_.cuda.gpus) {
      const Labels labels = {{"gpu", format_as(gpu.uuid)}};
      Add("gpu_mapped_bytes", "GPU memory that the daemon has mapped.", gpu.mapped_bytes, labels);
      Add("gpu_failed", "1 if the daemon can use the GPU no more.", !gpu.fault.empty(), labels);
    }
  }

  void AddTotals(const queue::Statistics& totals) {
    for (size_t kind = 1; kind < totals.kinds.size(); ++kind) {
      const queue::Statistics::OfKind& seen = totals.kinds.at(kind);
      const Labels labels = {{"kind", fmt::to_string(static_cast<OpKind>(kind))}};
      Add("operations_total", "Operations that succeeded.", seen.operations, labels);
      Add("bytes_total", "The size of their full tensors, in the input type.", seen.bytes, labels);
      Add("operation_wait_seconds", "From the first rank's arrival to the last's.", seen.waiting,
          labels);
      Add("operation_run_seconds", "From the last rank's arrival to the fence.", seen.running,
          labels);
    }
    for (const auto& [code, cause] : kCauses) {
      Add("failures_total", "Groups that have failed.",
          totals.failures.at(static_cast<size_t>(code)), {{"cause", cause}});
    }
    Add("nonfinite_gradients_total", "Sums to which a rank handed in a NaN or an infinity.",
        totals.nonfinite_gradients);
  }

  void AddGroups() {
    uint64_t queued = 0;
    double longest_wait = 0;
    int groups = 0;
    int unlisted = 0;
    size_t ranks = 0;
    for (const queue::JobStatus& job : status_.queue.jobs) {
      std::vector<std::string> names;
      for (const queue::GroupStatus& group : job.groups) {
        if (group.failed_at != kNever) continue;
        queued += DepthOf(group);
        longest_wait = std::max(longest_wait, WaitingSeconds(group, status_.now));
        const std::string name = Printable(group.name);
        const size_t own = std::ranges::count(group.ranks, false, &queue::RankStatus::remote);
        // Two generations of a group may exist at once, and must not yield the same series twice.
        if (groups == kMaxGroups || ranks + own > kMaxRanks ||
            std::ranges::count(names, name) != 0) {
          ++unlisted;
          continue;
        }
        ++groups;
        ranks += own;
        names.push_back(name);
        AddGroup(group, {{"job_id", std::to_string(job.id)},
                         {"job_name", Printable(job.name)},
                         {"group", name}});
      }
    }
    Add("queued_operations", "Operations that have been submitted and have not finished.", queued);
    Add("longest_wait_seconds", "Of any group, for its ranks or its current operation.",
        longest_wait);
    Add("unlisted_groups", "Groups that have no series of their own.", unlisted);
  }

  static uint64_t DepthOf(const queue::GroupStatus& group) {
    uint64_t depth = 0;
    for (const queue::RankStatus& rank : group.ranks) depth = std::max(depth, rank.queued);
    return depth;
  }

  void AddGroup(const queue::GroupStatus& group, const Labels& labels) {
    Add("group_operations_total", "Operations that succeeded.", group.counts.operations, labels);
    Add("group_bytes_total", "The size of their full tensors.", group.counts.bytes, labels);
    Add("group_queued_operations", "Of the rank that has the most.", DepthOf(group), labels);
    Add("group_wait_seconds", "For how long it has been forming, or at its current operation.",
        WaitingSeconds(group, status_.now), labels);
    for (const queue::RankStatus& rank : group.ranks) {
      if (rank.remote) continue;
      Labels own = labels;
      own.push_back({"rank", std::to_string(rank.rank)});
      Add("rank_late_seconds_total", "By how much it has arrived after the first rank.",
          Seconds(rank.lateness), own);
      Add("rank_nonfinite_gradients_total", "Sums to which it handed in a NaN or an infinity.",
          rank.nonfinite_gradients, own);
    }
  }

  const DaemonStatus& status_;
};

class Collector final : public prometheus::Collectable {
 public:
  explicit Collector(Metrics::Source source) : source_(std::move(source)) {}

  std::vector<MetricFamily> Collect() const override {
    const std::optional<DaemonStatus> status = source_();
    return status ? Scrape(*status).families : std::vector<MetricFamily>();
  }

 private:
  const Metrics::Source source_;
};

}  // namespace

Metrics::Metrics(NetAddress address, Source source)
    : address_(std::move(address)), collector_(std::make_shared<Collector>(std::move(source))) {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", format_as(address_), "num_threads", "2", "request_timeout_ms", "5000"});
  } catch (const std::exception&) {
    Throw(ErrorCode::kInvalidArgument,
          "cannot serve metrics at {}; set metrics-address to a free port of this node", address_);
  }
  exposer_->RegisterCollectable(collector_);
  address_.port = exposer_->GetListeningPorts().at(0);
}

Metrics::~Metrics() = default;

}  // namespace gradbus
