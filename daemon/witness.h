#pragma once

#include <future>
#include <list>
#include <memory>
#include <string>

#include "daemon/cluster/survey.h"
#include "daemon/diagnosis.h"
#include "daemon/mailbox.h"
#include "daemon/queue/queue.h"

namespace gradbus {

// Tells other nodes what this one sees of a job. Only the event loop calls it.
class Witness {
 public:
  // Borrows both.
  Witness(const queue::Queue& queue, Mailbox& mailbox) : queue_(queue), mailbox_(mailbox) {}

  void Testify(const std::string& secret, std::shared_ptr<cluster::Survey> survey) {
    const uint64_t job = queue_.JobId(secret);
    if (job == 0 || errands_.size() == kMaxErrands) return;
    const auto errand = errands_.insert(errands_.end(), {std::move(survey), {}});
    // Looking into /proc can block.
    errand->report = std::async(
        std::launch::async,
        [this, errand, job, status = queue_.Status(queue::Detail::kHistory), now = Clock::now()] {
          std::string report = Testimony(status, now, job);
          mailbox_.Post([this, errand] {
            errand->survey->Add(errand->report.get());
            errands_.erase(errand);
          });
          return report;
        });
  }

 private:
  static constexpr size_t kMaxErrands = 16;

  struct Errand {
    std::shared_ptr<cluster::Survey> survey;
    std::future<std::string> report;
  };

  const queue::Queue& queue_;
  Mailbox& mailbox_;
  std::list<Errand> errands_;
};

}  // namespace gradbus
