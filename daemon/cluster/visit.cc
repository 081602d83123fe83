#include "daemon/cluster/visit.h"

#include <algorithm>
#include <list>
#include <utility>
#include <vector>

#include "daemon/cluster/stand_in.h"

namespace gradbus::cluster {
namespace {

// The line outlives the last rank by this much, so that its last letters arrive.
constexpr Milliseconds kLinger{1000};
// A call can also fail because the host is closing its door, or dying.
constexpr int kMaxMisunderstandings = 5;

}  // namespace

Visit::Visit(const Surroundings& around, std::string secret, const NetAddress& host)
    : around_(around), secret_(std::move(secret)), host_(host), dialer_(host) {}

void Visit::Add(const JoinRequest& join, RankEndpoint& port, RankEndpoint* earlier, Time now) {
  const Milliseconds timeout = join.rejoin ? join.rejoin->timeout : join.timeout;
  Seat& seat = seats_[++last_seat_] = {join, &port, 0, now + timeout};
  numbers_[&port] = last_seat_;
  if (earlier != nullptr && seat.join.rejoin) {
    seat.earlier = numbers_.at(earlier);
    if (seats_.at(seat.earlier).state == Seat::State::kInstalled) {
      seat.join.rejoin->lost |= around_.queue.Supersede(*earlier, now);
    }
  }
  if (welcomed_) SendJoin(last_seat_, seat);
}

void Visit::SendJoin(uint64_t number, Seat& seat) {
  seat.state = Seat::State::kSent;
  line_->Send(JoinLetter(number, seat.earlier, seat.join));
}

void Visit::Remove(RankEndpoint& port, const Departure& departure, Time now) {
  const auto seat = seats_.extract(numbers_.extract(&port).mapped());
  // First, so that the host hears of the group's end before the rank's.
  if (seat.mapped().state == Seat::State::kInstalled) around_.queue.Remove(port, departure, now);
  if (welcomed_) line_->Send(LeaveLetter(seat.key(), departure));
  last_departure_ = now;
}

void Visit::Abort(RankEndpoint& port, std::string_view reason, Time now) {
  const uint64_t number = numbers_.at(&port);
  Seat& seat = seats_.at(number);
  if (seat.state == Seat::State::kInstalled) return around_.queue.Abort(port, reason, now);
  if (seat.state == Seat::State::kUnsent) {
    Refuse(seat, ErrorCode::kAborted,
           fmt::format("rank {} aborted the group: {:?}", seat.join.rank, reason));
  } else if (seat.state == Seat::State::kSent) {
    seat.abort_reason = reason;
    peer::Letter letter;
    letter.mutable_abort()->set_seat(number);
    letter.mutable_abort()->set_reason(reason);
    line_->Send(letter);
  }
}

void Visit::Wake(RankEndpoint& port, Time now) {
  if (seats_.at(numbers_.at(&port)).state == Seat::State::kInstalled) around_.queue.Wake(port, now);
}

void Visit::Refuse(Seat& seat, ErrorCode code, std::string_view cause) {
  seat.state = Seat::State::kRefused;
  seat.port->Fail({code, fmt::format("joining group {:?}: {}", seat.join.group_name, cause)});
}

Time Visit::LeavingTime() const {
  if (!seats_.empty() || !parts_.empty()) return kNever;
  return welcomed_ ? last_departure_ + kLinger : Time();
}

Time Visit::Tick(Time now) {
  const Time next =
      std::min({welcomed_ ? kNever : ReachHost(now), inquiries_.Tick(now), LeavingTime()});
  return line_ ? std::min(next, line_->Tick(now)) : next;
}

Time Visit::ReachHost(Time now) {
  const bool hopeless = misunderstandings_ >= kMaxMisunderstandings;
  Time next = kNever;
  for (auto& [number, seat] : seats_) {
    if (seat.state != Seat::State::kUnsent) continue;
    if (hopeless) {
      Refuse(
          seat, ErrorCode::kUnsupported,
          fmt::format("what listens at {} {}; give every gradbusd --tls-cert, --tls-key and "
                      "--tls-ca of one authority, or none, and keep other programs off that port",
                      host_, dialer_.obstacle()));
    } else if (now >= seat.deadline) {
      Refuse(seat, ErrorCode::kDaemonUnavailable,
             fmt::format("node {:?} cannot reach the job's first daemon at {} ({}); start a rank "
                         "there, and check its --interface and the firewall",
                         around_.options.node_name, host_, dialer_.obstacle()));
    } else {
      next = std::min(next, seat.deadline);
    }
  }
  if (hopeless) misunderstandings_ = 0;
  if (next == kNever || line_) return next;
  if (!dialer_.Knock(now)) return std::min(next, dialer_.next());

  interface_ = around_.options.interface.value_or(InterfaceToward(host_).value_or(Interface()));
  line_ = around_.exchange.Dial(host_);
  line_->Listen({[this](const peer::Letter& letter) { OnLetter(letter); },
                 [this](const std::string& cause) { OnLoss(cause); }});
  peer::Letter letter;
  peer::Hello& hello = *letter.mutable_hello();
  hello.set_secret(secret_);
  hello.set_daemon(around_.options.daemon);
  hello.set_name(around_.options.node_name);
  hello.set_address(interface_.address.host);
  hello.set_timeout_ms(around_.options.timeout.count());
  line_->Send(letter);
  return next;
}

void Visit::Ask(const std::shared_ptr<Survey>& survey, Time now) {
  if (welcomed_) inquiries_.Send(*line_, survey, now + (2 * Inquiries::kPatience));
}

void Visit::OnLetter(const peer::Letter& letter) try {
  around_.stir();
  Expect(welcomed_ || letter.has_welcome() || letter.has_refusal());
  const auto with_part = [this](uint64_t group, auto use) {
    if (const auto part = parts_.find(group); part != parts_.end()) use(part->second);
  };
  switch (letter.body_case()) {
    case peer::Letter::kWelcome:
      return OnWelcome(letter.welcome());
    case peer::Letter::kRefusal:
      return OnRefusal(letter.refusal());
    case peer::Letter::kFormed:
      return OnFormed(letter.formed());
    case peer::Letter::kCards:
      return with_part(letter.cards().group(), [&](Part& part) { part.Connect(letter.cards()); });
    case peer::Letter::kEnded:
      return with_part(letter.ended().group(), [&](Part& part) { part.End(Read(letter.ended())); });
    case peer::Letter::kDissolved:
      parts_.erase(letter.dissolved().group());
      return;
    case peer::Letter::kInquiry:
      return around_.testify(secret_, Inquiries::Answering(letter.inquiry(), line_));
    case peer::Letter::kTestimony:
      return inquiries_.Hear(letter.testimony());
    default:
      return;
  }
} catch (const Error& error) {
  OnLoss(error.message());
}

void Visit::OnWelcome(const peer::Welcome& welcome) {
  welcomed_ = true;
  misunderstandings_ = 0;
  host_title_ = NodeTitle(welcome.name(), host_);
  line_->set_timeout(std::min(around_.options.timeout, ReadTimeout(welcome.timeout_ms())));
  for (auto& [number, seat] : seats_) {
    if (seat.state == Seat::State::kUnsent) SendJoin(number, seat);
  }
}

void Visit::OnRefusal(const peer::Refusal& refusal) {
  const Error error = Read(refusal.failure());
  if (!welcomed_) {
    // The host may have restarted, and learns the secret again from its own ranks.
    misunderstandings_ = 0;
    return HangUp(error.message());
  }
  const auto seat = seats_.find(refusal.seat());
  if (seat == seats_.end() || seat->second.state != Seat::State::kSent) return;
  seat->second.state = Seat::State::kRefused;
  seat->second.port->Fail(error);
}

void Visit::OnFormed(const peer::Formed& formed) {
  const plan::Layout layout = Read(formed);
  Expect(!parts_.contains(formed.group()));
  // Ranks that have gone since the host last heard of them.
  std::list<StandIn> gone;
  std::vector<Seat*> seated;
  std::vector<queue::Placement> ranks(formed.members_size());
  for (int rank = 0; rank < formed.members_size(); ++rank) {
    queue::Placement& place = ranks[rank];
    const auto seat = seats_.find(formed.members(rank).seat());
    if (layout.node_of[rank] != layout.here) {
      place.join.remote_node = layout.names[layout.node_of[rank]];
    } else if (seat == seats_.end()) {
      place.port = &gone.emplace_back();
    } else {
      Expect(seat->second.state == Seat::State::kSent &&
             std::ranges::count(seated, &seat->second) == 0);
      place = {seated.emplace_back(&seat->second)->join, seat->second.port};
    }
    place.join.rank = rank;
    place.join.world_size = formed.members_size();
    place.join.pid = formed.members(rank).pid();
  }

  const Time now = Clock::now();
  const auto send = [line = line_.get()](const peer::Letter& letter) { line->Send(letter); };
  Part& part = parts_
                   .try_emplace(formed.group(), formed.group(), layout, around_.fabric,
                                plan::Path{interface_.name, line_->timeout()}, send)
                   .first->second;
  // Only the host's own ranks have no seat.
  const auto of_host = std::ranges::find(formed.members(), 0U, &peer::Formed::Member::seat);
  if (of_host != formed.members().end()) part.host_node = static_cast<int>(of_host->node());
  if (seated.empty()) {
    const RankSet own = layout.RanksOn(layout.here);
    return send(EndedLetter(
        formed.group(),
        {{ErrorCode::kRankLost, fmt::format("{} {}", layout.Describe(own), kVanished.cause),
          RankList::Of(own)}}));
  }
  around_.queue.Install(seated.front()->join, ranks, formed.generation(), part.tie(), now);
  for (Seat* seat : seated) {
    seat->state = Seat::State::kInstalled;
    if (seat->abort_reason) around_.queue.Abort(*seat->port, *seat->abort_reason, now);
  }
  for (StandIn& rank : gone) around_.queue.Remove(rank, kVanished, now);
}

void Visit::OnLoss(const std::string& cause) {
  around_.stir();
  if (!welcomed_) {
    ++misunderstandings_;
    return HangUp(cause);
  }
  for (auto& [group, part] : parts_) {
    // One that is finishing its last operations needs the host no more.
    if (!part.tie()->verdict) part.End(part.LossOf(part.host_node, host_title_, cause));
  }
  parts_.clear();
  for (auto& [number, seat] : seats_) {
    if (seat.state != Seat::State::kSent) continue;
    Refuse(seat, ErrorCode::kDaemonLost,
           fmt::format("the job's first daemon, on node {}, {}; mend that and rejoin", host_title_,
                       cause));
  }
  HangUp(cause);
}

void Visit::Disconnect() {
  parts_.clear();
  HangUp("");
}

void Visit::HangUp(std::string obstacle) {
  welcomed_ = false;
  line_.reset();
  inquiries_.Clear();
  dialer_.Fail(std::move(obstacle), Clock::now());
}

}  // namespace gradbus::cluster
