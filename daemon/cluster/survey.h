#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace gradbus::cluster {

// Collects the nodes' reports on a job. Whoever is to add one holds a reference. It hands over what
// it has when the last of them lets go, be that with a report, at a deadline or by being lost.
class Survey {
 public:
  using Reports = std::vector<std::string>;

  explicit Survey(std::function<void(Reports)> done) : done_(std::move(done)) {}
  Survey(const Survey&) = delete;
  Survey& operator=(const Survey&) = delete;
  ~Survey() { done_(std::move(reports_)); }

  void Add(std::string report) { reports_.push_back(std::move(report)); }

 private:
  const std::function<void(Reports)> done_;
  Reports reports_;
};

}  // namespace gradbus::cluster
