// What a job's host and its guests have in common.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "daemon/cluster/line.h"
#include "daemon/cluster/survey.h"
#include "daemon/poller.h"
#include "daemon/queue/queue.h"

namespace gradbus::cluster {

// What they all borrow.
struct Surroundings {
  const Options& options;
  queue::Queue& queue;
  plan::Fabric& fabric;
  Mailbox& mailbox;
  Poller& poller;
  Exchange& exchange;
  // Adds this node's report on the job of that secret, on the event loop, in due course.
  std::function<void(const std::string&, std::shared_ptr<Survey>)> testify;
  std::function<void(uint32_t user, std::string_view)> warn;
  // Something has changed, so Tick() is due.
  std::function<void()> stir;
};

// This daemon's role in one job. Only the event loop calls it.
class Party : public Roster {
 public:
  // Returns when to call it next.
  virtual Time Tick(Time now) = 0;
  // Whether it is in touch with another daemon.
  virtual bool connected() const = 0;
  // Whether it is needed no more.
  virtual bool over(Time now) const = 0;
  virtual void Disconnect() = 0;
  // Adds the reports of the job's other nodes.
  virtual void Ask(const std::shared_ptr<Survey>& survey, Time now) = 0;
};

// The inquiries that went out on one line.
class Inquiries {
 public:
  void Send(Line& line, std::shared_ptr<Survey> survey, Time deadline) {
    peer::Letter letter;
    letter.mutable_inquiry()->set_number(++last_);
    open_[last_] = {std::move(survey), deadline};
    line.Send(letter);
  }

  void Hear(const peer::Testimony& testimony) {
    const auto entry = open_.extract(testimony.number());
    if (!entry) return;
    for (const std::string& report : testimony.reports()) entry.mapped().survey->Add(report);
  }

  Time Tick(Time now) {
    std::erase_if(open_, [now](const auto& entry) { return entry.second.deadline <= now; });
    return open_.empty() ? kNever : open_.begin()->second.deadline;
  }

  void Clear() { open_.clear(); }

  // A survey that answers `inquiry`, unless the line is gone by then.
  static std::shared_ptr<Survey> Answering(const peer::Inquiry& inquiry,
                                           const std::shared_ptr<Line>& line) {
    return std::make_shared<Survey>(
        [number = inquiry.number(), weak = std::weak_ptr(line)](Survey::Reports reports) {
          peer::Letter letter;
          letter.mutable_testimony()->set_number(number);
          for (std::string& report : reports)
            letter.mutable_testimony()->add_reports(std::move(report));
          if (const auto open = weak.lock()) open->Send(letter);
        });
  }

  // How long the host waits for a guest's report. A guest waits twice as long for the host's.
  static constexpr Milliseconds kPatience{1000};

 private:
  struct Open {
    std::shared_ptr<Survey> survey;
    Time deadline;
  };

  uint64_t last_ = 0;
  std::map<uint64_t, Open> open_;
};

}  // namespace gradbus::cluster
