#include "daemon/cluster/host.h"

#include <algorithm>
#include <utility>

namespace gradbus::cluster {
namespace {

constexpr size_t kMaxFarRanks = 65536;  // In all the groups of one job.
// How soon the door closes once it is not needed.
constexpr Milliseconds kDoorCheck{50};
constexpr Departure kLostWithNode = {Departure::Kind::kLost, "was lost with its node"};

// Nothing tells the host whether the ranks that it waits for are elsewhere or only late.
Milliseconds GraceOf(RendezvousAddress::NodeSpan node_span) {
  if (node_span == RendezvousAddress::NodeSpan::kSeveralNodes) return {};
  // Such ranks may still have a daemon each, in containers.
  return Milliseconds(node_span == RendezvousAddress::NodeSpan::kOneNode ? 10'000 : 250);
}

}  // namespace

Host::Host(const Surroundings& around, std::string secret, uint32_t user,
           std::function<std::shared_ptr<Door>()> find_door)
    : around_(around), secret_(std::move(secret)), user_(user), find_door_(std::move(find_door)) {}

void Host::Disconnect() {
  gatherings_.clear();
  for (Guest& guest : guests_) guest.line.reset();
}

Host::~Host() {
  for (Guest& guest : guests_) {
    while (!guest.seats.empty()) Unseat(guest, guest.seats.begin()->first, kLeftGroup);
  }
}

void Host::Add(const JoinRequest& join, RankEndpoint& port, RankEndpoint* earlier, Time now) {
  around_.queue.Add(join, port, earlier, now);
  ++own_ranks_;
  grace_ = GraceOf(join.rendezvous.node_span);
}

void Host::Remove(RankEndpoint& port, const Departure& departure, Time now) {
  around_.queue.Remove(port, departure, now);
  --own_ranks_;
}

void Host::Abort(RankEndpoint& port, std::string_view reason, Time now) {
  around_.queue.Abort(port, reason, now);
}

void Host::Wake(RankEndpoint& port, Time now) { around_.queue.Wake(port, now); }

Time Host::Tick(Time now) {
  Time next = TendDoor(now);
  for (Guest& guest : guests_)
    next = std::min({next, guest.line->Tick(now), guest.inquiries.Tick(now)});
  return next;
}

Time Host::TendDoor(Time now) {
  const Time forming = around_.queue.FormingSince(secret_);
  const Time opening = forming == kNever ? kNever : forming + grace_;
  if (guests_.empty() && now < opening) {
    hold_.reset();
    return opening;
  }
  try {
    if (!door_) door_ = find_door_();
    if (!hold_) hold_ = door_->HoldOpen();
  } catch (const Error& error) {
    // The job may yet turn out to be this node's alone.
    if (!std::exchange(warned_, true)) around_.warn(user_, error.message());
  }
  return guests_.empty() ? now + kDoorCheck : kNever;
}

void Host::Welcome(std::unique_ptr<Line> line, const peer::Hello& hello) {
  const auto earlier = std::ranges::find(guests_, hello.daemon(), &Guest::daemon);
  if (earlier != guests_.end()) Lose(*earlier, "has restarted, or had lost touch");
  Guest& guest = guests_.emplace_back();
  guest.line = std::move(line);
  guest.daemon = hello.daemon();
  guest.address = NetAddress::Of(hello.address()).value_or(NetAddress());
  guest.title = NodeTitle(hello.name(), guest.address);
  guest.line->set_timeout(std::min(around_.options.timeout, ReadTimeout(hello.timeout_ms())));
  guest.line->Listen({[this, &guest](const peer::Letter& letter) { OnLetter(guest, letter); },
                      [this, &guest](const std::string& cause) { Lose(guest, cause); }});
  peer::Letter letter;
  letter.mutable_welcome()->set_name(around_.options.node_name);
  letter.mutable_welcome()->set_timeout_ms(guest.line->timeout().count());
  guest.line->Send(letter);
}

void Host::OnLetter(Guest& guest, const peer::Letter& letter) try {
  around_.stir();
  switch (letter.body_case()) {
    case peer::Letter::kJoin:
      return OnJoin(guest, letter.join());
    case peer::Letter::kLeave:
      return Unseat(guest, letter.leave().seat(), Read(letter.leave()));
    case peer::Letter::kAbort:
      if (const auto seat = guest.seats.find(letter.abort().seat()); seat != guest.seats.end()) {
        around_.queue.Abort(seat->second, letter.abort().reason().substr(0, kMaxNameBytes),
                            Clock::now());
      }
      return;
    case peer::Letter::kInquiry: {
      const auto survey = Inquiries::Answering(letter.inquiry(), guest.line);
      around_.testify(secret_, survey);
      for (Guest& other : guests_) {
        if (&other != &guest)
          other.inquiries.Send(*other.line, survey, Clock::now() + Inquiries::kPatience);
      }
      return;
    }
    case peer::Letter::kTestimony:
      return guest.inquiries.Hear(letter.testimony());
    default:
      return OnGroupLetter(&guest, letter);
  }
} catch (const Error& error) {
  Lose(guest, error.message());
}

void Host::Ask(const std::shared_ptr<Survey>& survey, Time now) {
  for (Guest& guest : guests_)
    guest.inquiries.Send(*guest.line, survey, now + Inquiries::kPatience);
}

void Host::OnJoin(Guest& guest, const peer::Join& join) {
  const uint64_t seat = join.seat();
  const auto refuse = [&guest, seat](const Error& error) {
    if (guest.line) guest.line->Send(RefusalLetter(seat, error));
  };
  const auto earlier = guest.seats.find(join.rejoin().earlier_seat());
  const auto [entry, fresh] = guest.seats.try_emplace(seat, refuse);
  Expect(fresh && seat != 0);
  // The group may form at once.
  seats_[&entry->second] = {&guest, seat};
  try {
    if (seats_.size() > kMaxFarRanks) {
      Throw(ErrorCode::kResourceExhausted,
            "a job's groups may have {} ranks in all on other nodes; leave some", kMaxFarRanks);
    }
    JoinRequest request = Read(join);
    request.secret = secret_;
    request.uid = user_;
    request.remote_node = guest.title;
    around_.queue.Add(request, entry->second,
                      earlier != guest.seats.end() ? &earlier->second : nullptr, Clock::now());
  } catch (const Error& error) {
    refuse(error);
    seats_.erase(&entry->second);
    guest.seats.erase(entry);
  }
}

void Host::Unseat(Guest& guest, uint64_t seat, const Departure& departure) {
  const auto entry = guest.seats.find(seat);
  if (entry == guest.seats.end()) return;
  around_.queue.Remove(entry->second, departure, Clock::now());
  seats_.erase(&entry->second);
  guest.seats.erase(entry);
}

std::shared_ptr<queue::Tie> Host::Convene(const queue::Roll& roll) {
  Gathering& gathering = gatherings_[++last_group_];
  peer::Letter letter;
  peer::Formed& formed = *letter.mutable_formed();
  formed.set_group(last_group_);
  formed.set_generation(roll.generation());
  plan::Layout layout;
  std::optional<Interface> interface = around_.options.interface;
  Milliseconds timeout = around_.options.timeout;
  for (int rank = 0; rank < roll.world_size(); ++rank) {
    const auto [guest, seat] =
        roll[rank].far ? seats_.at(roll[rank].port) : std::pair<Guest*, uint64_t>();
    auto node = std::ranges::find(gathering.nodes, guest, &Gathering::Node::guest);
    if (node == gathering.nodes.end()) node = gathering.nodes.insert(node, {guest, "", false});
    layout.node_of.push_back(static_cast<int>(node - gathering.nodes.begin()));
    if (guest == nullptr) layout.here = layout.node_of.back();
    if (guest != nullptr && !interface) interface = InterfaceToward(guest->address);
    if (guest != nullptr) timeout = std::min(timeout, guest->line->timeout());
    peer::Formed::Member& member = *formed.add_members();
    member.set_node(layout.node_of.back());
    member.set_pid(roll[rank].pid);
    member.set_seat(seat);
  }
  const Interface own = interface.value_or(Interface());
  for (const Gathering::Node& node : gathering.nodes) {
    layout.names.push_back(node.guest != nullptr
                               ? node.guest->title
                               : NodeTitle(around_.options.node_name, own.address));
    formed.add_nodes(layout.names.back());
  }
  for (const int node : layout.Peers()) {
    formed.set_here(node);
    gathering.nodes[node].guest->line->Send(letter);
  }
  // This node's letters take a turn of the loop too, since the queue is in the middle of a call.
  const auto send = [&mailbox = around_.mailbox,
                     weak = weak_from_this()](const peer::Letter& own_letter) {
    mailbox.Post([weak, own_letter] {
      if (const auto self = weak.lock()) self->OnGroupLetter(nullptr, own_letter);
    });
  };
  gathering.part = std::make_unique<Part>(last_group_, std::move(layout), around_.fabric,
                                          plan::Path{own.name, timeout}, send);
  return gathering.part->tie();
}

void Host::OnGroupLetter(const Guest* guest, const peer::Letter& letter) {
  // A later gradbusd may know more kinds.
  if (!letter.has_cards() && !letter.has_ended()) return;
  const auto group =
      gatherings_.find(letter.has_cards() ? letter.cards().group() : letter.ended().group());
  if (group == gatherings_.end()) return;
  const Gathering& gathering = group->second;
  int node = gathering.part->layout().here;
  if (guest != nullptr) {
    node = std::ranges::find(gathering.nodes, guest, &Gathering::Node::guest) -
           gathering.nodes.begin();
    Expect(std::cmp_less(node, gathering.nodes.size()));
  }
  if (letter.has_ended()) return OnEnded(group, node, Read(letter.ended()));
  Expect(letter.cards().cards_size() == 1 && gathering.nodes[node].card.empty());
  OnCard(group, node, letter.cards().cards(0));
}

void Host::OnCard(Gatherings::iterator group, int node, const std::string& card) {
  Gathering& gathering = group->second;
  gathering.nodes[node].card = card;
  if (std::ranges::any_of(gathering.nodes, &std::string::empty, &Gathering::Node::card)) return;
  peer::Letter letter;
  letter.mutable_cards()->set_group(group->first);
  for (const Gathering::Node& each : gathering.nodes) letter.mutable_cards()->add_cards(each.card);
  Broadcast(gathering, letter);
  gathering.part->Connect(letter.cards());
}

void Host::OnEnded(Gatherings::iterator group, int node, const queue::Ending& ending) {
  Gathering& gathering = group->second;
  if (std::exchange(gathering.nodes[node].ended, true)) return;
  if (ending.completed < gathering.completed) {
    gathering.completed = ending.completed;
    Broadcast(gathering, EndedLetter(group->first, ending));
    gathering.part->End(ending);
  }
  if (!std::ranges::all_of(gathering.nodes, &Gathering::Node::ended)) return;
  peer::Letter letter;
  letter.mutable_dissolved()->set_group(group->first);
  Broadcast(gathering, letter);
  gatherings_.erase(group);
}

void Host::Broadcast(const Gathering& gathering, const peer::Letter& letter) {
  for (const Gathering::Node& node : gathering.nodes) {
    if (node.guest != nullptr) node.guest->line->Send(letter);
  }
}

void Host::Lose(Guest& guest, const std::string& cause) {
  for (auto next = gatherings_.begin(); next != gatherings_.end();) {
    const auto group = next++;
    auto& nodes = group->second.nodes;
    const auto entry = std::ranges::find(nodes, &guest, &Gathering::Node::guest);
    if (entry == nodes.end()) continue;
    entry->guest = nullptr;
    const int node = static_cast<int>(entry - nodes.begin());
    OnEnded(group, node, group->second.part->LossOf(node, guest.title, cause));
  }
  while (!guest.seats.empty()) Unseat(guest, guest.seats.begin()->first, kLostWithNode);
  guests_.remove_if([&](const Guest& each) { return &each == &guest; });
  around_.stir();
}

}  // namespace gradbus::cluster
